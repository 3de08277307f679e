"""A partition's output files, whether they are published or held back."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import OutputState, published_plan, take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, decode_schema
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.paths import join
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

    @property
    def stored_schema(self) -> pa.Schema:
        inputs = [] if self.plan.spec.output_format == "openai" else self.plan.written_columns(self.layout)
        return pa.schema([*inputs, *decode_schema(self.plan.answer_schema)])

    @property
    def schema(self) -> pa.Schema:
        """With the partition's keys that only the path holds."""
        stored = self.stored_schema
        keys = [(key, pa.string()) for key in self.plan.partition_values if key not in stored.names]
        return pa.schema([*stored, *keys])

    def path(self, number: int) -> str:
        return join(self.layout.folder, self.done[number].file)

    def read(self, storage: Store, number: int) -> bytes:
        data, _ = storage.read(self.path(number)) or (b"", "")
        if not self.done[number].vouches_for(data):
            raise StorageError(f"{self.path(number)} changed while it was read. Run the job again.")
        return data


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
