"""Whether work that depends on a partition may start. Every mode of the sensor decides here."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.metrics import PartitionMetrics, read_metrics
from airflow_provider_rayllm.status.partitions import read_all_partitions
from airflow_provider_rayllm.status.runs import read_latest_run
from airflow_provider_rayllm.status.task_job import TaskJob

_ENDED_TASK_STATES = {"success", "failed", "upstream_failed", "skipped", "removed"}
# In any other, a task's XComs may be those of a try that was cleared.
STATES_WITH_A_JOB = {"running", "deferred", "up_for_retry", "success", "failed"}


class ProducerTry(NamedTuple):
    state: str | None
    job: TaskJob | None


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
    producer_names_its_job: bool = False
    """This provider's operators do, or count once they succeed. Of any other task, only the time tells."""

    def check(
        self,
        storage: Store,
        producer_states: Collection[str | None] = (),
        read_tries: Callable[[], list[ProducerTry]] = list,
    ) -> Verdict:
        """Read ``producer_states`` first: only then has a producer that ended written all that it will."""
        has_ended = bool(producer_states) and all(state in _ENDED_TASK_STATES for state in producer_states)
        has_succeeded = {*producer_states} - {"removed"} == {"success"}
        may_write = self.producer_task_id is not None and not has_ended
        producer = f"task {self.producer_task_id!r}"
        metrics = read_metrics(storage, self.output_path, self.partition)

        if self._suffices(metrics) and self.producer_task_id and not has_succeeded:
            if not self._is_current(storage, metrics, read_tries):
                told = f"{_describe(metrics)} That is another run's result, and {producer}"
                if may_write:
                    return Verdict("wait", f"{told} may redo it.", metrics)
                ends = ", ".join(sorted(map(str, {*producer_states} - {"success"})))
                advice = "so it may be stale. Mend that task, then clear both tasks."
                return Verdict("failed", f"{told} has ended ({ends}) without checking it, {advice}", metrics)
            metrics = read_metrics(storage, self.output_path, self.partition)  # it may just have been claimed
        state, told = metrics["state"], _describe(metrics)
        if self._suffices(metrics):
            return Verdict("ready", told, metrics)
        if state == "failed" and may_write:
            return Verdict("wait", f"{told} Waiting, since {producer} may still try again.", metrics)
        if state == "failed":
            advice = "The report of the task that writes it, or `rayllm status`, says what to do."
            return Verdict("failed", f"{told} {advice}", metrics)
        if has_ended and state == "held":
            advice = "To wait for that, name the task that publishes it as producer_task_id."
            return Verdict("failed", f"{told} The {producer} has ended. {advice}", metrics)
        if has_ended and state != "running":
            advice = "Check that its output_path and partitions cover this one, then clear both tasks."
            return Verdict("failed", f"{told} The {producer} has ended. {advice}", metrics)
        return Verdict("wait", told, metrics)

    def _suffices(self, metrics: PartitionMetrics) -> bool:
        has_share = self.min_share < 1 and metrics["share"] >= self.min_share
        return metrics["state"] == "complete" or (has_share and metrics["state"] != "failed")

    def _is_current(
        self, storage: Store, metrics: PartitionMetrics, read_tries: Callable[[], list[ProducerTry]]
    ) -> bool:
        """Whether the producer has written the partition, or has planned its work and left it alone."""
        if self.producer_names_its_job:
            planned = [_planned_folders(storage, one) for one in read_tries() if one.state != "removed"]
            if planned and None not in planned:
                return True
            folders = {folder for some in planned for folder in some or ()}
        elif (metrics["updated_at"] or 0) >= self.since:
            return True
        else:
            run = read_latest_run(storage, self.output_path)
            names = run.partitions if run and run.started_at >= self.since else None
            folders = {join(self.output_path, name) for name in names or ()}
        parts = read_all_partitions(storage, metrics["path"]) if folders else []
        return bool(parts) and all(one.layout.folder in folders for one in parts)


def _planned_folders(storage: Store, this_try: ProducerTry) -> list[str] | None:
    """``None`` until it has planned. A job records its run once it has claimed all that it will redo."""
    state, job = this_try
    if state == "success":
        return [join(job.output_path, name) for name in job.partitions] if job else []
    if not (job and job.name and (run := read_latest_run(storage, job.output_path, job.name))):
        return None
    if state == "running" and run.summary.state != "running":
        return None  # a try that has just started still has the XComs of the one before
    return [join(job.output_path, name) for name in run.partitions or ()]


def _describe(metrics: PartitionMetrics) -> str:
    path, state = metrics["path"], metrics["state"]
    if state == "missing":
        return f"{path} has not been written."
    if state == "held":
        return f"{path} is answered, but held back until someone publishes it."
    if state == "failed":
        return f"{path} failed: {(metrics['error'] or 'no cause was recorded').rstrip('.')}."
    if state == "stopped" and metrics["error"] and not metrics["share"]:  # such as that this is only a trial
        return f"{path} is stopped: {metrics['error'].rstrip('.')}."
    told = "unfinished, and its job has gone silent" if state == "silent" else state
    return f"{path} is {told}: {metrics['share']:.0%} of {metrics['rows_total']:,} rows are published."
