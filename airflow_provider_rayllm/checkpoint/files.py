"""A partition's output files, whether they are published or held back."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_rows import OutputRows
from airflow_provider_rayllm.checkpoint.output_state import OutputState, published_plan, take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.io.storage.store import Store


@dataclass(frozen=True)
class PartitionFiles:
    layout: Layout
    plan: Plan
    done: Mapping[int, Marker]
    """By the shard's number. A file that is held back has a marker that `is_staged`."""

    @property
    def is_whole(self) -> bool:
        return all(shard.number in self.done for _, shard in self.plan.shards())

    @property
    def mark(self) -> str:
        """Of their content, and the table that it goes to. Publishing leaves it as it is."""
        files = sorted((number, marker.sha256) for number, marker in self.done.items())
        return digest(files, self.plan.spec.output_table)

    @cached_property
    def rows(self) -> OutputRows:
        return OutputRows(self.layout, self.plan)


def newest_files(storage: Store, found: OutputState) -> PartitionFiles | None:
    """Those of the last run, as far as it has come: held back, published, or some of each."""
    return _files_of(storage, found.layout, found.plan)


def published_files(storage: Store, found: OutputState) -> PartitionFiles | None:
    """Those that ``_SUCCESS`` stands for, also while others wait to replace them."""
    if not found.success:
        return None
    is_staging = found.state and found.state.stale_files
    return _files_of(storage, found.layout, published_plan(storage, found) if is_staging else found.plan)


def _files_of(storage: Store, layout: Layout, plan: Plan | None) -> PartitionFiles | None:
    return PartitionFiles(layout, plan, take_inventory(storage, layout, plan).done) if plan else None
