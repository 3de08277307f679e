"""Arrow IPC files and streams, such as those of Hugging Face's ``save_to_disk``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.errors import InputError, describe
from airflow_provider_rayllm.io.sources.contract import Scan
from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.cursors import Piece, read_range
from airflow_provider_rayllm.io.sources.files.scan import Columns, Dialect
from airflow_provider_rayllm.io.sources.files.widening import EXACT_IN_FLOAT, LONG
from airflow_provider_rayllm.io.storage.store import Store


@contextmanager
def _opened(path: str, storage: Store) -> Iterator[tuple[pa.Schema, Any]]:
    """The schema and the batches."""
    with storage.open(path) as file:
        has_a_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        try:
            reader = pa.ipc.open_file(file) if has_a_footer else pa.ipc.open_stream(file)
            yield (
                reader.schema,
                map(reader.get_batch, range(reader.num_record_batches)) if has_a_footer else reader,
            )
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{path} cannot be read as Arrow. It may be damaged or cut short: write it again. "
                + describe(error)
            ) from None


def scan_arrow(path: str, storage: Store, rows_per_shard: int, peek: bool) -> Scan[Columns]:
    rows, row_bytes, long = 0, 1, set()
    with _opened(path, storage) as (schema, batches):
        if len(set(schema.names)) < len(schema):
            raise InputError(f"{path} has two columns of one name. Rename one.")
        integers = [field.name for field in schema if field.type in (pa.int64(), pa.uint64())]
        for batch in () if peek else batches:
            rows, row_bytes = rows + len(batch), max(row_bytes, batch.nbytes // max(len(batch), 1))
            for name in integers:
                if any(abs(end or 0) > EXACT_IN_FLOAT for end in pc.min_max(batch[name]).as_py().values()):
                    long.add(name)
    step = min(rows_per_shard, limits.SLICE_BYTES // row_bytes or 1)
    fields = [pa.field(one.name, one.type, metadata=LONG if one.name in long else None) for one in schema]
    return Scan(
        Dialect(format="arrow", columns=schema.names).stored(),
        [{"first_row": first, "rows": min(step, rows - first)} for first in range(0, rows, step)],
        Columns(pa.schema(fields, schema.metadata)),
    )


def read_arrow(
    path: str, dialect: Dialect, first_row: int, rows: int, storage: Store, names: list[str] | None
) -> pa.Table:
    def pieces() -> Iterator[Piece]:
        with _opened(path, storage) as (_, batches):
            row = 0
            for batch in batches:
                yield Piece(row, batch.select(names or dialect.columns))
                row += len(batch)

    batches = read_range((path, storage.stat(path), str(names)), first_row, rows, pieces())
    return pa.Table.from_batches(batches) if batches else pa.table({})
