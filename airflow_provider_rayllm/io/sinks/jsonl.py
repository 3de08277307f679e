"""Output with a line of JSON for each row."""

import io
import itertools
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.json

from airflow_provider_rayllm.io.openai.response_results import asks_for_a_response
from airflow_provider_rayllm.io.openai.results import answer_of, result_of
from airflow_provider_rayllm.io.sinks.contract import BYTES_AT_ONCE, MadeBy, Sink, side_by_side
from airflow_provider_rayllm.io.storage.values import as_text, json_line, python_values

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
        rows, tables = self.rows(io.BytesIO(data), schema.names[0], schema.names, 1), [schema.empty_table()]
        while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            tables.append(pa.Table.from_pylist(some, schema))
        return pa.concat_tables(tables).combine_chunks()

    def tables(self, file: BinaryIO, answer_column: str, columns: pa.Schema) -> Iterator[pa.Table]:
        while lines := file.read(BYTES_AT_ONCE) + file.readline():
            yield self._table(lines, answer_column, columns)

    def _table(self, lines: bytes, answer_column: str, columns: pa.Schema) -> pa.Table:
        if not all(map(_is_of_json, columns.types)):
            return _table_of(list(map(json.loads, lines.splitlines())), columns)
        return pa.json.read_json(
            pa.BufferReader(lines),
            pa.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
            pa.json.ParseOptions(explicit_schema=columns, unexpected_field_behavior="ignore"),
        )

    def rows(self, file: BinaryIO, answer_column: str, columns: list[str], at_once: int) -> Iterator[Any]:
        return map(json.loads, file)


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
        return _table_of(list(self.rows(io.BytesIO(lines), answer_column, columns.names, 1)), columns)

    def rows(self, file: BinaryIO, answer_column: str, columns: list[str], at_once: int) -> Iterator[Any]:
        return (row | answer_of(row, answer_column) for row in map(json.loads, file))


def _table_of(rows: list[dict[str, Any]], columns: pa.Schema) -> pa.Table:
    def column(name: str, kind: pa.DataType) -> pa.Array:
        cells = [row.get(name) for row in rows]
        return pa.array(cells, kind) if _is_of_json(kind) else pa.array(map(as_text, cells), pa.string())

    return pa.table({field.name: column(field.name, field.type) for field in columns})


def _is_of_json(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) or pa.types.is_list(kind):
        return all(_is_of_json(kind.field(at).type) for at in range(kind.num_fields))
    return pa.types.is_integer(kind) or kind in (pa.string(), pa.bool_(), pa.float32(), pa.float64())
