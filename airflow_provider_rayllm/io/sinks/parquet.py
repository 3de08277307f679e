"""Parquet output."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayllm.io.sinks.contract import MadeBy, Sink, side_by_side


class ParquetSink(Sink):
    extension = ".parquet"

    def encode(self, inputs: pa.Table, answers: pa.Table, made_by: MadeBy) -> bytes:
        metadata = {"rayllm": made_by.description} if made_by.description else None
        table = side_by_side(inputs, answers).replace_schema_metadata(metadata)
        # Readers merge a row group's dictionaries, which may overflow the narrow indices that pandas writes.
        keep_apart = any(
            pa.types.is_dictionary(column.type)
            and sum(len(chunk.dictionary) for chunk in column.chunks)
            >= 2 ** (column.type.index_type.bit_width - 1)
            for column in table.columns
        )
        sink = pa.BufferOutputStream()
        # A vector's numbers never repeat, and looking for a dictionary would take most of the time.
        is_a_vector = pa.types.is_fixed_size_list(answers.field(0).type)
        with_dictionary = inputs.column_names if is_a_vector else True
        with pq.ParquetWriter(
            sink, table.schema, compression="zstd", use_dictionary=with_dictionary
        ) as writer:
            for row_group in table.to_batches() if keep_apart else [table]:
                writer.write(row_group)
        return bytes(sink.getvalue().to_pybytes())

    def answers(self, data: bytes, schema: pa.Schema) -> pa.Table:
        return decode_parquet(data, schema.names).select(schema.names).cast(schema)

    def rows(self, file: BinaryIO, answer_column: str, columns: list[str], at_once: int) -> Iterator[Any]:
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        present = [name for name in columns if name in table.schema_arrow.names]
        for batch in table.iter_batches(at_once, columns=present, use_threads=False):
            yield from batch.to_pylist()


def decode_parquet(data: bytes, names: list[str] | None = None) -> pa.Table:
    """In Parquet's own types. pyarrow up to 25 cannot read a null fixed-size list, so Arrow's are hidden."""
    data = b"ARROW:hidden".join(data.rsplit(b"ARROW:schema", 1))
    return pq.ParquetFile(pa.BufferReader(data)).read(names, use_threads=False)
