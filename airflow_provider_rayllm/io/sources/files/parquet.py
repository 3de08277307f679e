"""Parquet files, read in batches so that a row group of any size takes little memory."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_provider_rayllm.errors import InputError, describe
from airflow_provider_rayllm.io.sources.contract import Scan
from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.cursors import Piece, read_range
from airflow_provider_rayllm.io.sources.files.scan import Columns, Dialect
from airflow_provider_rayllm.io.sources.files.widening import EXACT_IN_FLOAT, LONG
from airflow_provider_rayllm.io.storage.store import Store

# For each column. Less than S3Store reads ahead would fetch the same bytes several times.
_BUFFER_BYTES = 4 * 2**20
_BATCH_ROWS = 2048
# Many files are scanned at once, and measuring one takes a few times the memory of a split.
_measuring = threading.Lock()


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} cannot be read as Parquet. It may be damaged or cut short: write it again. "
            + describe(error)
        ) from None


def _open(file: BinaryIO, int96_unit: str, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(
        file,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
        **options,
    )


def _int96_unit(file: BinaryIO, leaves: list[str]) -> str:
    """Spark's timestamps wrap round without a word if one, such as 9999-12-31, is too far for nanoseconds."""
    for batch in _open(file, "us").iter_batches(columns=leaves, use_threads=False):
        for times in _leaves(batch.columns):
            if (
                pa.types.is_timestamp(times.type)
                and _largest(pc.abs(times.cast(pa.int64()))) >= 2**63 // 1000
            ):
                return "us"
    return "ns"


def _largest(numbers: pa.Array) -> int:
    return pc.max(numbers).as_py() or 0


def _leaves(columns: list[pa.Array]) -> Iterator[pa.Array]:
    for column in columns:
        if pa.types.is_struct(column.type):
            yield from _leaves(column.flatten())
        elif pa.types.is_nested(column.type):
            yield from _leaves([column.values])
        else:
            yield column


def scan_parquet(path: str, storage: Store, rows_per_shard: int, peek: bool) -> Scan[Columns]:
    with storage.open(path) as file, _explained(path):
        parquet, unit = _open(file, "ns"), "ns"
        if peek:
            return Scan({}, [], Columns(parquet.schema_arrow))
        if int96 := [leaf.path for leaf in parquet.schema if leaf.physical_type == "INT96"]:
            unit = _int96_unit(file, int96)
            parquet = _open(file, unit)
        schema, metadata = parquet.schema_arrow, parquet.metadata
        for name, count in Counter(schema.names).items():
            if count > 1:
                raise InputError(f"{path} has {count} columns named {name!r}. Rename all but one.")
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        row_bytes = max(
            (_row_bytes(file, parquet, index, rows_per_shard) for index in range(len(groups))), default=0
        )
        long = _long_columns(groups)
    if row_bytes > limits.MAX_RECORD_BYTES:
        raise InputError(
            f"{path} has rows larger than {limits.MAX_RECORD_BYTES // 2**20} MiB, which is the limit. "
            "Drop the largest column, and name large images by path."
        )
    rows, step = sum(group.num_rows for group in groups), min(rows_per_shard, _rows_that_fit(row_bytes))
    fields = [
        pa.field(field.name, field.type, metadata=LONG if field.name in long else None) for field in schema
    ]
    return Scan(
        Dialect(format="parquet", columns=schema.names, int96_unit=unit).stored(),
        [{"first_row": first, "rows": min(step, rows - first)} for first in range(0, rows, step)],
        Columns(pa.schema(fields, schema.metadata)),
    )


def _rows_that_fit(row_bytes: int) -> int:
    return limits.SLICE_BYTES // max(row_bytes, 1) or 1


def _row_bytes(file: BinaryIO, parquet: pq.ParquetFile, index: int, rows_per_shard: int) -> int:
    """The footer counts a repeated value once, however long it is. Where that could matter, measure."""
    group = parquet.metadata.row_group(index)
    size: int = group.total_byte_size // max(group.num_rows, 1)
    rows = min(rows_per_shard, parquet.metadata.num_rows)
    if not group.num_rows or size > limits.MAX_RECORD_BYTES or rows <= _rows_that_fit(group.total_byte_size):
        return size
    safe_rows = _rows_that_fit(_repeated_bytes(file, parquet, index))
    if safe_rows < rows:
        with _measuring:
            batches = parquet.iter_batches(safe_rows, row_groups=[index], use_threads=False)
            size = max(size, max(map(_plain_bytes, batches)) // min(safe_rows, group.num_rows))
            pa.default_memory_pool().release_unused()  # or each thread would keep its own
    return size


def _plain_bytes(batch: pa.RecordBatch) -> int:
    leaves = _leaves(batch.columns)
    return sum(
        (leaf.dictionary_decode() if pa.types.is_dictionary(leaf.type) else leaf).nbytes for leaf in leaves
    )


def _repeated_bytes(file: BinaryIO, parquet: pq.ParquetFile, index: int) -> int:
    """The size of a row that repeats the longest value in each of a row group's dictionaries."""
    group, size = parquet.metadata.row_group(index), 0
    for column in map(group.column, range(group.num_columns)):
        longest, name = 0, [column.path_in_schema]
        if "DELTA_BYTE_ARRAY" in column.encodings:  # any value may repeat the one before it
            longest = column.total_uncompressed_size
        elif column.physical_type == "BYTE_ARRAY" and any("DICTIONARY" in one for one in column.encodings):
            reader = _open(file, "ns", metadata=parquet.metadata, read_dictionary=name)
            # A batch comes with the whole dictionary, unless it holds no value.
            for batch in reader.iter_batches(_BATCH_ROWS, [index], name, use_threads=False):
                words = [
                    leaf.dictionary for leaf in _leaves(batch.columns) if pa.types.is_dictionary(leaf.type)
                ]
                if not words or (longest := max(_largest(pc.binary_length(one)) for one in words)):
                    break
        size += longest * column.num_values // group.num_rows
    return size


def _long_columns(groups: list[pq.RowGroupMetaData]) -> set[str]:
    names = set()
    for group in groups:
        for column in map(group.column, range(group.num_columns)):
            statistics = column.statistics if column.physical_type == "INT64" else None
            if statistics is None or not statistics.has_min_max:
                continue
            low, high = statistics.min_raw, statistics.max_raw
            is_unsigned = "isSigned=false" in str(statistics.logical_type)  # its large values look negative
            if max(abs(low), abs(high)) > EXACT_IN_FLOAT or (is_unsigned and high < 0):
                names.add(column.path_in_schema)
    return names


def read_parquet(
    path: str, dialect: Dialect, first_row: int, rows: int, storage: Store, names: list[str] | None
) -> pa.Table:
    """``names`` are the columns to read, if not all."""

    def pieces() -> Iterator[Piece]:
        with storage.open(path) as file:
            parquet, end = _open(file, dialect.int96_unit), 0
            # One group at a time: a batch cannot span the dictionaries of two nested columns.
            for index in range(parquet.num_row_groups):
                row, end = end, end + parquet.metadata.row_group(index).num_rows
                if end > first_row:
                    for batch in parquet.iter_batches(
                        min(rows, _BATCH_ROWS), [index], names, use_threads=False
                    ):
                        yield Piece(row, batch, end)
                        row += batch.num_rows

    with _explained(path):
        batches = read_range((path, storage.stat(path), str(names)), first_row, rows, pieces())
    return pa.Table.from_batches(batches) if batches else pa.table({})
