"""A job's progress as lines for a log."""

import time
from collections.abc import Callable
from datetime import timedelta

from airflow_provider_rayllm.status.summary import JobStatus

_SECONDS_BETWEEN_LINES = 15


def describe_progress(status: JobStatus) -> str:
    summary = status.summary
    parts = [status.phase] if status.phase else []
    if summary.rows_total:
        share = summary.rows_done / summary.rows_total
        parts.append(f"{summary.rows_done:,} of {summary.rows_total:,} rows ({share:.0%})")
    if summary.rows_failed:
        parts.append(f"{summary.rows_failed:,} failed")
    if summary.partitions_total > 1:
        parts.append(f"{summary.partitions_done} of {summary.partitions_total} partitions")
    if summary.rows_per_second:
        parts.append(f"{summary.rows_per_second:,.1f} rows/s, {summary.tokens_per_second:,.0f} tokens/s")
    if status.seconds_left is not None and summary.state == "running":
        parts.append(f"{timedelta(seconds=round(status.seconds_left))} left")
    return "Progress: " + ", ".join(parts or [summary.state])


class ProgressLines:
    """Logs a line when the phase changes, and otherwise now and then."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._phase: str | None = None
        self._due_at = 0.0

    def update(self, status: JobStatus) -> bool:
        """Whether a line was due."""
        if is_due := status.phase != self._phase or time.monotonic() >= self._due_at:
            self._phase, self._due_at = status.phase, time.monotonic() + _SECONDS_BETWEEN_LINES
            self._log(describe_progress(status))
        return is_due
