"""Commits to Delta and Iceberg: all of a partition's rows, with a mark of its folder and one of its files."""

import logging
import random
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.fence import TRIES, keeps_changing
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.checkpoint.table import refusals
from airflow_provider_rayllm.checkpoint.table.commits import Finished, Planned
from airflow_provider_rayllm.checkpoint.table.contents import TableContents
from airflow_provider_rayllm.checkpoint.table.partition import TablePartition
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store, WriteConflictError
from airflow_provider_rayllm.io.tables import explained
from airflow_provider_rayllm.io.tables.writing.columns import merged, typed_values
from airflow_provider_rayllm.io.tables.writing.contract import Target, open_target
from airflow_provider_rayllm.spec.tables import OutputTable

log = logging.getLogger(__name__)


class LakeCommits:
    def __init__(self, storage: Store, settings: OutputTable) -> None:
        self._storage, self._settings = storage, settings
        self._open()

    def _open(self) -> None:
        with explained("open", self._settings.format, self._settings.name):
            self._target: Target = open_target(self._storage, self._settings)

    def _has(self, mark: tuple[str, int]) -> bool:
        return self._target.schema is not None and self._target.mark(mark[0]) == mark[1]

    def _has_a_say(self, partition: TablePartition) -> bool:
        """Not if the input has dropped a partition of which this table has nothing."""
        return bool(partition.plan.files) or self._has(partition.folder_mark())

    def holds(self, layout: Layout, plan: Plan, done: Mapping[int, Marker]) -> bool:
        partition = TablePartition(layout, plan)
        with explained("read", self._settings.format, self._settings.name):
            return not self._has_a_say(partition) or (
                self._has(partition.files_mark(done))
                and TableContents(self._storage, self._target, partition).has_all_of(done)
            )

    def prepare(self, plans: Sequence[Planned], vector_sizes: Mapping[str, int]) -> None:
        """Vectors are lists here, of any size."""
        self._prepare([(TablePartition(layout, plan), inputs) for layout, plan, inputs in plans])

    def _prepare(self, partitions: list[tuple[TablePartition, Iterable[pa.Table]]]) -> list[int]:
        with explained("write", self._settings.format, self._settings.name):
            partitions = [pair for pair in partitions if self._has_a_say(pair[0])]
            if partitions and self._target.schema is None:
                self._create([partition for partition, _ in partitions])
            foreign = map_calls(lambda pair: self._check(*pair), partitions)
            typed = ((one, typed_values(one.values, self._target.schema)) for one, _ in partitions)
            refusals.refuse_twins(self._settings.name, typed)
            return foreign

    def _create(self, partitions: list[TablePartition]) -> None:
        model = max(partitions, key=lambda one: one.plan.rows)
        others = (one.schema(None) for one in partitions if one.plan.rows)
        with suppress(WriteConflictError):
            self._target.create(
                reduce(partial(merged, widens=True), others, model.schema(None)), list(model.values)
            )
        self._open()

    def _check(self, partition: TablePartition, inputs: Iterable[pa.Table]) -> int:
        """Returns how many rows from elsewhere its commit deletes."""
        target, name = self._target, self._settings.name
        if set(target.keys) != set(partition.values):
            raise refusals.has_other_keys(name, target.keys, partition)
        partition.rehearse(target.schema, target.check, inputs)
        rows = target.count(typed_values(partition.values, partition.schema(target.schema)))
        if not rows:
            return 0
        mark, ours = partition.folder_mark()
        owner = target.mark(mark)
        if owner not in (None, ours):
            raise refusals.is_another_folders(name, partition)
        foreign = (
            rows if owner is None else TableContents(self._storage, target, partition).count_foreign_rows()
        )
        refusals.protect_foreign_rows(name, partition, foreign)
        return foreign

    def commit(self, finished: Sequence[Finished]) -> None:
        self._commit(finished)
        with explained("write", self._settings.format, self._settings.name):
            for claim, done in finished:  # also if it was an earlier try that committed
                self._target.settle(TablePartition(claim.layout, claim.plan).files_mark(done))

    def _commit(self, finished: Sequence[Finished]) -> None:
        for tried in range(TRIES):
            finished = [
                (claim, done) for claim, done in finished if not self.holds(claim.layout, claim.plan, done)
            ]
            if not finished:
                return
            foreign = sum(
                self._prepare([(TablePartition(claim.layout, claim.plan), ()) for claim, _ in finished])
            )
            try:
                return self._replace(finished, foreign)
            except WriteConflictError as conflict:
                log.info("Another writer changed %s first: %s", self._settings.name, conflict)
            except StorageError:
                for claim, _ in finished:
                    claim.fence.check()  # a newer attempt may have replaced the files
                raise
            time.sleep(random.uniform(0, 0.05 * 2**tried))
            self._open()
        raise keeps_changing(self._settings.name)

    def _replace(self, finished: Sequence[Finished], foreign: int) -> None:
        storage, target, name = self._storage, self._target, self._settings.name
        parts = [(TablePartition(claim.layout, claim.plan), done) for claim, done in finished]
        with explained("write", self._settings.format, name):
            schema, marks = target.schema, dict[str, int]()
            for (claim, done), (partition, _) in zip(finished, parts, strict=True):
                # This checks the claim after the table was opened, so a newer attempt's commit fails ours.
                TableContents(storage, target, partition).record(claim.fence, done)
                schema = partition.schema(schema)
                marks.update([partition.folder_mark(), partition.files_mark(done)])
            rows = (table for partition, done in parts for table in partition.read(storage, done, schema))
            target.replace(
                [typed_values(partition.values, schema) for partition, _ in parts], schema, rows, marks
            )
        refusals.warn_of_foreign_rows(name, foreign)
        for claim, _ in finished:
            log.info("%s is committed to %s.", claim.layout.folder, name)
