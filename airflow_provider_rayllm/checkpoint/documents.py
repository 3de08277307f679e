"""The small files that say how far a partition is. docs/checkpoint-format.md describes them."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field, model_serializer

from airflow_provider_rayllm.checkpoint.envelope import GATED_FORMAT, Document, seal
from airflow_provider_rayllm.checkpoint.layout import STAGED
from airflow_provider_rayllm.checkpoint.review import Review

_MAX_CAUSES = 12
_EXAMPLE_CHARACTERS = 400
OTHER_CAUSES = "other causes"
# What differs between rows that failed for one reason: addresses, paths and numbers.
_PARTICULARS = re.compile(r"\S*/\S+|\d[\d,.]*\d|\d")

Place = tuple[int, int | None]
"""A row's number in its input file and, if that is text, its line. Both count from 1."""


def cause_of(error: str) -> str:
    return _PARTICULARS.sub("#", error[:400])[:160]


class Totals(BaseModel):
    """Sums over finished rows, answered or failed."""

    rows: int = 0
    failed: int = 0
    truncated: int = 0
    empty: int = 0
    input_cut: int = 0
    deduplicated: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    errors: dict[str, int] = Field(default_factory=dict)
    """Failed rows by their most frequent causes."""
    examples: dict[str, str] = Field(default_factory=dict)
    """For each of those causes, the start of one row's error. Release 7d99990 stored none."""
    skipped: int = 0
    """Rows that a column's ``when`` leaves out."""
    by_proxy: int = 0
    exploded: int = 0
    """The rows that ``explode`` has written for the published ones."""
    columns: dict[str, Totals] = Field(default_factory=dict)
    """Of each of ``output_columns``."""

    def __add__(self, other: Totals) -> Totals:
        return self._combine(other, 1)

    def __sub__(self, other: Totals) -> Totals:
        return self._combine(other, -1)

    def _combine(self, other: Totals, sign: int) -> Totals:
        counts: dict[str, Any] = {
            name: value + sign * getattr(other, name) for name, value in self if isinstance(value, int)
        }
        errors = Counter(self.errors)
        errors.update({cause: sign * count for cause, count in other.errors.items()})
        causes, known = most_frequent(+errors), other.examples | self.examples
        examples = {one: known[one] for one in causes if one in known}
        columns = {
            name: self.columns.get(name, Totals())._combine(other.columns.get(name, Totals()), sign)
            for name in self.columns | other.columns
        }
        return Totals(**counts, errors=causes, examples=examples, columns=columns)

    def list_errors(self, most_characters: int) -> str:
        """A line for each cause, with its count and an example."""
        text, left = "", max(self.failed, sum(self.errors.values()))
        for cause, count in self.errors.items():
            line = f"\n  {count} x {self.examples.get(cause, cause)}"
            if cause != OTHER_CAUSES and len(text + line) <= most_characters:
                text, left = text + line, left - count
        return f"{text}\n  {left} x {OTHER_CAUSES}" if left else text

    @model_serializer(mode="wrap")
    def _without_what_only_some_jobs_have(self, handler: Any) -> Any:
        optional = ("skipped", "by_proxy", "exploded", "columns")
        return {name: one for name, one in handler(self).items() if one or name not in optional}

    def of(self, column: str) -> Totals:
        return self.columns.get(column, self)

    @staticmethod
    def side_by_side(columns: Mapping[str, Totals]) -> Totals:
        """Of one shard. A row counts by the share of its columns that are done."""
        parts = columns.values()
        whole, rows = Totals.sum(parts), sum(one.rows for one in parts) // len(parts)
        # Until the shard is published, nothing tells whether two columns' counts are of the same rows.
        for name in ("failed", "truncated", "empty", "input_cut", "deduplicated", "by_proxy"):
            setattr(whole, name, min(rows, max(getattr(one, name) for one in parts)))
        causes = {f"{name}: {cause}": n for name, one in columns.items() for cause, n in one.errors.items()}
        whole.rows, whole.skipped, whole.errors = rows, 0, most_frequent(Counter(causes))
        examples = {
            f"{name}: {cause}": f"{name}: {example}"
            for name, one in columns.items()
            for cause, example in one.examples.items()
        }
        whole.examples = {cause: examples[cause] for cause in whole.errors if cause in examples}
        whole.columns = dict(columns)
        return whole

    @staticmethod
    def sum(parts: Iterable[Totals]) -> Totals:
        return sum(parts, Totals())


def by_cause(errors: Iterable[str]) -> dict[str, Any]:
    """The ``errors`` and the ``examples`` of `Totals`."""
    counts, firsts = Counter[str](), dict[str, str]()
    for error in errors:
        counts[cause := cause_of(error)] += 1
        firsts.setdefault(cause, error)
    causes = most_frequent(counts)
    return {"errors": causes, "examples": {one: _one_line(firsts[one]) for one in causes if one in firsts}}


def _one_line(error: str) -> str:
    """It may quote a row, whose control characters a terminal would obey."""
    text = "".join(one if one.isprintable() else " " for one in error[:_EXAMPLE_CHARACTERS])
    return f"{text}..." if len(error) > _EXAMPLE_CHARACTERS else text


def most_frequent(causes: Counter[str]) -> dict[str, int]:
    total = causes.total()
    named = [item for item in causes.most_common(_MAX_CAUSES + 1) if item[0] != OTHER_CAUSES]
    kept = dict(named[:_MAX_CAUSES])
    rest = total - sum(kept.values())
    return {**kept, OTHER_CAUSES: rest} if rest else kept


class ProxyCheck(BaseModel):
    """What a proxy would have made of a uniform sample of ``rows``, which the model has labelled."""

    column: str
    rows: int
    share: float
    """That it would have answered."""
    checked: dict[str, int]
    agreed: dict[str, int]
    """Both by the model's label."""
    unanswerable: int
    """Rows that it would have answered, and on which the model has failed."""


class Progress(BaseModel):
    rows_total: int = 0
    rows_published: int = 0
    rows_skipped: int = 0
    rows_untried: int = 0
    is_a_trial: bool = False
    shards_total: int = 0
    shards_done: int = 0
    shards_failed: int = 0
    totals: Totals = Field(default_factory=Totals)
    """Durable rows only."""
    running_shards: list[int] = Field(default_factory=list)
    proxy_checks: dict[str, ProxyCheck] = Field(default_factory=dict)
    """By the id of their calibration, which partitions may share."""

    @property
    def rows_in_the_end(self) -> int:
        """In its files, as far as ``explode`` has told."""
        return self.rows_total + (self.totals.exploded and self.totals.exploded - self.rows_published)


class State(Document):
    """Who owns the partition, and how far it is. It changes only by compare-and-swap."""

    epoch: int
    attempt: str
    status: Literal["running", "complete", "failed", "stopped", "held"]
    plan: str
    fingerprint: str
    progress: Progress
    error: str | None = None
    error_code: str | None = None
    """An `ErrorCode`, or one of a later release."""
    updated_at: float = 0.0
    stale_files: bool = False
    """The plan replaced an earlier one, whose files may still be there. New files are staged meanwhile."""
    published: str | None = None
    """The name of those files' plan, while they are untouched."""
    interrupted: bool = False
    """Some attempt never said that it had ended, so it could still wake up and write."""
    is_gated: bool = False
    """New files are staged until checks or an approval let them through, whether they replace any or not."""
    review: Review | None = None
    """Of the plan's files, once all of them are there."""
    earlier_review: Review | None = None
    """Until then, the last one, whose reasons still count if the files turn out the same."""

    def sealed(self) -> bytes:
        if self.is_gated and self.status != "complete":
            return seal(self.model_dump_json().encode(), GATED_FORMAT)
        return super().sealed()


class Success(Document):
    """The content of ``_SUCCESS``."""

    attempt: str
    fingerprint: str
    rows: int


class Marker(Document):
    """A shard's file is published, or staged."""

    key: str
    fingerprint: str
    file: str
    size: int
    sha256: str
    version: str
    """While the file keeps this version, it need not be read to be trusted."""
    totals: Totals
    finished_at: float
    failed_rows: list[Place] = Field(default_factory=list)
    """In the order of the file."""
    not_redone: dict[str, int] = Field(default_factory=dict)
    """Cut-off rows that keep their answer because the longer one failed, by cause."""
    empty_lists: list[int] = Field(default_factory=list)
    """The shard's rows whose exploded list was empty, and not null."""

    @property
    def rows_written(self) -> int:
        return self.totals.exploded or self.totals.rows

    @property
    def is_staged(self) -> bool:
        return self.file.startswith(STAGED)

    def vouches_for(self, data: bytes) -> bool:
        return hashlib.sha256(data).hexdigest() == self.sha256


class Failure(Document):
    """A shard used up its tries, or its job failed over rows that may kill engines."""

    key: str
    cause: str
    error_code: str | None = None
    failed_at: float
    suspects: list[int] = Field(default_factory=list)
    """The quarantined rows' positions in the order of sending, the likeliest first."""
