"""How a run's answers are spread over labels, numbers or lengths, beside those of other runs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checks.distribution import Distribution
from airflow_provider_rayllm.status.answers.cells import is_a_number, is_a_vector, plain, texts_of
from airflow_provider_rayllm.status.answers.deadline import Deadline
from airflow_provider_rayllm.status.answers.files import AnswerFile
from airflow_provider_rayllm.status.answers.run_answers import Answers

Kind = Literal["labels", "numbers", "characters", "tokens"]

_ROWS_SAMPLED, _FILES_SAMPLED, _FEW_NUMBERS = 1000, 16, 12
_LABELS_KEPT, _LABELS_SHOWN, _RANGES = 1000, 100, 10


def kind_of(answers: Answers) -> Kind | None:
    """Text and whole numbers are labels if the first rows say so. Vectors have no spread."""
    kind = plain(pa.nulls(0, answers.value_type)).type
    if answers.has_named_labels or kind == pa.bool_():
        return "labels"
    if is_a_vector(kind) or pa.types.is_floating(kind):
        return None if is_a_vector(kind) else "numbers"
    if kind != pa.string() and not is_a_number(kind):
        return "tokens"
    sample, names = Distribution(), columns_for(answers, "labels")
    for table in (one for file in answers.files[:_FILES_SAMPLED] for one in islice(file.tables(names), 1)):
        sample.add(measured(answers, "labels", table.slice(0, _ROWS_SAMPLED)).drop_null())
        if sample.rows >= _ROWS_SAMPLED:
            break
    if is_a_number(kind):
        return "labels" if len(sample.labels) <= _FEW_NUMBERS else "numbers"
    return "labels" if sample.looks_like_labels else "characters"


def columns_for(answers: Answers, kind: Kind) -> list[str]:
    return [f"{answers.answer}_generated_tokens" if kind == "tokens" else answers.value[0], answers.error]


def measured(answers: Answers, kind: Kind, table: pa.Table) -> pa.Array:
    """Each row's label or number. It is null for an error row."""
    cells = plain(table[columns_for(answers, kind)[0]] if kind == "tokens" else answers.values(table))
    if kind == "labels":
        cells = pc.utf8_trim_whitespace(texts_of(cells))
    else:
        cells = pc.utf8_length(texts_of(cells)) if kind == "characters" else cells
        cells = (
            cells.cast(pa.float64(), safe=False) if is_a_number(cells.type) else pa.nulls(len(cells), "f8")
        )
        cells = pc.if_else(pc.is_finite(cells), cells, None)
    errors = plain(table[answers.error])
    return cells if errors.null_count == len(errors) else pc.if_else(errors.is_null(), cells, None)


@dataclass
class _Tally:
    rows: int = 0
    errors: int = 0
    nulls: int = 0
    labels: Counter[str] = field(default_factory=Counter)
    numbers: list[np.ndarray] = field(default_factory=list)


@dataclass(frozen=True)
class Bar:
    counts: list[int]
    """For each run."""
    label: str | None = None
    low: float | None = None
    high: float | None = None
    """The range ends below it."""


@dataclass(frozen=True)
class Spread:
    kind: Kind
    rows: list[int]
    """For each run, those that are counted so far."""
    bars: list[Bar]
    errors: list[int]
    nulls: list[int]
    labels_left_out: int

    @property
    def largest_share(self) -> float:
        lines = [self.errors, self.nulls, *(bar.counts for bar in self.bars)]
        return max(count / (self.rows[at] or 1) for line in lines for at, count in enumerate(line)) or 1


def spread_of(runs: Sequence[Answers], deadline: Deadline) -> Spread | None:
    """The first run decides what is counted. ``None`` also while that is not known."""
    sampled = (file.identity for file in runs[0].files[:_FILES_SAMPLED])
    (kind,) = deadline.results([((kind_of, runs[0].value, *sampled), partial(kind_of, runs[0]))])
    if kind is None:
        return None
    places = [(at, file) for at, run in enumerate(runs) for file in run.files]
    jobs = [
        ((kind, runs[at].value, file.identity), partial(_tally, runs[at], kind, file)) for at, file in places
    ]
    sums = [_Tally() for _ in runs]
    for (at, _), found in zip(places, deadline.results(jobs), strict=True):
        if found:
            own = sums[at]
            own.rows, own.errors = own.rows + found.rows, own.errors + found.errors
            own.nulls += found.nulls
            own.labels.update(found.labels)
            own.numbers += found.numbers
    bars = _label_bars(sums) if kind == "labels" else _range_bars(sums)
    rows, errors, nulls = ([getattr(one, name) for one in sums] for name in ("rows", "errors", "nulls"))
    return Spread(kind, rows, bars[:_LABELS_SHOWN], errors, nulls, len(bars[_LABELS_SHOWN:]))


def _tally(answers: Answers, kind: Kind, file: AnswerFile) -> _Tally:
    tally = _Tally()
    for table in file.tables(columns_for(answers, kind)):
        cells, errors = measured(answers, kind, table), len(table) - table[answers.error].null_count
        tally.rows, tally.errors = tally.rows + len(table), tally.errors + errors
        tally.nulls += cells.null_count - errors
        if kind == "labels":
            counts = pc.value_counts(cells.drop_null())
            tally.labels.update(dict(zip(*(one.to_pylist() for one in counts.flatten()), strict=True)))
            tally.labels = Counter(dict(tally.labels.most_common(_LABELS_KEPT)))
        else:
            tally.numbers.append(np.sort(cells.drop_null().to_numpy()))
    return tally


def _label_bars(sums: list[_Tally]) -> list[Bar]:
    """By their largest share, so that a label which has vanished stays in sight."""
    labels = sorted({label for one in sums for label in one.labels})
    labels.sort(key=lambda label: max(one.labels[label] / (one.rows or 1) for one in sums), reverse=True)
    return [Bar([one.labels[label] for one in sums], label) for label in labels]


def _range_bars(sums: list[_Tally]) -> list[Bar]:
    """Of one round width. The first and the last are open, so that a few outliers do not stretch them."""
    parts = [part for one in sums for part in one.numbers if len(part)]
    if not parts:
        return []
    sample = np.concatenate([part[:: len(part) // 200 + 1] for part in parts])
    low, high = np.quantile(sample, [0.01, 0.99], method="nearest")
    least = max((high - low) / _RANGES, 1 if (sample % 1 == 0).all() else 0) or abs(high) / _RANGES or 1
    power = 10.0 ** math.floor(math.log10(least))
    width = next(step * power for step in (1, 2, 5, 10, 20) if step * power >= least)
    steps = range(math.floor(low / width), math.floor(high / width) + 2)
    edges = sorted({-math.inf, *(float(f"{step * width:.15g}") for step in steps), math.inf})
    counts = [
        sum((np.diff(np.searchsorted(part, edges)) for part in one.numbers), np.zeros(len(edges) - 1, int))
        for one in sums
    ]
    bars = [
        Bar([int(one[at]) for one in counts], None, *(end if math.isfinite(end) else None for end in ends))
        for at, ends in enumerate(pairwise(edges))
    ]
    return [bar for bar in bars if any(bar.counts) or None not in (bar.low, bar.high)]
