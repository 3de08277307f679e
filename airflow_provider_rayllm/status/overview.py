"""A whole output at one moment, for ``rayllm status``, the hook and the report."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from airflow_provider_rayllm.checkpoint.documents import Failure, cause_of, most_frequent
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.storage.paths import join, normalize
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.counts import fill_in_checks, fill_in_counts
from airflow_provider_rayllm.status.metrics import PartitionMetrics, metrics_of
from airflow_provider_rayllm.status.partitions import PartitionStatus, read_all_partitions, read_failures
from airflow_provider_rayllm.status.runs import Run, read_latest_run
from airflow_provider_rayllm.status.summary import Summary
from airflow_provider_rayllm.status.task_job import OwnWork


class NoOutputError(RayLLMError):
    def __init__(self, output_path: str) -> None:
        super().__init__(
            f"No job has written to {output_path}. Give the job's output_path, or one of its partitions. "
            "A job that has just started writes there once it has planned its work."
        )


@dataclass(frozen=True)
class Overview:
    summary: Summary
    partitions: list[PartitionStatus]
    failures: dict[str, Failure]
    """By the name of each failed shard."""
    latest_run: Run | None
    read_at: float
    own: OwnWork | None = None
    """Set if all of the above is of one task's partitions and attempts."""
    other_partitions: int = 0
    """How many that leaves out."""

    @property
    def is_a_finished_trial(self) -> bool:
        stopped = [one for one in self.partitions if one.status == "stopped"]
        is_done = self.summary.state == "stopped" and self.summary.shards_done == self.summary.shards_total
        return is_done and all(one.progress.is_a_trial for one in stopped)

    @property
    def newest_partition(self) -> PartitionStatus:
        return _newest(self.partitions)

    @property
    def rows_written(self) -> int:
        """Those in the output's files. ``rows_done`` also counts those that are only saved."""
        return sum(one.progress.rows_published for one in self.partitions)

    @property
    def answers_held_back(self) -> int:
        """Those that are written, but whose partition failed."""
        failed = (one.progress for one in self.partitions if one.status == "failed")
        return sum(max(one.rows_published - one.totals.failed, 0) for one in failed)

    @property
    def metrics(self) -> list[PartitionMetrics]:
        return [metrics_of(one.name, one.layout.folder, [one], self.read_at) for one in self.partitions]

    @property
    def shard_causes(self) -> dict[str, str]:
        return _causes(self.failures)

    @property
    def shards_by_cause(self) -> list[list[str]]:
        """The names of the failed shards, the largest group first."""
        groups: dict[str, list[str]] = {}
        for name, cause in self.shard_causes.items():
            groups.setdefault(cause_of(cause), []).append(name)
        return sorted(groups.values(), key=len, reverse=True)

    @property
    def row_causes(self) -> dict[str, int]:
        causes: Counter[str] = Counter()
        for partition in self.partitions:
            causes.update(partition.progress.totals.errors)
        return most_frequent(causes)

    @property
    def error_examples(self) -> dict[str, str]:
        """By cause, where one is stored."""
        totals = (one.progress.totals for one in reversed(self.partitions))
        return {cause: error for one in totals for cause, error in one.examples.items()}

    def to_json(self) -> dict[str, Any]:
        summary = self.summary.model_dump(mode="json")
        return {**summary, "failed_shards": self.shard_causes, "partitions": self.metrics}


def read_overview(storage: Store, output_path: str, own: OwnWork | None = None) -> Overview:
    """The cost grows with the partitions and the failed shards. No marker of a finished shard is read."""
    root = normalize(output_path)
    partitions = stored = read_all_partitions(storage, root)
    if own and own.partitions is not None:
        partitions = [one for one in stored if one.name in own.partitions]
    if not partitions:
        raise NoOutputError(root)
    now = time.time()
    with_failures = [one for one in partitions if one.progress.shards_failed]
    found = map_calls(lambda one: read_failures(storage, one), with_failures)
    failures = {name: failure for some in found for name, failure in some.items()}
    run = next(reversed(own.runs), None) if own else _latest_run(storage, root, partitions)

    summary = run.summary.model_copy() if run else Summary(output_path=root)
    fill_in_counts(summary, [one.progress for one in partitions], _causes(failures))
    whole = metrics_of("", root, partitions, now)
    summary.output_path, summary.error, summary.error_code = root, whole["error"], whole["error_code"]
    summary.partitions_done = sum(one.status == "complete" for one in partitions)
    summary.partitions_held = sum(one.is_held_back for one in partitions)
    fill_in_checks(summary, {one.name: one.review for one in partitions})
    summary.state = "running" if any(one.has_a_live_job(now) for one in partitions) else _ENDS[whole["state"]]
    return Overview(summary, partitions, failures, run, now, own, len(stored) - len(partitions))


_ENDS: dict[str, Literal["succeeded", "failed", "stopped", "incomplete", "held"]] = {
    "complete": "succeeded",
    "failed": "failed",
    "stopped": "stopped",
    "held": "held",
    "silent": "incomplete",
    "missing": "incomplete",
}


def _causes(failures: dict[str, Failure]) -> dict[str, str]:
    return {name: failure.cause for name, failure in failures.items()}


def _newest(partitions: list[PartitionStatus]) -> PartitionStatus:
    return max(partitions, key=lambda one: one.updated_at)


def _latest_run(storage: Store, root: str, partitions: list[PartitionStatus]) -> Run | None:
    """It was aimed at the partition that changed last, or at a folder above that."""
    steps = list(filter(None, _newest(partitions).name.split("/")))
    runs = (read_latest_run(storage, join(root, *steps[:depth])) for depth in range(len(steps) + 1))
    return max(filter(None, runs), key=lambda run: run.started_at, default=None)
