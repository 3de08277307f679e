"""What a job says of itself: the task's XCom, and the lines that carry it to the client."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from airflow_provider_rayllm.errors import ErrorCode
from airflow_provider_rayllm.remedies import advice_line

MAX_LISTED = 5
_STATUS_PREFIX = "RAYLLM_STATUS "


class Projection(BaseModel):
    """What a trial says of the full job. ``gpu_hours`` is known if this attempt ran engines on GPUs."""

    rows: int
    prompt_tokens: int
    generated_tokens: int
    gpu_hours: float | None = None
    cost: float | None = None


class CheckSummary(BaseModel):
    """In the partition where it did worst. The last two are ``None`` if there was nothing to measure."""

    name: str
    value: float | None
    passed: bool | None


class LabelAgreement(BaseModel):
    rows: int
    """In the sample, those that the model gave this label."""
    agreement: float


class ProxySummary(BaseModel):
    share: float
    """Of the rows that are done, those that it has answered."""
    agreement: float | None
    """Measured on a sample, as if the model had not labelled that."""
    labels: dict[str, LabelAgreement]
    """The hundred lowest, from the lowest up."""


class RowCounts(BaseModel, defer_build=True):
    rows_done: int = 0
    """Answered or failed, by any attempt."""
    rows_generated: int = 0
    rows_resumed: int = 0
    rows_reused: int = 0
    rows_skipped: int = 0
    rows_deduplicated: int = 0
    rows_failed: int = 0
    rows_truncated: int = 0
    rows_empty: int = 0
    rows_input_cut: int = 0
    rows_by_proxy: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0


class ColumnSummary(RowCounts, defer_build=False):
    """One of ``output_columns``. Its ``rows_skipped`` are left out by ``when``, or with an earlier answer."""

    projection: Projection | None = None


class _Subject(BaseModel, defer_build=True):
    state: Literal["running", "succeeded", "failed", "stopped", "incomplete", "held"] = "running"
    output_path: str
    rows_total: int = 0


class Summary(RowCounts, _Subject):  # pydantic puts the last one's fields first
    """A few kB of strict JSON at any job size.

    Counts of rows and tokens describe the output. ``rows_generated``, ``rows_deduplicated``, the rates,
    the seconds and the cost describe this attempt.
    """

    rows_exploded: int = 0
    """The rows that ``explode`` has written. All other counts are of the rows that were asked."""
    rows_per_second: float = 0.0
    """From the first request to the last result."""
    tokens_per_second: float = 0.0
    """Generated tokens, over the same time."""
    engine_start_seconds: float = 0.0
    gpus: float = 0.0
    gpu_seconds: float = 0.0
    idle_gpu_seconds: float = 0.0
    """The part of ``gpu_seconds`` in which warm engines wait for a job."""
    cost: float | None = None
    """``None`` without a price."""
    token_cost: float = 0.0
    """The part of ``cost`` that is for endpoints."""
    requests_throttled: int = 0
    total_seconds: float = 0.0
    first_request_at: float | None = None
    """Unix time."""
    seconds_by_phase: dict[str, float] = Field(default_factory=dict)
    limited_by: str | None = None
    advice: str | None = None
    accelerations: dict[str, str] = Field(default_factory=dict)
    """For each speed-up, ``on``, or ``off:`` and the reason."""
    projection: Projection | None = None
    columns: dict[str, ColumnSummary] = Field(default_factory=dict)
    """Each of ``output_columns``."""
    proxy: dict[str, ProxySummary] = Field(default_factory=dict)
    """For each column whose proxy has been calibrated."""
    engines: int = 0
    engines_reused: int = 0
    engine_restarts: int = 0
    shards_total: int = 0
    shards_done: int = 0
    shards_failed: int = 0
    partitions_total: int = 0
    partitions_done: int = 0
    partitions_held: int = 0
    """Answered in full, and held back by a check or by ``publish=False``."""
    checks: list[CheckSummary] = Field(default_factory=list)
    failed_shards: dict[str, str] = Field(default_factory=dict)
    """The first few, each with its cause. ``rayllm status`` lists them all."""
    error: str | None = None
    error_code: str | None = None
    """An `ErrorCode`, or one of a later release."""
    warnings: list[str] = Field(default_factory=list)
    """The first few of this attempt. The log has them all."""

    def end(self, state: Literal["failed", "stopped"], error: str, code: ErrorCode | None) -> None:
        self.state, self.error, self.error_code = state, error + advice_line(code), code


class JobStatus(BaseModel):
    """The driver prints one every few seconds and one at its end.

    The log is the one channel that works when the client cannot see the cluster's storage.
    """

    model_config = ConfigDict(defer_build=True)

    summary: Summary
    phase: str = ""
    """A few words, such as "starting the engine"."""
    seconds_left: float | None = None
    retryable: bool = True
    """Whether another try could mend the failure."""
    finished_partitions: list[str] = Field(default_factory=list)
    """In the last status only: the complete partitions, as folders below ``output_path``."""
    unfinished_partitions: list[str] = Field(default_factory=list)
    """Likewise, the others that the job was to write."""
    review: str | None = None
    """In the last status of a job with checks or ``publish=False``: its result in Markdown."""
    review_ids: dict[str, str] = Field(default_factory=dict)
    """With that, each partition's folder and `Review.id`, which is empty if it is unfinished."""
    tries_with_other_ids: list[str] = Field(default_factory=list)
    """The states of the task run's earlier tries that ended with another result."""
    may_publish: bool = True
    """If not, even its complete partitions were published by someone else."""
    is_a_trial: bool = False
    refused_partitions: list[str] = Field(default_factory=list)
    """Those whose stored answers the job would not replace."""

    def to_line(self) -> str:
        return _STATUS_PREFIX + self.model_dump_json()

    @classmethod
    def from_line(cls, line: str) -> JobStatus | None:
        if not line.startswith(_STATUS_PREFIX):
            return None
        try:
            return cls.model_validate_json(line.removeprefix(_STATUS_PREFIX))
        except ValidationError:  # the log was read while the line was being written
            return None
