"""Finds a page of the rows that a query asks for, and stops at its deadline."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice

import numpy as np

from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.router import CALLS_AT_ONCE, map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.answers.deadline import Deadline
from airflow_provider_rayllm.status.answers.files import ShardFile
from airflow_provider_rayllm.status.answers.narrowing import RowTest, may_be_among, tests_of
from airflow_provider_rayllm.status.answers.query import Query
from airflow_provider_rayllm.status.answers.rows import Row, rows_in
from airflow_provider_rayllm.status.answers.run_answers import Answers, answers_in, open_partition
from airflow_provider_rayllm.status.answers.since import ChangesSince
from airflow_provider_rayllm.status.partitions import PartitionStatus

_QUICK_SECONDS = 0.2


@dataclass(frozen=True)
class FoundRow:
    partition: str
    file: ShardFile
    in_the_file: int
    position: int
    """Among the rows of all partitions that were searched."""
    row: Row
    beside: Sequence[str] = ()
    """Those of the row's cells that are other answers."""
    earlier: Row | None = None

    @property
    def number(self) -> int:
        """In its partition, from 1."""
        return self.file.first + self.in_the_file + 1


@dataclass
class Found:
    rows: list[FoundRow] = field(default_factory=list)
    next_start: int | None = None
    ran_out_of_time: bool = False
    problems: list[str] = field(default_factory=list)
    """Of files that cannot be read."""


@dataclass(frozen=True)
class _Candidate:
    partition: PartitionStatus
    answers: Answers
    tests: list[RowTest]
    file: ShardFile
    first: int


def find_rows(
    storage: Store,
    partitions: Sequence[PartitionStatus],
    query: Query,
    size: int,
    deadline: Deadline,
    since: ChangesSince | None = None,
) -> Found:
    """``since`` narrows the rows of a single partition to those that changed."""
    found, at_once, candidates = Found(), 1, _candidates(storage, partitions, query)

    def search(one: _Candidate) -> list[FoundRow]:
        try:  # one more than is shown tells where the next page starts
            wanted = _positions(one, query, since, size + 1 - len(found.rows))
            shown = [*one.answers.telling_columns, *(name for test in one.tests for name in test.shows)]
            shown += one.answers.beside
            rows = rows_in(one.answers, one.file, wanted, shown)
        except StorageError as error:
            found.problems.append(str(error))
            return []
        pairs = zip(wanted.tolist(), rows, strict=True)
        name, beside = one.partition.name, one.answers.beside
        return [FoundRow(name, one.file, at, one.first + at, row, beside) for at, row in pairs]

    began = None
    while some := list(islice(candidates, at_once)):
        if began and not deadline.seconds_left:  # each page gets further, however late it is
            found.next_start, found.ran_out_of_time = some[0].first, True
            break
        began = time.monotonic()
        found.rows += [row for rows in map_calls(search, some) for row in rows]
        if len(found.rows) > size:
            found.rows, found.next_start = found.rows[:size], found.rows[size].position
            break
        # Large files go one by one, or the page would be late. Calls to a bucket must overlap.
        is_quick = time.monotonic() - began < _QUICK_SECONDS
        at_once = min(2 * at_once, CALLS_AT_ONCE) if is_quick else at_once
    if since and (
        earlier := since.earlier_rows([(one.file, one.in_the_file) for one in found.rows], deadline)
    ):
        found.rows = [replace(one, earlier=row) for one, row in zip(found.rows, earlier, strict=True)]
    return found


def _candidates(storage: Store, partitions: Sequence[PartitionStatus], query: Query) -> Iterator[_Candidate]:
    end = 0
    for partition in partitions:
        first, end = end, end + partition.progress.rows_in_the_end
        if end <= query.start or not may_be_among(query, partition.progress.totals):
            continue
        if query.only == "check" and not partition.check_results:
            continue
        if output := open_partition(storage, partition, query.column):
            answers = answers_in(output).of_column(query.column)
            tests = list(tests_of(query, partition, output, answers))
            for file in output.files():
                if first + file.first + file.rows > query.start:
                    yield _Candidate(partition, answers, tests, file, first + file.first)


def _positions(one: _Candidate, query: Query, since: ChangesSince | None, most: int) -> np.ndarray:
    is_wanted = np.arange(one.file.rows) >= query.start - one.first
    if since:
        is_wanted &= np.isin(np.arange(len(is_wanted)), since.changed_in(one.file))
    marker = one.file.marker() if is_wanted.any() else None
    if not (marker and may_be_among(query, marker.totals)):
        return np.zeros(0, int)
    names, end = [name for test in one.tests for name in test.columns], 0
    for table in one.file.tables_by(marker, names) if names else ():
        own = is_wanted[end : (end := end + len(table))]
        if own.any():
            own &= reduce(np.logical_and, (test.passed_by(table) for test in one.tests))
        if is_wanted[:end].sum() >= most:
            break
    return np.flatnonzero(is_wanted)[:most]
