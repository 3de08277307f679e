"""One partition's state as plain JSON: the sensor's XCom, and an entry of ``rayllm status --json``."""

import time
from typing import Any, get_args

from airflow_provider_rayllm.checkpoint.review import worst_results
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.paths import join, normalize
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.counts import Counts, counts_of
from airflow_provider_rayllm.status.partitions import (
    PartitionState,
    PartitionStatus,
    read_all_partitions,
    read_partition,
)

# S3 lists 1,000 names in one request.
_SHARDS_IN_ONE_LISTING = 900


class PartitionMetrics(Counts):
    partition: str
    path: str
    state: PartitionState
    share: float
    """Of the rows, those in published files, which are the ones that a reader sees."""
    error: str | None
    error_code: str | None
    updated_at: float | None
    checks: list[dict[str, Any]]
    """As in the summary, each with the ``reason`` for which it was published past a miss."""
    review_id: str | None
    published_by: str | None


def metrics_of(name: str, path: str, parts: list[PartitionStatus], now: float) -> PartitionMetrics:
    states = (one.state_at(now) for one in parts)
    state: PartitionState = min(states, key=get_args(PartitionState).index, default="missing")
    counts = counts_of([one.progress for one in parts])
    stored = sorted((one.state for one in parts if one.state), key=lambda one: one.updated_at, reverse=True)
    # Until the files of replaced answers are gone, a reader would get old and new ones mixed. And a
    # trial is no share of the whole that anyone should start on.
    is_readable = len(stored) == len(parts) and not any(
        one.stale_files or one.progress.is_a_trial for one in stored
    )
    published = sum(one.progress.rows_published for one in parts) if is_readable else 0
    ended = next((one for one in stored if one.error and one.status == state), None)
    reviews = {one.name: one.review for one in parts if one.review}
    review = parts[0].review if len(parts) == 1 else None
    return PartitionMetrics(
        partition=name,
        path=path,
        state=state,
        share=1.0 if state == "complete" else published / max(counts["rows_total"], 1),
        **counts,
        error=ended.error if ended else None,
        error_code=ended.error_code if ended else None,
        updated_at=stored[0].updated_at if stored else None,
        checks=[
            one.model_dump(include={"name", "value", "passed", "reason"}) for _, one in worst_results(reviews)
        ],
        review_id=review.id if review else None,
        published_by=review.published_by if review else None,
    )


def partition_name(name: object) -> str:
    """A name of any other form could never be written, so waiting for it would have no end."""
    steps = [step for step in str(name).split("/") if step]
    if not all(step.find("=") > 0 for step in steps):
        raise ConfigError(
            f"{name!r} is not a partition. Give its key=value folders below output_path, "
            "such as 'dt=2026-12-01' or 'dt=2026-12-01/region=eu'."
        )
    return "/".join(steps)


def read_metrics(storage: Store, output_path: str, partition: str = "") -> PartitionMetrics:
    """At most three storage calls whatever the partition's size, and as many for each sub-partition."""
    name = partition_name(partition)
    folder = join(normalize(output_path), name)
    own = read_partition(storage, folder)
    is_large = own.progress.shards_total > _SHARDS_IN_ONE_LISTING
    parts = [own] if is_large else read_all_partitions(storage, folder, own)
    return metrics_of(name, folder, parts, time.time())
