"""Where a job's rows come from."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, PositiveInt, Tag, field_validator

from airflow_provider_rayllm.spec.base import Answers, Paths, Steers
from airflow_provider_rayllm.spec.inputs import DateRange, InputOptions
from airflow_provider_rayllm.spec.selection import Selection

Partitions = Annotated[
    Annotated[list[str], Field(min_length=1), Tag("list")] | Annotated[DateRange, Tag("range")],
    Discriminator(lambda value: "list" if isinstance(value, list | tuple) else "range"),
]


class SourceSettings(Selection):
    input_path: Steers[Paths] = Field(min_length=1)
    """A file, folder or glob, or a list of them, on a disk or in a bucket; or a Delta or Iceberg table. Files
    are recognized by their content, so moving the input keeps the answers. See docs/input.md."""
    input_options: Answers[InputOptions] = Field(default_factory=InputOptions)
    """How to read the input, where detection is not enough."""
    partitions: Steers[Partitions | None] = None
    """The partitions to answer. By default, all. See docs/backfills.md#choosing-partitions."""
    partition_order: Steers[Literal["ascending", "descending"]] = "ascending"
    """The order in which partitions are answered and published."""
    missing_input: Steers[Literal["stale", "keep", "drop"]] = "stale"
    """What becomes of the answers to a file that is gone. See docs/reruns.md#input-that-is-gone."""
    rows_per_shard: Steers[PositiveInt] = 20_000
    """The most rows in a shard, and so in one output file."""

    @field_validator("partitions", mode="before")
    @classmethod
    def _accept_one_partition(cls, value: Any) -> Any:
        return (None if value == "all" else [value]) if isinstance(value, str) else value

    @property
    def input_paths(self) -> list[str]:
        return [self.input_path] if isinstance(self.input_path, str) else self.input_path
