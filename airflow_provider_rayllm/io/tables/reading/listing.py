"""What a table's library says of one snapshot."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.io.partitions import Values
from airflow_provider_rayllm.io.storage.store import FileInfo
from airflow_provider_rayllm.spec.tables import Snapshot


@dataclass(frozen=True)
class LiveFile:
    """A Parquet file of the snapshot."""

    path: str
    size: int
    partition: Values
    constants: dict[str, Any]
    """The values of columns that the file may lack."""
    deletes: list[str] = field(default_factory=list)
    """Names what `deleted_rows` reads, so that a change shows without reading it."""
    deleted_rows: Callable[[], Iterable[int]] = tuple


@dataclass(frozen=True)
class TableListing:
    snapshot: Snapshot
    columns: pa.Schema
    """Each field says how files call it: see `projection`."""
    partition_keys: list[str]
    files: list[LiveFile]


@dataclass(frozen=True)
class TableFile(FileInfo):
    """Its version covers all that decides which rows it gives."""

    columns: pa.Schema = field(compare=False)
    live: LiveFile | None = field(compare=False)
    """``None`` stands for a table without files, which still has its columns."""


def partition_text(value: Any) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime):
        return value.isoformat()
    return None if value is None else str(value)
