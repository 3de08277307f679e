"""Whether work that depends on a partition may start. Every mode of the sensor decides here."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.metrics import PartitionMetrics, read_metrics
from airflow_provider_rayllm.status.partitions import read_latest_run

_ENDED_TASK_STATES = {"success", "failed", "upstream_failed", "skipped", "removed"}


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["ready", "wait", "failed"]
    message: str
    metrics: PartitionMetrics


@dataclass(frozen=True)
class PartitionWait:
    """Its fields are plain JSON, since they travel as a trigger's arguments."""

    output_path: str
    partition: str = ""
    min_share: float = 1.0
    producer_task_id: str | None = None
    since: float = 0.0
    """The start of the DAG run. What is older was not written by this run's producer."""

    def check(self, storage: Store, producer_states: Collection[str | None] = ()) -> Verdict:
        """Read ``producer_states`` first: only then has a producer that ended written all that it will."""
        has_ended = bool(producer_states) and all(state in _ENDED_TASK_STATES for state in producer_states)
        may_write = self.producer_task_id is not None and not has_ended
        metrics = read_metrics(storage, self.output_path, self.partition)
        state, told = metrics["state"], _describe(metrics)
        producer = f"task {self.producer_task_id!r}"
        has_share = state != "failed" and self.min_share < 1 and metrics["share"] >= self.min_share

        if state == "complete" or has_share:
            if may_write and not self._is_current(storage, metrics):
                advice = f"That is older than this run, and {producer} may redo it."
                return Verdict("wait", f"{told} {advice}", metrics)
            return Verdict("ready", told, metrics)
        if state == "failed" and may_write:
            return Verdict("wait", f"{told} Waiting, since {producer} may still try again.", metrics)
        if state == "failed":
            advice = "The report of the task that writes it, or `rayllm status`, says what to do."
            return Verdict("failed", f"{told} {advice}", metrics)
        if has_ended and state != "running":
            advice = "Check that its output_path and partitions cover this one, then clear both tasks."
            return Verdict("failed", f"{told} The {producer} has ended. {advice}", metrics)
        return Verdict("wait", told, metrics)

    def _is_current(self, storage: Store, metrics: PartitionMetrics) -> bool:
        if (metrics["updated_at"] or 0) >= self.since:
            return True
        # A job records its run after it has claimed all that it will redo, and it left this partition alone.
        run = read_latest_run(storage, self.output_path)
        return run is not None and run.started_at >= self.since


def _describe(metrics: PartitionMetrics) -> str:
    path, state = metrics["path"], metrics["state"]
    if state == "missing":
        return f"{path} has not been written."
    if state == "failed":
        return f"{path} failed: {(metrics['error'] or 'no cause was recorded').rstrip('.')}."
    if state == "stopped" and metrics["error"] and not metrics["share"]:  # such as that this is only a trial
        return f"{path} is stopped: {metrics['error'].rstrip('.')}."
    told = "unfinished, and its job has gone silent" if state == "silent" else state
    return f"{path} is {told}: {metrics['share']:.0%} of {metrics['rows_total']:,} rows are published."
