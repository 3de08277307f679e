"""The share of answers that equal their row's label."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.review import CheckResult
from airflow_provider_rayllm.checks.columns import Column
from airflow_provider_rayllm.checks.measure import Measure, count, for_each_value
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.checks import AccuracyCheck


class Accuracy(Measure):
    check: AccuracyCheck

    def __init__(self, check: AccuracyCheck, files: PartitionFiles) -> None:
        self.check, self._labelled, self._wrong = check, 0, 0
        self.columns = self._answer, self.label = [Column(files, check.column), Column(files, check.against)]
        if self._answer.path == self.label.path:
            raise ConfigError(f"It holds {check.against} against itself. Name the column of labels there.")

    def has_a_label(self, batch: pa.Table) -> pa.Array:
        """A CSV file has no null, so a blank cell is no label either."""
        return pc.not_equal(_as_text(self.label.cells(batch)), "").fill_null(False)

    def can_be_right(self, batch: pa.Table) -> pa.Array:
        """For each row of the input, whether any answer could equal its label."""
        if not self._answer.labels:
            return self.has_a_label(batch)
        labels, kinds = self.label.cells(batch), {pa.string(), self.label.type}
        answers = comparable(pa.array(self._answer.labels), kinds)
        return pc.is_in(comparable(labels, kinds), answers, skip_nulls=True)

    def _counts(self, batch: pa.Table) -> pa.Array:
        return pc.and_(self.has_a_label(batch), self._answer.is_asked(batch))

    def add(self, batch: pa.Table) -> None:
        self._labelled += count(self._counts(batch))
        self._wrong += count(self.failing(batch))

    def result(self) -> CheckResult:
        right, labelled = self._labelled - self._wrong, self._labelled
        if not labelled:
            return self._result(None, f"no row has a value in {self.label.name}")
        detail = f"{self._answer.name} equals {self.label.name} in {right:,} of {labelled:,} labelled rows"
        return self._result(right / labelled, detail)

    def failing(self, batch: pa.Table, result: CheckResult | None = None) -> pa.Array:
        is_equal = are_equal(self._answer.cells(batch), self.label.cells(batch))
        return pc.and_not(self._counts(batch), pc.and_(is_equal, self._answer.is_good(batch)))


def are_equal(answers: pa.Array, labels: pa.Array) -> pa.Array:
    """Text without the white space around it, and as a number if the other side is one. Never null."""
    kinds = {answers.type, labels.type}
    return pc.equal(comparable(answers, kinds), comparable(labels, kinds)).fill_null(False)


def comparable(cells: pa.Array, kinds: set[pa.DataType]) -> pa.Array:
    """Answers or labels, in the one type in which those of all ``kinds`` can be equal."""
    if all(map(pa.types.is_integer, kinds)) or not any(map(_is_numeric, kinds)):
        return _as_text(cells)
    precision = pa.float32() if pa.float32() in kinds else pa.float64()
    numbers = cells if _is_numeric(cells.type) else for_each_value(cells, _number, precision)
    return numbers.cast(precision, safe=False)


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _as_text(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(cells.cast(pa.string()))


def _number(cell: Any) -> float | None:
    text = str(cell).strip().lower()
    try:
        return float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        return None
