"""A shard's rows as one file, and the answers back from it. The same rows give the same bytes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayllm.storage.outputs.openai import answer_of, result_of
from airflow_provider_rayllm.storage.values import json_line, python_values

EXTENSIONS = {"parquet": ".parquet", "jsonl": ".jsonl", "openai": ".jsonl"}

_ROWS_AT_ONCE = 512


def encode_output(
    inputs: pa.Table, answers: pa.Table, output_format: str, *, output_column: str, model: str
) -> bytes:
    if output_format == "openai":
        inputs = inputs.select([name for name in ("custom_id", "id", "url") if name in inputs.column_names])
    table = pa.Table.from_arrays(
        [*inputs.columns, *answers.columns], schema=pa.schema([*inputs.schema, *answers.schema])
    )
    if output_format == "parquet":
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd")
        return bytes(sink.getvalue().to_pybytes())
    rows = json_rows(table)
    if output_format == "openai":
        rows = (result_of(row, index, output_column, model) for index, row in enumerate(rows))
    return b"".join(json_line(row).encode() for row in rows)


def json_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(_ROWS_AT_ONCE):
        names = batch.schema.names
        for values in zip(
            *(python_values(column, times_as_text=True) for column in batch.columns), strict=True
        ):
            yield dict(zip(names, values, strict=True))


def decode_answers(
    data: bytes, output_format: str, answer_schema: pa.Schema, *, output_column: str
) -> pa.Table:
    if output_format == "parquet":
        table = pq.ParquetFile(pa.BufferReader(data)).read(answer_schema.names, use_threads=False)
        return table.select(answer_schema.names).cast(answer_schema)
    lines, tables = data.splitlines(), [answer_schema.empty_table()]
    for start in range(0, len(lines), _ROWS_AT_ONCE):
        rows = [json.loads(line) for line in lines[start : start + _ROWS_AT_ONCE]]
        if output_format == "openai":
            rows = [answer_of(row, output_column) for row in rows]
        tables.append(pa.Table.from_pylist(rows, answer_schema))
    return pa.concat_tables(tables).combine_chunks()
