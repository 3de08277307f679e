"""A partition of the output, as ``output_table`` sees it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayllm.checkpoint.commit import read_vouched
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan, decode_schema
from airflow_provider_rayllm.io.columns import align
from airflow_provider_rayllm.io.partitions import Values, trailing_values
from airflow_provider_rayllm.io.sinks.parquet import decode_parquet
from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.io.tables.types import storable
from airflow_provider_rayllm.io.tables.writing.columns import conformed, merged, typed_values
from airflow_provider_rayllm.io.tables.writing.exact import risks


@dataclass(frozen=True)
class TablePartition:
    layout: Layout
    plan: Plan

    @property
    def values(self) -> Values:
        """The same for a daily run into ``replies/dt=X/`` and for a backfill into ``replies/``."""
        return self.plan.partition_values | trailing_values(self.layout.folder)

    @property
    def described(self) -> str:
        name = "/".join(f"{key}={value}" for key, value in self.values.items())
        return f"the rows of {name}" if name else "all rows"

    def schema(self, table: pa.Schema | None) -> pa.Schema:
        plan = self.plan
        if table is not None and not plan.rows:  # its types were settled without a value to go by
            return table
        inputs, written = decode_schema(plan.input_schema), plan.written_columns(self.layout)
        copies = align(list(self.values), written.names).values()
        fields = [field for field in written if field.name not in copies]
        fields += plan.written_answers
        if table is None:
            typed = (
                set(inputs.names) & set(plan.partition_values) if plan.snapshot else ()
            )  # a folder's are text
            fields += [
                inputs.field(key) if key in typed else pa.field(key, pa.string()) for key in self.values
            ]
        return merged(table or pa.schema([]), pa.schema(map(storable, fields)))

    def rehearse(
        self,
        table: pa.Schema,
        check: Callable[[pa.Schema, Iterable[pa.Table]], None],
        inputs: Iterable[pa.Table],
    ) -> None:
        """Refuses what its commit would. The input is read only if its types leave a doubt."""
        schema = self.schema(table)
        values, written = typed_values(self.values, schema), self.plan.written_columns(self.layout)
        columns = pa.field("", pa.struct(field for field in schema if field.name not in values))
        answers = self.plan.written_answers
        for risk in risks(pa.nulls(0, pa.struct(answers)), columns):
            if risk.is_narrower and self.plan.rows:
                raise risk.refusal("not every answer would fit")
        rows = (conformed(some, schema, values) for some in inputs)  # with no answers, like error rows
        check(schema, rows)
        own_copies = align(list(values), decode_schema(self.plan.input_schema).names).values()
        if {*own_copies} & {*written.names} or any(
            risks(pa.nulls(0, pa.struct([*written, *answers])), columns)
        ):
            deque(rows, maxlen=0)

    def folder_mark(self) -> tuple[str, int]:
        return f"rayllm.folder.{digest(self.values)}", _number(self.layout.folder)

    def files_mark(self, done: Mapping[int, Marker]) -> tuple[str, int]:
        files = sorted((marker.key, marker.sha256) for marker in done.values())
        return f"rayllm.files.{digest(self.values)}", _number(files)

    def read(self, storage: Store, done: Mapping[int, Marker], schema: pa.Schema) -> Iterator[pa.Table]:
        """The published rows, as a table of this schema holds them."""
        values = typed_values(self.values, schema)
        return (conformed(decode_parquet(data), schema, values) for data in self._files(storage, done))

    def stream(self, storage: Store, done: Mapping[int, Marker], schema: pa.Schema) -> Iterator[pa.Table]:
        """The same, a few megabytes at a time."""
        values, plan = typed_values(self.values, schema), self.plan
        for data in self._files(storage, done):
            columns = pq.read_schema(pa.BufferReader(data))
            for rows in plan.sink.tables(pa.BufferReader(data), plan.answer_names[0], columns):
                yield conformed(rows, schema, values)

    def _files(self, storage: Store, done: Mapping[int, Marker]) -> Iterator[bytes]:
        for _, marker in sorted(done.items()):
            yield read_vouched(storage, join(self.layout.folder, marker.file), marker)


def _number(value: object) -> int:
    """Delta has room for a signed 64-bit number."""
    return int(digest(value)[:15], 16)
