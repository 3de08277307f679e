"""Whose rows a partition of ``output_table`` holds.

A mark says only that a commit once landed: it outlives a DELETE, a rollback and another writer's append.
File names do not outlive a compaction. So the rows themselves are compared, by their hashes.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.envelope import digest, seal, unseal
from airflow_provider_rayllm.checkpoint.fence import Fence
from airflow_provider_rayllm.checkpoint.output_state import read_output_state, take_inventory
from airflow_provider_rayllm.checkpoint.table.partition import TablePartition
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.store import ABSENT, Store, WriteConflictError
from airflow_provider_rayllm.io.tables.writing.columns import conformed, typed_values
from airflow_provider_rayllm.io.tables.writing.contract import Target
from airflow_provider_rayllm.io.tables.writing.row_set import RowSet


class TableContents:
    def __init__(self, storage: Store, target: Target, partition: TablePartition) -> None:
        self._storage, self._target, self._partition = storage, target, partition
        self._schema = partition.schema(target.schema)
        self._values = typed_values(partition.values, self._schema)
        self._rows_path = join(partition.layout.checkpoints, "table.rows")
        self._checked_path = join(partition.layout.checkpoints, "table.checked")

    def has_all_of(self, done: Mapping[int, Marker]) -> bool:
        """And no row of an earlier commit. Rows from elsewhere may lie beside them."""
        checked = digest(self._partition.files_mark(done), self._files).encode()
        if self._load(self._checked_path) == checked:
            return True
        published = self._published(done)
        committed = self._start_record(published) if self._committed is None else self._committed
        if published - self._present or (self._present - published) & committed:
            return False
        with suppress(StorageError):  # it only saves the next run from reading, and is true whoever wrote it
            self._storage.write(self._checked_path, seal(checked))
        return True

    def count_foreign_rows(self) -> int:
        """For a partition that this folder committed last."""
        if self._committed is not None:
            return len(self._present - self._committed)
        layout = self._partition.layout
        plan = read_output_state(self._storage, layout).plan
        done = take_inventory(self._storage, layout, plan).done if plan else {}
        name, number = self._partition.files_mark(done)
        if self._target.mark(name) != number:
            return 0  # nothing tells what was committed, so the mark is taken at its word
        return len(self._present - self._start_record(self._published(done)))

    def _start_record(self, committed: RowSet) -> RowSet:
        """An earlier release kept none, and the output tells only until it is replaced."""
        with suppress(StorageError, WriteConflictError):
            self._storage.write(self._rows_path, seal(committed.to_bytes()), ABSENT)
        return committed

    def record(self, fence: Fence, done: Mapping[int, Marker]) -> None:
        """Before their commit. Earlier rows stay on record, since a rollback brings them back."""
        rows = self._published(done) | (self._committed or RowSet())
        fence.write(self._rows_path, seal(rows.to_bytes()))

    @cached_property
    def _present(self) -> RowSet:
        batches = self._target.read(self._values) if self._files else ()
        tables = (conformed(pa.table(batch), self._schema, self._values) for batch in batches)
        return RowSet.of(tables, without=self._values)

    @cached_property
    def _files(self) -> list[str]:
        return sorted(self._target.files(self._values))

    @cached_property
    def _committed(self) -> RowSet | None:
        data = self._load(self._rows_path)
        return None if data is None else RowSet.from_bytes(data)

    def _published(self, done: Mapping[int, Marker]) -> RowSet:
        return RowSet.of(self._partition.read(self._storage, done, self._schema), without=self._values)

    def _load(self, path: str) -> bytes | None:
        found = self._storage.read(path)
        return unseal(found[0], path) if found else None
