"""A shard's rows as one file, and the answers back from it. The same rows give the same bytes."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayllm.outputs.openai import answer_of, result_of
from airflow_provider_rayllm.outputs.openai_responses import asks_for_a_response
from airflow_provider_rayllm.storage.values import json_line, python_values

EXTENSIONS = {"parquet": ".parquet", "jsonl": ".jsonl", "openai": ".jsonl"}

_ROWS_AT_ONCE = 512


def encode_output(
    inputs: pa.Table,
    answers: pa.Table,
    output_format: str,
    *,
    output_column: str,
    model: str,
    made_by: str = "",
) -> bytes:
    if output_format == "openai":
        urls = inputs["url"].to_pylist() if "url" in inputs.column_names else []
        used = ["custom_id", "id", "url"] + ["body"] * any(map(asks_for_a_response, urls))
        inputs = inputs.select([name for name in used if name in inputs.column_names])
    table = pa.Table.from_arrays(
        [*inputs.columns, *answers.columns], schema=pa.schema([*inputs.schema, *answers.schema])
    )
    if output_format == "parquet":
        return _parquet(table.replace_schema_metadata({"rayllm": made_by} if made_by else None))
    rows = _json_rows(table)
    if output_format == "openai":
        rows = (result_of(row, index, output_column, model) for index, row in enumerate(rows))
    return b"".join(json_line(row).encode() for row in rows)


def _parquet(table: pa.Table) -> bytes:
    # Readers merge a row group's dictionaries, which may overflow the narrow indices that pandas writes.
    keep_apart = any(
        pa.types.is_dictionary(column.type)
        and sum(len(chunk.dictionary) for chunk in column.chunks)
        >= 2 ** (column.type.index_type.bit_width - 1)
        for column in table.columns
    )
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, compression="zstd") as writer:
        for row_group in table.to_batches() if keep_apart else [table]:
            writer.write(row_group)
    return bytes(sink.getvalue().to_pybytes())


def _json_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(_ROWS_AT_ONCE):
        names = batch.schema.names
        for values in zip(
            *(python_values(column, times_as_text=True) for column in batch.columns), strict=True
        ):
            yield dict(zip(names, values, strict=True))


def decode_parquet(data: bytes, names: list[str] | None = None) -> pa.Table:
    """In Parquet's own types. pyarrow up to 25 cannot read a null fixed-size list, so Arrow's are hidden."""
    data = b"ARROW:hidden".join(data.rsplit(b"ARROW:schema", 1))
    return pq.ParquetFile(pa.BufferReader(data)).read(names, use_threads=False)


def decode_answers(
    data: bytes, output_format: str, answer_schema: pa.Schema, *, output_column: str
) -> pa.Table:
    if output_format == "parquet":
        return decode_parquet(data, answer_schema.names).select(answer_schema.names).cast(answer_schema)
    lines, tables = data.splitlines(), [answer_schema.empty_table()]
    for start in range(0, len(lines), _ROWS_AT_ONCE):
        rows = [json.loads(line) for line in lines[start : start + _ROWS_AT_ONCE]]
        if output_format == "openai":
            rows = [answer_of(row, output_column) for row in rows]
        tables.append(pa.Table.from_pylist(rows, answer_schema))
    return pa.concat_tables(tables).combine_chunks()
