"""Commits to Postgres: one transaction deletes and inserts the rows that differ, and writes the ledger."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.checkpoint.table import refusals
from airflow_provider_rayllm.checkpoint.table.commits import Finished, Planned
from airflow_provider_rayllm.checkpoint.table.partition import TablePartition
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.tables.writing.columns import merged, typed_values
from airflow_provider_rayllm.io.tables.writing.postgres.connection import Connection, Server, transaction
from airflow_provider_rayllm.io.tables.writing.postgres.encoding import Encoder
from airflow_provider_rayllm.io.tables.writing.postgres.rows import Commit, PartitionRows, Present, batches
from airflow_provider_rayllm.io.tables.writing.postgres.table import ANY_SIZE, Table, VectorSizes
from airflow_provider_rayllm.io.tables.writing.row_set import RowSet
from airflow_provider_rayllm.spec.tables import OutputTable

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class _Change(NamedTuple):
    folder: str
    inserted: int
    deleted: int
    foreign: int
    losses: set[str]


class PostgresCommits:
    def __init__(self, storage: Storage, settings: OutputTable) -> None:
        self._storage, self._name = storage, settings.name
        self._server = Server(storage, settings.name)
        self._connections = threading.Semaphore(4)  # the planner has more threads than a server may allow

    def _run(self, work: Callable[[Table], Result]) -> Result:
        def on_the_table(connection: Connection) -> Result:
            return work(Table(connection, self._name))

        with self._connections:
            return self._server.run(on_the_table)

    def holds(self, layout: Layout, plan: Plan, done: Mapping[int, Marker]) -> bool:
        def holds(table: Table) -> bool:
            with transaction(table.connection):
                return _Comparison(table, TablePartition(layout, plan)).holds(done)

        return self._run(holds)

    def prepare(self, plans: Sequence[Planned], vector_sizes: Mapping[str, int]) -> None:
        def prepare(table: Table) -> None:
            wanted = []
            for layout, plan, inputs in plans:
                with transaction(table.connection):
                    if (one := _Comparison(table, TablePartition(layout, plan))).has_a_say:
                        one.count_foreign_rows()
                        wanted.append((one, inputs))
            refusals.refuse_twins(self._name, [(one.partition, one.values) for one, _ in wanted])
            for one, inputs in wanted:
                _rehearse(table, one.partition, inputs)
            _make_room(table, [one.partition for one, _ in wanted], vector_sizes)

        if plans:
            self._run(prepare)

    def commit(self, finished: Sequence[Finished]) -> None:
        try:
            changes = self._run(partial(self._commit, finished))
        except StorageError:
            for claim, _ in finished:
                claim.fence.check()  # a newer attempt may have replaced the files
            raise
        for one in changes:
            refusals.warn_of_foreign_rows(self._name, one.foreign)
            for loss in sorted(one.losses):
                log.warning("%s The files in %s have the values as they were.", loss, one.folder)
            text = "%s is committed to %s: %d row(s) inserted, and %d deleted."
            log.info(text, one.folder, self._name, one.inserted, one.deleted)

    def _commit(self, finished: Sequence[Finished], table: Table) -> list[_Change]:
        parts = [(TablePartition(claim.layout, claim.plan), done) for claim, done in finished]
        parts = [pair for pair in parts if _Comparison(table, pair[0]).has_a_say]
        _make_room(table, [partition for partition, _ in parts], {})
        for partition, done in parts:
            if sizes := self._awaited_sizes(table, partition, done):
                _make_room(table, [partition], sizes)
        with transaction(table.connection):
            changes = [self._replace(table, partition, done) for partition, done in parts]
            # A newer attempt claims first, and then waits for our lock. So it never commits before us.
            for claim, _ in finished:
                claim.fence.check()
        return [one for one in changes if one]

    def _awaited_sizes(
        self, table: Table, partition: TablePartition, done: Mapping[int, Marker]
    ) -> dict[str, int]:
        output = _output_columns(partition)
        names = [name for name, column in table.columns_for(output).items() if table.awaits_a_size(column)]
        sizes: dict[str, int] = {}
        for rows in partition.stream(self._storage, done, output) if names else ():
            sizes |= {name: len(vectors[0]) for name in names if len(vectors := rows[name].drop_null())}
            if len(sizes) == len(names):
                break
        return sizes

    def _replace(self, table: Table, partition: TablePartition, done: Mapping[int, Marker]) -> _Change | None:
        found = _Comparison(table, partition, locks=True)
        if found.holds(done):
            return None
        foreign, output = found.count_foreign_rows(), _output_columns(partition)
        encoder, schema = Encoder(table.columns_for(output)), partition.schema(table.holding(output))
        names = [column.name for column in encoder.columns.values()]
        present, deleted = found.present(names), 0

        def read(number: int) -> Iterator[pa.Table]:
            return partition.stream(self._storage, {number: done[number]}, schema)

        if present.rows:
            hashes = {
                number: b"".join(encoder.hashes(encoder.cells(rows)) for rows in batches(read(number)))
                for number in sorted(done)
            }
            published = RowSet.numbered(b"".join(hashes.values()))
            deleted = found.rows.delete(present, kept=published)  # first, for the sake of a unique index
            is_new = published.are_missing_from(present.rows)

            def new_rows() -> Iterator[pa.Table]:
                start = 0
                for number, own in hashes.items():
                    chosen = is_new.slice(start, len(own) // 8)
                    start += len(chosen)
                    for rows in read(number) if chosen.true_count else ():
                        yield rows.filter(chosen[: len(rows)])
                        chosen = chosen[len(rows) :]

            inserted = len(found.rows.insert(encoder, new_rows())) // 8
        else:
            published = RowSet.numbered(
                found.rows.insert(encoder, partition.stream(self._storage, done, schema))
            )
            inserted = len(published)
        stored, mark = found.rows.as_stored(published, names), partition.files_mark(done)[1]
        found.rows.record(Commit(partition.layout.folder, mark, names, stored, found.ever_committed - stored))
        kept = len(found.foreign_rows & published)
        return _Change(partition.layout.folder, inserted, deleted, foreign - kept, encoder.losses)


class _Comparison:
    """A partition's rows in the table, held against its last commit there."""

    def __init__(self, table: Table, partition: TablePartition, locks: bool = False) -> None:
        self._table, self.partition = table, partition
        output = partition.schema(None)
        keys = pa.schema(map(output.field, partition.values))
        names = {name: column.name for name, column in table.columns_for(keys).items()}
        values = typed_values(partition.values, table.holding(keys))
        self.values = {names.get(key, key): value for key, value in values.items()}
        self.rows = PartitionRows(table, self.values)
        if locks:
            self.rows.lock()
        self._last = self.rows.last_commit()
        self._is_ours = bool(self._last and self._last.folder == partition.layout.folder)
        self._present: dict[frozenset[str], Present] = {}

    def present(self, columns: Iterable[str] = ()) -> Present:
        """By these columns and those of the last commit."""
        names = frozenset([*columns, *(self._last.columns if self._last else ())])
        if names not in self._present:
            self._present[names] = self.rows.present(names)
        return self._present[names]

    @property
    def has_a_say(self) -> bool:
        """Not if the input has dropped a partition of which this table has nothing."""
        return bool(self.partition.plan.files) or (self._is_ours and self._table.exists)

    def holds(self, done: Mapping[int, Marker]) -> bool:
        if not (self.has_a_say and self._last and self._table.exists):
            return not self.has_a_say
        if self._last.files != self.partition.files_mark(done)[1]:
            return False
        return not (self._last.rows - self.present().rows or self._last.former & self.present().rows)

    @property
    def ever_committed(self) -> RowSet:
        return self._last.rows | self._last.former if self._last and self._is_ours else RowSet()

    @property
    def foreign_rows(self) -> RowSet:
        return self.present().rows - self.ever_committed

    def count_foreign_rows(self) -> int:
        """Refuses if the commit may not delete them."""
        name = self._table.name
        if self._table.exists and (keys := self.rows.other_keys()) is not None:
            raise refusals.has_other_keys(name, keys, self.partition)
        if self._last and not self._is_ours and self.present().rows:
            raise refusals.is_another_folders(name, self.partition)
        refusals.protect_foreign_rows(name, self.partition, foreign := len(self.foreign_rows))
        return foreign


def _output_columns(partition: TablePartition) -> pa.Schema:
    """Without a row, the input's types were settled with no value to go by."""
    output = partition.schema(None)
    certain = {*partition.values, *partition.plan.written_answers.names}
    return output if partition.plan.rows else pa.schema(one for one in output if one.name in certain)


def _rehearse(table: Table, partition: TablePartition, inputs: Iterable[pa.Table]) -> None:
    output, answers = _output_columns(partition), partition.plan.written_answers.names
    columns = table.columns_for(output)
    for column in (one for name, one in columns.items() if name in answers and one.takes_only_some_texts):
        raise column.refusal("not every answer would fit")
    in_doubt = Encoder(
        {
            name: column
            for name, column in columns.items()
            if name not in answers and (column.takes_only_some_texts or column.vector_size)
        }
    )

    def check(_: pa.Schema, rows: Iterable[pa.Table]) -> None:
        for batch in batches(rows if in_doubt.columns else ()):
            in_doubt.cells(batch)

    partition.rehearse(table.holding(output), check, inputs)


def _make_room(table: Table, partitions: list[TablePartition], sizes: Mapping[str, int]) -> None:
    if partitions:
        output = reduce(partial(merged, widens=True), map(_output_columns, partitions))
        vectors = {name: size for one in partitions for name, size in _vectors(one, sizes).items()}
        table.make_room(output, list(partitions[0].values), vectors)


def _vectors(partition: TablePartition, sizes: Mapping[str, int]) -> VectorSizes:
    """The job's own embeddings, and an earlier job's in its input."""
    vectors: dict[str, int | None] = {
        field.name: field.type.list_size
        for field in partition.plan.written_columns(partition.layout)
        if pa.types.is_fixed_size_list(field.type) and field.type.value_type == pa.float32()
    }
    for step in (one for one in partition.plan.steps if one.schema.types[0] == pa.list_(pa.float32())):
        rows_choose = f"{step.name}_dimensions" in step.schema.names
        vectors[step.name] = ANY_SIZE if rows_choose else sizes.get(step.name)
    return vectors
