"""An Iceberg table as a `Target`. Its marks are table properties, which outlive snapshots."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa
from pyiceberg.exceptions import (
    CommitFailedException,
    NoSuchNamespaceError,
    NoSuchTableError,
    TableAlreadyExistsError,
    ValidationException,
)
from pyiceberg.expressions import AlwaysTrue, And, BooleanExpression, EqualTo, IsNull, Or, Reference
from pyiceberg.expressions.literals import literal
from pyiceberg.io.pyarrow import ArrowScan, schema_to_pyarrow
from pyiceberg.table import FileScanTask, TableProperties
from pyiceberg.table.metadata import SUPPORTED_TABLE_FORMAT_VERSION
from pyiceberg.table.snapshots import IsolationLevel, Operation
from pyiceberg.transforms import IdentityTransform

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.store import Store, WriteConflictError
from airflow_provider_rayllm.io.tables.iceberg import open_catalog
from airflow_provider_rayllm.spec.tables import OutputTable

# pyiceberg streams into unpartitioned tables only, so this much is held and written at a time.
_FILE_BYTES = 256 * 2**20


class IcebergTarget:
    def __init__(self, storage: Store, settings: OutputTable) -> None:
        assert settings.catalog
        self._catalog, self._name = open_catalog(storage, settings.catalog), settings.name
        self.schema, self.keys = None, []
        self._planned: dict[tuple[tuple[str, Any], ...], list[FileScanTask]] = {}
        try:
            self._table = self._catalog.load_table(self._name)
        except (NoSuchTableError, NoSuchNamespaceError):
            return
        schema = self._table.schema()
        self.schema = schema_to_pyarrow(schema, include_field_ids=False)
        self.keys = [
            str(schema.find_column_name(one.source_id))
            if isinstance(one.transform, IdentityTransform)
            else f"{one.transform}({schema.find_column_name(one.source_id)})"
            for one in self._table.spec().fields
        ]

    def create(self, schema: pa.Schema, keys: list[str]) -> None:
        namespace = self._catalog.namespace_from(self._name)
        if not self._catalog.namespace_exists(namespace):
            self._catalog.create_namespace_if_not_exists(namespace)
        try:
            with (
                self._catalog.create_table_transaction(self._name, schema) as transaction,
                transaction.update_spec() as spec,
            ):
                for key in keys:
                    spec.add_identity(key)
        except (TableAlreadyExistsError, CommitFailedException):
            raise WriteConflictError(self._name) from None

    def check(self, schema: pa.Schema, rows: Iterable[pa.Table]) -> None:
        if (version := self._table.format_version) > SUPPORTED_TABLE_FORMAT_VERSION:
            raise ConfigError(
                f"output_table: {self._name} has Iceberg's format version {version}, which pyiceberg cannot "
                f"write. Choose one of version {SUPPORTED_TABLE_FORMAT_VERSION}, or let the job create one."
            )
        if (
            kind := self._table.properties.get(TableProperties.WRITE_FILE_FORMAT, "parquet")
        ).lower() != "parquet":
            raise ConfigError(
                f"output_table: {self._name} asks for {kind} files, and only Parquet is written. Set its "
                f"{TableProperties.WRITE_FILE_FORMAT} to parquet, or choose another table."
            )

    def settle(self, mark: tuple[str, int]) -> None:
        """Nothing, since its files are written by the job's own `Store`."""

    def mark(self, name: str) -> int | None:
        return int(self._table.properties[name]) if name in self._table.properties else None

    def _tasks(self, partition: Mapping[str, Any]) -> list[FileScanTask]:
        key = tuple(partition.items())
        if key not in self._planned:
            self._planned[key] = list(self._table.scan(_condition(partition)).plan_files())
        return self._planned[key]

    def files(self, partition: Mapping[str, Any]) -> list[str]:
        return [file.file_path for task in self._tasks(partition) for file in (task.file, *task.delete_files)]

    def count(self, partition: Mapping[str, Any]) -> int:
        tasks = self._tasks(partition)
        if any(task.delete_files or task.residual != AlwaysTrue() for task in tasks):
            return sum(map(len, self.read(partition)))
        return sum(task.file.record_count for task in tasks)

    def read(self, partition: Mapping[str, Any]) -> Iterator[pa.RecordBatch]:
        scan = ArrowScan(self._table.metadata, self._table.io, self._table.schema(), _condition(partition))
        for task in self._tasks(partition):  # given them all, it would hold them all in memory
            yield from scan.to_record_batches([task])

    def replace(
        self,
        partitions: Sequence[Mapping[str, Any]],
        schema: pa.Schema,
        rows: Iterable[pa.Table],
        marks: Mapping[str, int],
    ) -> None:
        metadata = self._table.metadata
        if metadata.isolation_level(Operation.DELETE) != IsolationLevel.SERIALIZABLE:
            # Its own retry would then put our rows beside a rival's. This changes only our copy.
            once = {**metadata.properties, TableProperties.COMMIT_NUM_RETRIES: "0"}
            self._table.metadata = metadata.model_copy(update={"properties": once})
        warnings.filterwarnings("ignore", "Delete operation did not match any records")
        try:
            with self._table.transaction() as transaction:
                if schema != self.schema:
                    with transaction.update_schema() as update:
                        update.union_by_name(schema)
                transaction.delete(reduce(Or, map(_condition, partitions)))
                for table in _gathered(rows, schema):
                    transaction.append(table)
                transaction.set_properties({name: str(number) for name, number in marks.items()})
        except (CommitFailedException, ValidationException) as error:
            raise WriteConflictError(str(error)) from None


def _condition(partition: Mapping[str, Any]) -> BooleanExpression:
    tests: list[Any] = [
        IsNull(term=Reference(key)) if value is None else EqualTo(term=Reference(key), value=literal(value))
        for key, value in partition.items()
    ]
    everything: BooleanExpression = AlwaysTrue()
    return reduce(And, tests, everything)


def _gathered(rows: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
    """At least one, since only a commit with a snapshot is checked against a rival's."""
    held, size = [schema.empty_table()], 0
    for table in rows:
        if size > _FILE_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
        held.append(table)
        size += table.nbytes
    yield pa.concat_tables(held)
