"""How far a column's values are from those of another output."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.review import CheckResult, Grown
from airflow_provider_rayllm.checks.columns import Column
from airflow_provider_rayllm.checks.distribution import Distribution, jensen_shannon, shares_of_ranges
from airflow_provider_rayllm.checks.measure import Measure
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.checks import DriftCheck


class Drift(Measure):
    check: DriftCheck

    def __init__(self, check: DriftCheck, files: PartitionFiles) -> None:
        self.check, self._column = check, Column(files, check.column)
        self.columns, self.own = [self._column], Distribution()
        self.baseline, self.baseline_path = Distribution(), check.against
        """For the caller to fill, from `of_the_baseline`."""
        if not (self._column.is_a_number or self._column.type in (pa.string(), pa.bool_())):
            raise ConfigError(f"{self._column.name} holds no labels, numbers or text. Name another column.")

    def of_the_baseline(self, files: PartitionFiles) -> "Drift":
        try:
            other = Drift(self.check, files)
            if other._column.is_a_number != self._column.is_a_number:
                raise ConfigError(
                    f"Its {other._column.name} is {other._column.type}, and ours {self._column.type}."
                )
        except ConfigError as error:
            raise ConfigError(
                f"The check {self.check.name!r} cannot compare with {files.layout.folder}. {error} "
                "Name an output that has such a column, or leave the check out for this run."
            ) from None
        return other

    def _cells(self, batch: pa.Table) -> pa.Array:
        cells = self._column.cells(batch)
        if self._column.is_a_number:
            return cells.cast(pa.float64(), safe=False)
        return pc.utf8_trim_whitespace(cells.cast(pa.string()))

    def _counts(self, batch: pa.Table) -> pa.Array:
        return pc.and_(self._column.is_good(batch), self._column.is_asked(batch))

    def add(self, batch: pa.Table) -> None:
        self.own.add(self._cells(batch).filter(self._counts(batch)))

    def result(self) -> CheckResult:
        column, sides = self._column, (self.own, self.baseline)
        if not self.own.rows:
            return self._result(None, "no row has an answer")
        if not self.baseline.rows:
            return self._result(None, f"{self.baseline_path} has no published answers", lacks_a_baseline=True)
        of: Any = "numbers" if column.is_a_number else "lengths"
        if column.labels or column.type == pa.bool_() or any(side.looks_like_labels for side in sides):
            of = "labels"
        now, before = (
            [one.shares_of_labels() for one in sides] if of == "labels" else shares_of_ranges(*sides)
        )
        key: Any = max(now, key=lambda key: now[key] - before.get(key, 0))
        grown, what = Grown(of=of), "null"
        if isinstance(key, str):
            grown.labels, what = [key], f"{key!r:.80}"
        elif isinstance(key, tuple):
            grown.range = low, high = key
            ends = [f"from {low:g}" if low is not None else "", f"below {high:g}" if high is not None else ""]
            what = " to ".join(filter(None, ends)) or "not null"
        elif key is ...:
            grown.all_but, what = [label for label, _ in self.baseline.labels.most_common(100)], "rare ones"
        detail = f"the {of} of {column.name} against {self.baseline_path}"
        if not (distance := jensen_shannon(now, before)):
            return self._result(0, detail)
        detail += f"; {what} went from {before.get(key, 0):.1%} to {now[key]:.1%}"
        return self._result(distance, detail, grown=grown)

    def failing(self, batch: pa.Table, result: CheckResult) -> pa.Array:
        """No single row drifts, so these are the rows of the label or range that has grown most."""
        cells, grown = self._cells(batch), result.grown
        if grown is None:
            return pa.repeat(False, len(batch))
        if grown.labels:
            is_in = pc.is_in(cells, pa.array(grown.labels))
        elif grown.all_but is not None:
            is_in = pc.and_not(cells.is_valid(), pc.is_in(cells, pa.array(grown.all_but, pa.string())))
        elif grown.range:
            numbers, (low, high) = pc.utf8_length(cells) if grown.of == "lengths" else cells, grown.range
            is_in = numbers.is_valid() if low is None else pc.greater_equal(numbers, low)
            is_in = is_in if high is None else pc.and_(is_in, pc.less(numbers, high))
        else:
            is_in = cells.is_null()
        return pc.and_(is_in, self._counts(batch)).fill_null(False)
