"""What a commit asks of a Delta or Iceberg table."""

import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa

from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.tables import OutputTable

_TARGETS = {
    "delta": "airflow_provider_rayllm.io.tables.writing.delta:DeltaTarget",
    "iceberg": "airflow_provider_rayllm.io.tables.writing.iceberg:IcebergTarget",
}


class Target(Protocol):
    """The table as it was when it was opened."""

    schema: pa.Schema | None
    """``None`` if there is no table yet."""
    keys: list[str]
    """The columns that it is partitioned by."""

    def create(self, schema: pa.Schema, keys: list[str]) -> None:
        """Raises `WriteConflictError` if another run was first."""

    def check(self, schema: pa.Schema, rows: Iterable[pa.Table]) -> None:
        """Raises `ConfigError` if `replace` would fail. It reads ``rows`` only for rules about them."""

    def settle(self, mark: tuple[str, int]) -> None:
        """What is left to do once the commit with this mark has landed. It can be repeated."""

    def mark(self, name: str) -> int | None:
        """The number that `replace` last stored under this name. A rollback does not take it back."""

    def files(self, partition: Mapping[str, Any]) -> list[str]:
        """Names that change whenever the partition's rows do."""

    def count(self, partition: Mapping[str, Any]) -> int: ...

    def read(self, partition: Mapping[str, Any]) -> Iterator[pa.RecordBatch]: ...

    def replace(
        self,
        partitions: Sequence[Mapping[str, Any]],
        schema: pa.Schema,
        rows: Iterable[pa.Table],
        marks: Mapping[str, int],
    ) -> None:
        """One commit, which also adds the columns that only ``schema`` has.

        Raises `WriteConflictError` if a partition has changed since the table was opened.
        """


def open_target(storage: Store, settings: OutputTable) -> Target:
    target: Target = pkgutil.resolve_name(_TARGETS[settings.format])(storage, settings)
    return target
