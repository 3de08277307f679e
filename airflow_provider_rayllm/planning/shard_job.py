"""One shard of a plan, and the rows that it stands for. Planning and workers read them by this one way."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import Place
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, Shard, decode_schema
from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.planning.inputs import require_unchanged
from airflow_provider_rayllm.planning.request_keys import RequestKeys, unreadable_key
from airflow_provider_rayllm.sources.columns import find_column, with_partition_columns
from airflow_provider_rayllm.sources.contract import source_of
from airflow_provider_rayllm.sources.filters import Filters
from airflow_provider_rayllm.sources.locations import folder_above, without_globs
from airflow_provider_rayllm.sources.partitions import Values
from airflow_provider_rayllm.spec.selection import Selection
from airflow_provider_rayllm.spec.task import RequestSettings
from airflow_provider_rayllm.storage.store import Store
from airflow_provider_rayllm.tasks.options import has_room_for_calls

_ROWS_AT_ONCE = 20_000


class SelectedRow(NamedTuple):
    number: int
    """In its split."""
    cells: dict[str, Any]
    line: int | None
    error: str | None
    key: bytes
    """Equal for rows that make an equal request under equal settings."""
    former_key: bytes | None = None
    """What release 7d99990 stored for this row, if that is not ``key``."""


@dataclass(frozen=True)
class ShardRows:
    table: pa.Table
    """The input's columns as they are written."""
    rows: list[SelectedRow]
    passing: int
    """How many of the split's rows pass the filters."""
    is_from_arrow: bool
    first_row: int

    @property
    def places(self) -> list[Place]:
        return [(self.first_row + row.number + 1, row.line) for row in self.rows]


@dataclass(frozen=True)
class ShardJob:
    """All that a worker needs to answer and publish one shard."""

    layout: Layout
    attempt: str
    chunk_folder: str
    file: PlannedFile
    """Without its list of shards."""
    shard: Shard
    part_name: str
    input_schema: str
    answer_schema: str
    partition_values: dict[str, str | None]
    selection: Selection
    input_folder: str
    """Where a relative name of an image starts."""
    is_staged: bool = False

    @property
    def key(self) -> str:
        return self.shard.key

    @property
    def input_columns(self) -> list[str]:
        return list(with_partition_columns(decode_schema(self.input_schema), self.partition_values, "").names)

    def request_keys(self, spec: RequestSettings) -> RequestKeys:
        columns = spec.columns_for_requests(self.input_columns, list(self.partition_values))
        has_room = has_room_for_calls(spec, decode_schema(self.answer_schema).names)
        return RequestKeys(spec, columns, has_room, self.input_folder)

    def read(self, storage: Store, spec: RequestSettings, also: Sequence[str] = ()) -> ShardRows:
        """The cells are those that requests are made from, and those of ``also``."""
        schema, chosen = decode_schema(self.input_schema), self.selection
        known = with_partition_columns(schema, self.partition_values, "")
        filters, keys = Filters(chosen.filters or [], known), self.request_keys(spec)
        schema = written_columns(schema, self.partition_values, chosen, self.layout)
        file, columns = self.file, list(dict.fromkeys([*keys.columns, *also, *filters.columns]))
        try:
            records = source_of(storage, file.dialect).read(
                file.path, file.dialect, self.shard.slice.model_dump(), schema, columns, self.partition_values
            )
        finally:  # afterwards, so that a change during the read counts too, and explains a failed read
            require_unchanged(storage, file)
        rows, passing = [], 0
        for number, cells in enumerate(records.rows):
            # Nobody can say that a record which cannot be read is not wanted.
            if (error := records.errors.get(number)) or filters.passes(cells):
                passing, place = passing + 1, self.shard.slice.first_row + number
                if chosen.sample is None or keys.is_sampled(cells, place if error else None, chosen.sample):
                    key, former = (
                        (unreadable_key(place), None)
                        if error
                        else keys.with_former(cells, records.is_from_arrow)
                    )
                    line = records.lines[number] if records.lines else None
                    rows.append(SelectedRow(number, cells, line, error, key, former))
        rows = rows[: self.shard.selected]
        if len(rows) < (self.shard.selected or 0):
            raise InputError(f"{file.path} gives other rows than when it was planned.", code="input_changed")
        is_whole = len(rows) == len(records.rows)
        table = (
            records.table
            if is_whole
            else records.table.take(pa.array([row.number for row in rows], pa.int64()))
        )
        return ShardRows(table, rows, passing, records.is_from_arrow, self.shard.slice.first_row)


def written_columns(inputs: pa.Schema, values: Values, chosen: Selection, layout: Layout) -> pa.Schema:
    """The input's columns as the output's files have them."""
    if chosen.keep_columns is not None:
        # An input without rows may lack them. For any other, planning has checked that they exist.
        kept = {find_column(name, inputs.names) for name in [*chosen.keep_columns, *values]}
        inputs = pa.schema([field for field in inputs if field.name in kept])
    return with_partition_columns(inputs, values, layout.folder)


def jobs_of(
    plan: Plan, layout: Layout, files: Iterable[PlannedFile], attempt: str = "", is_staged: bool = False
) -> Iterator[ShardJob]:
    chunk_folder, selection = layout.chunks(plan.spec["checkpoint_config"]["path"]), plan.selection
    inputs = without_globs(plan.spec["input_path"])
    for file in files:
        bare_file = file.model_copy(update={"shards": []})
        for shard in file.shards:
            yield ShardJob(
                layout,
                attempt,
                chunk_folder,
                bare_file,
                shard,
                plan.part_name(shard),
                plan.input_schema,
                plan.answer_schema,
                plan.partition_values,
                selection,
                folder_above(file.path, inputs),
                is_staged,
            )


def in_batches(jobs: Iterable[ShardJob]) -> Iterator[list[ShardJob]]:
    """Small shards go together, so that their storage calls overlap, and a large one alone."""
    batch, rows = list[ShardJob](), 0
    for job in jobs:
        if batch and rows + job.shard.slice.rows > _ROWS_AT_ONCE:
            yield batch
            batch, rows = [], 0
        batch.append(job)
        rows += job.shard.slice.rows
    if batch:
        yield batch
