"""Reads rows back from an output's files, a few at a time, whatever the files' size."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.layout import staged_name
from airflow_provider_rayllm.checkpoint.output_state import markers_of
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, Shard, decode_schema
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.partitions import PartitionStatus

# A job may replace or remove a file while it is being read.
UNREADABLE = (StorageError, pa.ArrowException, OSError, ValueError, KeyError)
_MARKERS_AT_ONCE = 32


class Part(NamedTuple):
    """An output file, with the input that it answers."""

    path: str
    marker: Marker
    source: PlannedFile
    shard: Shard


def load_plan(storage: Store, partition: PartitionStatus) -> Plan | None:
    return Plan.load(storage, partition.layout.plan(partition.state.plan)) if partition.state else None


def parts_of(storage: Store, partition: PartitionStatus, plan: Plan) -> Iterator[Part]:
    layout, present = partition.layout, set(partition.marker_paths(storage))
    shards = list(plan.shards())
    for start in range(0, len(shards), _MARKERS_AT_ONCE):
        batch = shards[start : start + _MARKERS_AT_ONCE]
        found = map_calls(lambda pair: markers_of(storage, layout, pair[1], present), batch)
        for (file, shard), markers in zip(batch, found, strict=True):
            if markers and markers[0].file in (plan.part_name(shard), staged_name(shard.key)):
                yield Part(join(layout.folder, markers[0].file), markers[0], file, shard)


def rows_of(storage: Store, plan: Plan, path: str, columns: list[str], at_once: int) -> Iterator[Any]:
    with storage.open(path) as file:
        yield from plan.sink.rows(file, plan.spec.output_column, columns, at_once)


def telling_column(plan: Plan) -> str:
    """The output's column by which people know a row."""
    if plan.spec.output_format == "openai":
        return "custom_id"
    schema = decode_schema(plan.input_schema)
    kept = {find_column(name, schema.names) for name in plan.selection.keep_columns or schema.names}
    written = [name for name in schema.names if name in kept]
    if asked := plan.spec.input_column and find_column(plan.spec.input_column, written):
        return asked
    # An earlier job's answer and its bookkeeping, if this one reads an output.
    answers = [name for name in schema.names if f"{name}_finish_reason" in schema.names]
    prefixes = tuple(f"{name}_" for name in answers)

    def rank(name: str) -> tuple[bool, ...]:
        is_text = schema.field(name).type in (pa.string(), pa.large_string())
        is_named = name in plan.named_columns
        return not name.startswith(prefixes), is_named and is_text, name not in answers, is_text, is_named

    return max(reversed(written), key=rank, default="")  # ids and keys usually come before the text


def as_text(value: object) -> str:
    def describe(other: object) -> str:
        return f"({len(other):,} bytes)" if isinstance(other, bytes) else str(other)

    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=describe)
    return "" if value is None else describe(value)
