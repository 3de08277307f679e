"""Reads how far an output is. Nothing here writes, and nothing needs pyarrow."""

import json
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from airflow_provider_rayllm.checkpoint.documents import Failure, Progress, State
from airflow_provider_rayllm.checkpoint.envelope import unseal
from airflow_provider_rayllm.checkpoint.layout import CHECKPOINT_FOLDER, Layout, shard_name
from airflow_provider_rayllm.checkpoint.review import CheckResult, Review
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.storage.paths import join, name_of, normalize
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store

SILENCE_SECONDS = 120

# By urgency: a partition with sub-partitions has the first of these that any of them has.
PartitionState = Literal["failed", "running", "silent", "stopped", "missing", "held", "complete"]


@dataclass(frozen=True)
class PartitionStatus:
    name: str
    layout: Layout
    status: Literal["missing", "running", "complete", "failed", "stopped", "held"]
    state: State | None

    @property
    def progress(self) -> Progress:
        return self.state.progress if self.state else Progress()

    @property
    def updated_at(self) -> float:
        return self.state.updated_at if self.state else 0

    @property
    def review(self) -> Review | None:
        return self.state.review if self.state else None

    @property
    def is_held_back(self) -> bool:
        """By ``publish=False``, or by a failed check."""
        return self.status == "held" or bool(self.review and any(one.blocks for one in self.review.results))

    @property
    def check_results(self) -> list[CheckResult]:
        return self.review.results if self.review else []

    @property
    def has_unpublished_files(self) -> bool:
        is_staging = bool(self.state and (self.state.stale_files or self.state.is_gated))
        return is_staging and self.status != "complete" and self.progress.rows_published > 0

    def marker_paths(self, storage: Store) -> list[str]:
        return [file.path for file in storage.list_folder(self.layout.markers).files]

    def has_a_live_job(self, now: float) -> bool:
        """A job that was killed leaves its partitions "running", but no longer refreshes them."""
        return self.status == "running" and now - self.updated_at < SILENCE_SECONDS

    def state_at(self, now: float) -> PartitionState:
        return "silent" if self.status == "running" and not self.has_a_live_job(now) else self.status


def read_partition(storage: Store, output_path: str, name: str = "") -> PartitionStatus:
    """At most two storage calls, whatever the partition's size."""
    layout = Layout(join(normalize(output_path), name))
    state = State.load(storage, layout.state)
    if state is None:
        return PartitionStatus(name, layout, "missing", None)
    unsealed = state.status == "complete" and storage.stat(layout.success) is None
    return PartitionStatus(name, layout, "running" if unsealed else state.status, state)


def checkpointed_folders(storage: Store, output_path: str, but: Container[str] = ()) -> list[str]:
    """The folders at or below ``output_path`` that hold checkpoints, as names relative to it."""
    root, found, level = normalize(output_path), [], [""]
    while level:
        listings = map_calls(lambda name: storage.list_folder(join(root, name)), level)
        children = {name: list(map(name_of, one.folders)) for name, one in zip(level, listings, strict=True)}
        found += [name for name in level if CHECKPOINT_FOLDER in children[name]]
        level = [f"{name}/{child}".lstrip("/") for name in level for child in children[name] if "=" in child]
        level = [name for name in level if name not in but]
    return sorted(found)


def read_partitions(storage: Store, output_path: str) -> list[PartitionStatus]:
    names = checkpointed_folders(storage, output_path)
    partitions = map_calls(lambda name: read_partition(storage, output_path, name), names)
    return [partition for partition in partitions if partition.state]


def read_all_partitions(
    storage: Store, output_path: str, own: PartitionStatus | None = None
) -> list[PartitionStatus]:
    """Also the partitions that have a plan but no readable state, so that none passes for complete.

    ``own`` is the state of ``output_path`` itself, if the caller has read it already.
    """

    def read(name: str) -> PartitionStatus | None:
        found = own if own and not name else read_partition(storage, output_path, name)
        if found.state:
            return found
        files = storage.list_folder(found.layout.checkpoints).files
        return found if any(file.path.endswith(".plan") for file in files) else None

    return list(filter(None, map_calls(read, checkpointed_folders(storage, output_path))))


def read_failures(storage: Store, partition: PartitionStatus) -> dict[str, Failure]:
    """By the name of each failed shard."""
    if not partition.progress.shards_failed:
        return {}
    paths = [path for path in partition.marker_paths(storage) if path.endswith(".failed")]
    failures = map_calls(lambda path: Failure.load(storage, path), paths)
    return {
        shard_name(partition.name, int(name_of(path).removesuffix(".failed"))): failure
        for path, failure in zip(paths, failures, strict=True)
        if failure
    }


def read_origin(storage: Store, output_path: str) -> dict[str, str]:
    """The connections of the run that wrote here last, or nothing if that cannot be read."""
    with suppress(RayLLMError):
        states = [(one.state, one.layout) for one in read_partitions(storage, output_path) if one.state]
        for state, layout in sorted(states, key=lambda pair: pair[0].updated_at, reverse=True):
            found = storage.read(layout.plan(state.plan))
            if body := found and unseal(found[0], layout.plan(state.plan)):
                return dict(json.loads(body)["origin"])
    return {}
