"""How a column's values are spread, in bounded memory, and how far two such spreads are apart."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_MOST_VALUES, _BINS = 2048, 10
_LONGEST_KEPT, _LONGEST_LABEL = 200, 60


@dataclass
class Distribution:
    rows: int = 0
    nulls: int = 0
    labels: Counter[str] = field(default_factory=Counter)
    """The most frequent ones."""
    numbers: Counter[float] = field(default_factory=Counter)
    """Of text, the lengths. Where there are too many, they lose their last ``dropped_bits``."""
    dropped_bits: int = 0

    def add(self, cells: pa.Array) -> None:
        """Text, or float64."""
        self.rows, self.nulls = self.rows + len(cells), self.nulls + cells.null_count
        cells = cells.drop_null()
        if cells.type == pa.string():
            counts = pc.value_counts(cells)
            commonest = counts.take(pc.array_sort_indices(counts.field(1), "descending")[:_MOST_VALUES])
            self._add_labels(_as_counter(commonest))
            cells = pc.utf8_length(cells).cast(pa.float64())
        while len(counts := pc.value_counts(_coarse(cells, self.dropped_bits))) > _MOST_VALUES:
            self._coarsen(self.dropped_bits + 1)
        self._add_numbers(_as_counter(counts))

    def merge(self, other: "Distribution") -> None:
        self.rows, self.nulls = self.rows + other.rows, self.nulls + other.nulls
        self._add_labels(other.labels)
        self._coarsen(max(self.dropped_bits, other.dropped_bits))
        self._add_numbers(other.numbers_without(self.dropped_bits))

    def remove(self, part: "Distribution") -> None:
        """One that was merged in."""
        self.rows, self.nulls = self.rows - part.rows, self.nulls - part.nulls
        self.labels -= part.labels
        self.numbers -= part.numbers_without(self.dropped_bits)

    def _add_labels(self, counts: Counter[str]) -> None:
        self.labels.update({label: count for label, count in counts.items() if len(label) <= _LONGEST_KEPT})
        if len(self.labels) > _MOST_VALUES:
            self.labels = Counter(dict(self.labels.most_common(_MOST_VALUES)))

    def _add_numbers(self, counts: Counter[float]) -> None:
        self.numbers.update(counts)
        while len(self.numbers) > _MOST_VALUES:
            self._coarsen(self.dropped_bits + 1)

    def _coarsen(self, bits: int) -> None:
        self.numbers, self.dropped_bits = self.numbers_without(bits), bits

    def numbers_without(self, bits: int) -> Counter[float]:
        numbers, coarse = Counter[float](), _coarse(pa.array(list(self.numbers), pa.float64()), bits)
        for number, count in zip(coarse.to_pylist(), self.numbers.values(), strict=True):
            numbers[number] += count
        return numbers

    @property
    def looks_like_labels(self) -> bool:
        """Most of its texts are short, and repeat."""
        repeated = (count for text, count in self.labels.items() if count > 1 and len(text) <= _LONGEST_LABEL)
        return 2 * sum(repeated) > self.rows - self.nulls

    def shares_of_labels(self) -> dict[Hashable, float]:
        """``None`` stands for null, and ``...`` for the rare ones."""
        counts: dict[Any, int] = {
            **self.labels,
            None: self.nulls,
            ...: max(self.rows - self.nulls - self.labels.total(), 0),
        }
        return {label: count / self.rows for label, count in counts.items()}


def _as_counter(counts: pa.StructArray) -> Counter[Any]:
    return Counter(dict(zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True)))


def _coarse(numbers: pa.Array, bits: int) -> pa.Array:
    truncated = pc.bit_wise_and(numbers.view(pa.int64()), -1 << bits).view(pa.float64())
    return pc.add(truncated, 0.0)  # which makes -0.0 a plain zero


def shares_of_ranges(*sides: Distribution) -> list[dict[Hashable, float]]:
    """By (lowest, lowest of the next) of ranges that hold a tenth of both sides together, and for null."""
    bits = max(side.dropped_bits for side in sides)
    shares = [{one: n / side.rows for one, n in side.numbers_without(bits).items()} for side in sides]
    whole, below = sum(sum(side.values()) for side in shares), 0.0
    bins: dict[int, list[float]] = {}
    for number in sorted({number for side in shares for number in side}):
        weight = sum(side.get(number, 0) for side in shares) / whole
        bins.setdefault(int((below + weight / 2) * _BINS), []).append(number)
        below += weight
    starts = [None, *(numbers[0] for numbers in list(bins.values())[1:]), None]
    ranges = {(starts[at], starts[at + 1]): numbers for at, numbers in enumerate(bins.values())}
    return [
        {None: side.nulls / side.rows} | {key: sum(own.get(one, 0) for one in ranges[key]) for key in ranges}
        for side, own in zip(sides, shares, strict=True)
    ]


def jensen_shannon(one: Mapping[Hashable, float], other: Mapping[Hashable, float]) -> float:
    """The distance, in base 2. SciPy has it, but a cluster need not have SciPy."""
    divergence = math.fsum(
        share * math.log2(2 * share / (share + opposite.get(key, 0))) / 2
        for side, opposite in ((one, other), (other, one))
        for key, share in side.items()
        if share
    )
    return min(round(math.sqrt(max(divergence, 0)), 6), 1)
