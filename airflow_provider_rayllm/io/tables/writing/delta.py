"""A Delta table as a `Target`. Its marks are application transactions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Transaction, write_deltalake
from deltalake.exceptions import CommitFailedError, DeltaError

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.paths import normalize
from airflow_provider_rayllm.io.storage.store import Store, WriteConflictError
from airflow_provider_rayllm.io.tables.delta import open_delta
from airflow_provider_rayllm.io.tables.writing.delta_headers import CREATED, add_headers
from airflow_provider_rayllm.io.tables.writing.delta_rules import refuse_unwritable
from airflow_provider_rayllm.spec.tables import OutputTable


class DeltaTarget:
    def __init__(self, storage: Store, settings: OutputTable) -> None:
        self._storage, self._path = storage, normalize(settings.name)
        self.schema, self.keys = None, []
        if table := open_delta(storage, self._path):
            self._table = table
            self.schema, self.keys = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns

    def create(self, schema: pa.Schema, keys: list[str]) -> None:
        # It would make a table of a folder of files, whose first VACUUM deletes them.
        listing = self._storage.list_folder(self._path)
        if not open_delta(self._storage, self._path):
            for path in (*listing.folders, *(file.path for file in listing.files)):
                if not path.endswith("/_delta_log"):
                    raise ConfigError(f"output_table: {self._path} holds {path}. Choose an empty folder.")
        try:
            DeltaTable.create(
                self._path,
                schema,
                partition_by=keys,
                storage_options=self._storage.options_for(self._path),
                commit_properties=CommitProperties(
                    max_commit_retries=0, app_transactions=[Transaction(*CREATED)]
                ),
            )
        except DeltaError:
            if open_delta(self._storage, self._path):
                raise WriteConflictError(self._path) from None
            raise

    def check(self, schema: pa.Schema, rows: Iterable[pa.Table]) -> None:
        refuse_unwritable(self._table, self._path, schema, rows)

    def settle(self, mark: tuple[str, int]) -> None:
        add_headers(self._storage, self._path, mark)

    def mark(self, name: str) -> int | None:
        return self._table.transaction_version(name)

    @cached_property
    def _files(self) -> dict[tuple[Any, ...], list[dict[str, Any]]]:
        actions, files = pa.table(self._table.get_add_actions()), defaultdict(list)
        used = {"path", "partition", "num_records", "deletion_vector"} & set(actions.schema.names)
        for file in actions.select(list(used)).to_pylist():
            files[tuple(file["partition"][key] for key in self.keys)].append(file)
        return files

    def _files_of(self, partition: Mapping[str, Any]) -> list[dict[str, Any]]:
        values = tuple(None if partition[key] == "" else partition[key] for key in self.keys)
        return self._files.get(values, [])

    def files(self, partition: Mapping[str, Any]) -> list[str]:
        return [f"{file['path']} {file.get('deletion_vector')}" for file in self._files_of(partition)]

    def count(self, partition: Mapping[str, Any]) -> int:
        files = self._files_of(partition)
        if any(file.get("num_records") is None or file.get("deletion_vector") for file in files):
            return sum(map(len, self.read(partition)))
        return sum(file["num_records"] for file in files)

    def read(self, partition: Mapping[str, Any]) -> Iterator[pa.RecordBatch]:
        yield from pa.RecordBatchReader.from_stream(self._table.scan(predicate=_predicate([partition])))

    def replace(
        self,
        partitions: Sequence[Mapping[str, Any]],
        schema: pa.Schema,
        rows: Iterable[pa.Table],
        marks: Mapping[str, int],
    ) -> None:
        batches = (batch for table in rows for batch in table.to_batches())
        transactions = [Transaction(name, number) for name, number in marks.items()]
        try:
            write_deltalake(
                self._table,
                pa.RecordBatchReader.from_batches(schema, batches),
                mode="overwrite",
                predicate=_predicate(partitions),
                schema_mode=None if schema == self.schema else "merge",
                commit_properties=CommitProperties(app_transactions=transactions),
            )
        except CommitFailedError as error:
            raise WriteConflictError(str(error)) from None


def _predicate(partitions: Sequence[Mapping[str, Any]]) -> str | None:
    each = (" AND ".join(_condition(*pair) for pair in partition.items()) for partition in partitions)
    return " OR ".join(each) or None


def _condition(key: str, value: Any) -> str:
    column = '"' + key.replace('"', '""') + '"'
    if value is None:
        return f"{column} IS NULL"
    if value == "":  # Delta stores an empty partition value as null
        return f"({column} IS NULL OR {column} = '')"
    if isinstance(value, bool | int):
        return f"{column} = {value}"
    return f"{column} = '" + str(value).replace("'", "''") + "'"
