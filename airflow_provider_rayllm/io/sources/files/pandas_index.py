"""pandas stores an index of evenly spaced integers, such as ids 501 to 503, only in a file's metadata."""

from dataclasses import replace

import pyarrow as pa

from airflow_provider_rayllm.io.columns import fold
from airflow_provider_rayllm.io.sources.contract import Scan
from airflow_provider_rayllm.io.sources.files.scan import Columns


def with_the_index(scan: Scan[Columns], peek: bool) -> Scan[Columns]:
    """One without a name only numbers the rows. One of another length has outlived a change of them."""
    schema, rows = scan.columns.schema, sum(split["rows"] for split in scan.splits)
    try:
        (index,) = schema.pandas_metadata["index_columns"]
        name, ids = index["name"], range(index["start"], index["stop"], index["step"])
    except (TypeError, KeyError, ValueError):
        return scan
    if not isinstance(name, str) or fold(name) in map(fold, schema.names) or not (peek or len(ids) == rows):
        return scan
    dialect = scan.dialect | {"index": (name, ids.start, ids.step)}
    return replace(scan, dialect=dialect, columns=Columns(schema.insert(0, pa.field(name, pa.int64()))))


def index_values(start: int, step: int, first_row: int, rows: int) -> pa.Array:
    return pa.array(range(start + first_row * step, start + (first_row + rows) * step, step), pa.int64())
