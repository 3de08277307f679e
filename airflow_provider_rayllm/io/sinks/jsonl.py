"""Output with a line of JSON for each row."""

import io
import itertools
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.json
from pyarrow import types

from airflow_provider_rayllm.io.openai.response_results import asks_for_a_response
from airflow_provider_rayllm.io.openai.results import answer_of, result_of
from airflow_provider_rayllm.io.sinks.contract import BYTES_AT_ONCE, MadeBy, Sink, side_by_side
from airflow_provider_rayllm.io.storage.values import as_text, is_list, is_text, json_line, python_values

_ROWS_AT_ONCE = 512


class JsonLinesSink(Sink):
    extension = ".jsonl"

    def encode(self, inputs: pa.Table, answers: pa.Table, made_by: MadeBy) -> bytes:
        return b"".join(json_line(line).encode() for line in self._lines(inputs, answers, made_by))

    def _lines(self, inputs: pa.Table, answers: pa.Table, made_by: MadeBy) -> Iterator[dict[str, Any]]:
        for batch in side_by_side(inputs, answers).to_batches(_ROWS_AT_ONCE):
            names, columns = (
                batch.schema.names,
                (python_values(one, times_as_text=True) for one in batch.columns),
            )
            yield from (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))

    def answers(self, data: bytes, schema: pa.Schema) -> pa.Table:
        rows, tables = self._rows(data, schema.names[0]), [schema.empty_table()]
        while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            tables.append(pa.Table.from_pylist(some, schema))
        return pa.concat_tables(tables).combine_chunks()

    def tables(self, file: BinaryIO, answer_column: str, columns: pa.Schema) -> Iterator[pa.Table]:
        while lines := file.read(BYTES_AT_ONCE) + file.readline():
            yield self._table(lines, answer_column, columns)

    def _table(self, lines: bytes, answer_column: str, columns: pa.Schema) -> pa.Table:
        written = {field.name: _as_written(field.type) for field in columns}
        if any(kind is None for kind in written.values()):
            return _table_of(list(self._rows(lines, answer_column)), columns)
        return pa.json.read_json(
            pa.BufferReader(lines),
            pa.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
            pa.json.ParseOptions(explicit_schema=pa.schema(written), unexpected_field_behavior="ignore"),
        )

    def _rows(self, lines: bytes, answer_column: str) -> Iterator[Any]:
        return map(json.loads, io.BytesIO(lines))


class OpenAISink(JsonLinesSink):
    """OpenAI's batch result format."""

    def _lines(self, inputs: pa.Table, answers: pa.Table, made_by: MadeBy) -> Iterator[dict[str, Any]]:
        urls = inputs["url"].to_pylist() if "url" in inputs.column_names else []
        used = ["custom_id", "id", "url"] + ["body"] * any(map(asks_for_a_response, urls))
        inputs, name = (
            inputs.select([one for one in used if one in inputs.column_names]),
            answers.field(0).name,
        )
        for index, row in enumerate(super()._lines(inputs, answers, made_by)):
            yield result_of(row, index, name, made_by.model)

    def _table(self, lines: bytes, answer_column: str, columns: pa.Schema) -> pa.Table:
        return _table_of(list(self._rows(lines, answer_column)), columns)

    def _rows(self, lines: bytes, answer_column: str) -> Iterator[Any]:
        return (row | answer_of(row, answer_column) for row in map(json.loads, io.BytesIO(lines)))


def _table_of(rows: list[dict[str, Any]], columns: pa.Schema) -> pa.Table:
    return pa.table({field.name: _array_of(rows, field) for field in columns})


def _array_of(holders: list[Any], field: pa.Field) -> pa.Array:
    """A struct stays one, even if some of its fields come as text."""
    cells = [holder.get(field.name) if holder else None for holder in holders]
    if (kind := _as_written(field.type)) is not None:
        return pa.array(cells, kind)
    if not types.is_struct(field.type):
        return pa.array(map(as_text, cells), pa.string())
    parts = {one.name: _array_of(cells, one) for one in field.type}
    are_null = pa.array([cell is None for cell in cells], pa.bool_())
    return pa.StructArray.from_arrays(parts.values(), list(parts), mask=are_null)


def _as_written(kind: pa.DataType) -> pa.DataType | None:
    """The type that reads such values back from JSON, or ``None`` if they have no one shape there."""
    if types.is_dictionary(kind):
        return _as_written(kind.value_type)
    if types.is_struct(kind):
        fields = {field.name: _as_written(field.type) for field in kind}
        return None if any(one is None for one in fields.values()) else pa.struct(fields)
    if is_list(kind):
        return None if (item := _as_written(kind.value_type)) is None else pa.list_(item)
    if types.is_integer(kind) or kind in (pa.bool_(), pa.float32(), pa.float64()):
        return kind
    is_a_time = types.is_temporal(kind) and not types.is_duration(kind)
    return pa.string() if is_text(kind) or is_a_time or types.is_decimal(kind) or kind == pa.null() else None
