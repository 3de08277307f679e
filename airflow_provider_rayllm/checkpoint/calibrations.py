"""What a ``proxy`` has learnt and measured. Each partition with rows that it covers has a copy."""

from collections.abc import Iterable

from pydantic import ConfigDict

from airflow_provider_rayllm.checkpoint.documents import ProxyCheck
from airflow_provider_rayllm.checkpoint.envelope import Document, digest
from airflow_provider_rayllm.checkpoint.fence import Fence
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, Shard
from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.store import FileInfo, Store

_SUFFIX = ".calibration"


class Calibration(Document):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    id: str
    made_with: str
    """A hash of what is asked of which model, and of the embedding model."""
    shards: list[str]
    """The `shard_marks` of all rows that the samples were drawn from, also in other partitions."""
    check: ProxyCheck
    rule: bytes | None
    """Without one, the model answers every row."""
    first_share: float
    """Of the checked rows, those that its classifier took in the run that trained it."""

    def store(self, fence: Fence) -> None:
        fence.write(path_of(fence.layout, self.id), self.sealed())


def path_of(layout: Layout, name: str) -> str:
    return join(layout.calibrations, name + _SUFFIX)


def shard_marks(plan: Plan, shards: Iterable[tuple[PlannedFile, Shard]]) -> list[str]:
    """Unlike its key, a shard's mark outlives a redo."""
    common = digest(plan.fingerprint, plan.partition_values, plan.selection.selection)
    return [
        digest(common, file.name, file.fingerprint, shard.slice.first_row, shard.pieces or shard.rows)[:16]
        for file, shard in shards
    ]


def read_calibrations(storage: Store, layout: Layout) -> list[tuple[FileInfo, Calibration | None]]:
    files = (file for file in storage.list_folder(layout.calibrations).files if file.path.endswith(_SUFFIX))
    return [(file, Calibration.load(storage, file.path)) for file in sorted(files, key=lambda one: one.path)]


def keep_what_holds(fence: Fence, plan: Plan, starts_over: bool) -> dict[str, ProxyCheck]:
    """Deletes those that cover none of the plan's rows, and gives what the others measured."""
    marks, kept = set(() if starts_over else shard_marks(plan, plan.shards())), {}
    for file, found in read_calibrations(fence.storage, fence.layout):
        if found and not marks.isdisjoint(found.shards):
            kept[found.id] = found.check
        else:
            fence.delete([file])
    return kept
