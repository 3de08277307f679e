"""Parquet output."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayllm.io.sinks.contract import BYTES_AT_ONCE, MadeBy, Sink, side_by_side

_MOST_ROWS_AT_ONCE, _ROWS_WEIGHED = 10_000, 16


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
        has_vectors = any(map(pa.types.is_fixed_size_list, answers.schema.types))
        with_dictionary = inputs.column_names if has_vectors else True
        with pq.ParquetWriter(
            sink, table.schema, compression="zstd", use_dictionary=with_dictionary
        ) as writer:
            for row_group in table.to_batches() if keep_apart else [table]:
                writer.write(row_group)
        return bytes(sink.getvalue().to_pybytes())

    def answers(self, data: bytes, schema: pa.Schema) -> pa.Table:
        return decode_parquet(data, schema.names).select(schema.names).cast(schema)

    def tables(self, file: BinaryIO, answer_column: str, columns: pa.Schema) -> Iterator[pa.Table]:
        metadata = pq.read_metadata(file)
        read = (field for field in metadata.schema.to_arrow_schema() if field.name in columns.names)
        if any(pa.types.is_fixed_size_list(field.type) for field in read):
            metadata.write_metadata_file(footer := pa.BufferOutputStream())
            metadata = pq.read_metadata(
                pa.BufferReader(_without_arrows_types(footer.getvalue().to_pybytes()))
            )
        table = pq.ParquetFile(file, metadata=metadata, buffer_size=2**20, pre_buffer=False)
        batches = partial(table.iter_batches, use_threads=False)
        # The footer knows the mean size, but not that of a long answer which many rows share.
        stored = sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups))
        answers = [name for name in columns.names if name.startswith(answer_column)]
        first = sum(batch.nbytes for batch in islice(batches(_ROWS_WEIGHED, columns=answers), 1))
        row_bytes = max(stored // (metadata.num_rows or 1), first // _ROWS_WEIGHED, 1)
        for batch in batches(min(BYTES_AT_ONCE // row_bytes + 1, _MOST_ROWS_AT_ONCE), columns=columns.names):
            yield pa.Table.from_batches([batch])


def decode_parquet(data: bytes, names: list[str] | None = None) -> pa.Table:
    """In Parquet's own types."""
    return pq.ParquetFile(pa.BufferReader(_without_arrows_types(data))).read(names, use_threads=False)


def _without_arrows_types(data: bytes) -> bytes:
    """pyarrow up to 25 cannot read a null fixed-size list."""
    return b"ARROW:hidden".join(data.rsplit(b"ARROW:schema", 1))
