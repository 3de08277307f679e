"""Where a job's answers go, and what becomes of those that are there."""

from typing import Any, Literal

from pydantic import Field, field_validator

from airflow_provider_rayllm.spec.base import Answers, Paths, PathText, Steers
from airflow_provider_rayllm.spec.checkpoint import CheckpointSettings
from airflow_provider_rayllm.spec.checks import Checks
from airflow_provider_rayllm.spec.tables import OutputTable


class SinkSettings(CheckpointSettings):
    output_path: Steers[PathText] = Field(min_length=1)
    """The folder for the answers and their checkpoints. See docs/output.md."""
    output_format: Answers[Literal["parquet", "jsonl", "openai"]] = "parquet"
    """The format of the output files. ``openai`` is OpenAI's batch result format."""
    output_table: Steers[OutputTable | None] = None
    """A table to which each finished partition is also committed."""
    overwrite: Steers[bool] = False
    """Replace answers although the requests have changed, or their input is gone. See docs/reruns.md."""
    keep_replaced_days: Steers[float] = Field(7, ge=0)
    """How long answers that have left the output count for reuse. See docs/reruns.md#replaced-answers."""
    reuse_from: Steers[Paths | None] = None
    """Earlier outputs, whose answers are copied for equal requests. See docs/cost.md#daily-snapshots."""
    max_failed_rows: Steers[int | float | None] = None
    """The count or share of error rows that a partition may have. See docs/output.md#error-rows."""
    checks: Steers[Checks] = Field(default_factory=list)
    """What each partition must pass before it is published. See docs/safe-changes.md#check."""
    publish: Steers[bool] = True
    """``False`` holds each partition back until someone publishes it. See docs/safe-changes.md#publish."""
    max_shard_retries: Steers[int] = Field(2, ge=0)
    """How often a shard is tried again when the store refuses to read or publish it."""

    @field_validator("max_failed_rows", mode="before")
    @classmethod
    def _count_or_share(cls, value: Any) -> int | float:
        if isinstance(value, str):
            value = int(value) if value.strip().isdigit() else float(value)
        is_count = isinstance(value, int) and value >= 0
        if not (is_count or (isinstance(value, float) and 0 <= value <= 1)):
            raise ValueError("expected a count such as 10, or a share from 0.0 to 1.0")
        return int(value) if is_count else float(value)

    @property
    def reuse_paths(self) -> list[str]:
        paths = self.reuse_from if isinstance(self.reuse_from, list) else [self.reuse_from]
        return [path for path in paths if path]
