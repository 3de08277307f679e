"""Which of a partition's answers have changed since another run, worked out in the background."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np

from airflow_provider_rayllm.status.answers.changes import (
    BY_REQUEST,
    NO_PARTNER,
    Changes,
    Digest,
    Digester,
    changes_between,
    input_columns,
    tolerance_for,
)
from airflow_provider_rayllm.status.answers.deadline import Deadline
from airflow_provider_rayllm.status.answers.files import AnswerFile
from airflow_provider_rayllm.status.answers.rows import Row, rows_at
from airflow_provider_rayllm.status.answers.run_answers import Answers


@dataclass(frozen=True)
class ChangesSince:
    earlier: Answers
    earlier_sizes: list[int]
    changes: Changes
    spans: dict[str, slice]
    """The rows of each of the partition's files, by its identity."""

    @property
    def rows_changed(self) -> int:
        return int(self.changes.is_changed.sum())

    @property
    def rows_compared(self) -> int:
        return int((self.changes.partners != NO_PARTNER).sum())

    def changed_in(self, file: AnswerFile) -> np.ndarray:
        return np.flatnonzero(self.changes.is_changed[self.spans[file.identity]])

    def earlier_rows(self, rows: list[tuple[AnswerFile, int]], deadline: Deadline) -> list[Row] | None:
        positions = [int(self.changes.partners[self.spans[file.identity].start + at]) for file, at in rows]
        key = _identity(self.earlier), *positions
        return deadline.results([(key, partial(rows_at, self.earlier, self.earlier_sizes, positions))])[0]


def changes_since(earlier: Answers, answers: Answers, deadline: Deadline) -> ChangesSince | float:
    """Until that is known, the share of the files that are read."""
    # Requests that are made from the same columns have their keys stored, so no input need be read.
    by = BY_REQUEST if earlier.asked == answers.asked else input_columns(earlier, answers)
    jobs = [
        ((file.identity, one.answers.value, one.key_columns, one.as_text), partial(one.of_file, file))
        for one in Digester.pair(earlier, answers, by)
        for file in one.answers.files
    ]
    digests = list(filter(None, deadline.results(jobs)))
    if len(digests) < len(jobs):
        return len(digests) / len(jobs)
    old, new = digests[: len(earlier.files)], digests[len(earlier.files) :]

    def join() -> Changes:
        return changes_between(Digest.joined(old), Digest.joined(new), tolerance_for(answers))

    if (changes := deadline.results([(tuple(key for key, _ in jobs), join)])[0]) is None:
        return 0.99
    ends = np.cumsum([0, *(len(one.keys) for one in new)]).tolist()
    spans = {file.identity: slice(*ends[at : at + 2]) for at, file in enumerate(answers.files)}
    return ChangesSince(earlier, [len(one.keys) for one in old], changes, spans)


def _identity(answers: Answers) -> Hashable:
    return answers.value, *(file.identity for file in answers.files)
