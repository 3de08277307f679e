"""Output with a line of JSON for each row."""

import io
import itertools
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from airflow_provider_rayllm.io.openai.response_results import asks_for_a_response
from airflow_provider_rayllm.io.openai.results import answer_of, result_of
from airflow_provider_rayllm.io.sinks.contract import MadeBy, Sink, side_by_side
from airflow_provider_rayllm.io.storage.values import json_line, python_values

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

    def rows(self, file: BinaryIO, answer_column: str, columns: list[str], at_once: int) -> Iterator[Any]:
        return (row | answer_of(row, answer_column) for row in map(json.loads, file))
