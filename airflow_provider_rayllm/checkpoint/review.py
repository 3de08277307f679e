"""What the checks found in a partition's files, and who published those. It is a part of the state."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, Field

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import shard_name
from airflow_provider_rayllm.errors import CheckFailedError


class ShownRow(BaseModel):
    shard: int
    row: int
    """In the shard's output file, from 0."""
    cells: dict[str, str | None]
    """What was asked, and what the check looked at, each cut short."""

    def described(self) -> str:
        cells = ", ".join(f"{name}={cell!r}" for name, cell in self.cells.items())
        return f"{shard_name('', self.shard)}, row {self.row + 1}: {cells}"


class Grown(BaseModel, ser_json_inf_nan="strings"):
    """The values whose share has grown most against the baseline. With none given, it is null."""

    of: Literal["labels", "numbers", "lengths"]
    labels: list[str] = Field(default_factory=list)
    all_but: list[str] | None = None
    range: tuple[float | None, float | None] | None = None
    """From the first to below the second."""


class CheckResult(BaseModel):
    name: str
    type: str
    severity: str
    at_least: float | None = None
    at_most: float | None = None
    value: float | None
    """``None`` if there was nothing to measure."""
    passed: bool | None = None
    """``None`` if there was nothing to measure, and that is no fault."""
    detail: str
    """The counts behind the value, or why there is none."""
    examples: list[ShownRow] = Field(default_factory=list)
    """The first few failing rows of a miss."""
    grown: Grown | None = None
    lacks_a_baseline: bool = False
    reason: str | None = None
    """Why the partition was published past this miss."""

    @property
    def margin(self) -> float:
        """How far the value is on the right side of its threshold."""
        if self.value is None:
            return 0
        above = [] if self.at_least is None else [self.value - self.at_least]
        return min(above + ([] if self.at_most is None else [self.at_most - self.value]))

    @property
    def is_an_error(self) -> bool:
        return self.passed is False and self.severity == "error"

    @property
    def blocks(self) -> bool:
        return self.is_an_error and self.reason is None

    @property
    def finding(self) -> str:
        """Such as ``0.1, and must be at least 0.9``."""
        if self.value is None:
            return "not measured"
        bounds = {"at least": self.at_least, "at most": self.at_most}
        wanted = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)
        return f"{self.value:.6g}, and must be {wanted}"

    def described(self, where: str) -> str:
        verb = "failed" if self.passed is False else "passed" if self.passed else "was skipped"
        past = f" It was published all the same: {self.reason!r}." if self.reason else ""
        return f"The check {self.name!r} {verb} in {where}: it is {self.finding} ({self.detail}).{past}"


class Review(BaseModel):
    files: str
    """`PartitionFiles.mark`: the results hold for these files alone."""
    baselines: str = ""
    """A mark of the outputs that drift was measured from."""
    results: list[CheckResult] = Field(default_factory=list)
    """In the order of the plan's ``checks``."""
    published_by: str | None = None
    """The task run or the user that published what was held."""
    published_at: float | None = None

    @property
    def id(self) -> str:
        """Of what an approval is given to: the files, and the checks that they fail."""
        return digest(self.files, [one.name for one in self.results if one.is_an_error])[:12]


def refusal_of(review: Review, where: str) -> CheckFailedError | None:
    """The findings come first, since a long error is cut short."""
    if not (misses := [one for one in review.results if one.blocks]):
        return None
    lines = [one.described(where) for one in misses]
    lines.append("The answers are kept, and what was published before stays as it is.")
    for miss in (one for one in misses if one.examples):
        lines += [f"Some rows that fail {miss.name!r}:", *(f"  {row.described()}" for row in miss.examples)]
    return CheckFailedError("\n".join(lines))


def worst_results(reviews: Mapping[str, Review]) -> list[tuple[str, CheckResult]]:
    """Each check's result in the partition where it did worst, with that partition's name."""
    by_check: dict[str, list[tuple[str, CheckResult]]] = {}
    for name, review in reviews.items():
        for result in review.results:
            by_check.setdefault(result.name, []).append((name, result))
    order = {False: 0, True: 1, None: 2}
    return [
        min(found, key=lambda pair: (not pair[1].blocks, order[pair[1].passed], pair[1].margin))
        for found in by_check.values()
    ]
