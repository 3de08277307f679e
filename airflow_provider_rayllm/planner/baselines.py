"""The published answers that drift is measured from.

They are measured while the run is planned, since the run itself may replace them.
"""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, field

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.files import PartitionFiles, published_files
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import read_output_state
from airflow_provider_rayllm.checks import columns, measures_of
from airflow_provider_rayllm.checks.distribution import Distribution
from airflow_provider_rayllm.checks.drift import Drift
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.partitions import trailing_values
from airflow_provider_rayllm.io.storage.paths import join, normalize
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.once import Once
from airflow_provider_rayllm.status.partitions import checkpointed_folders


@dataclass(frozen=True)
class Baselines:
    """Those of one partition."""

    mark: str = ""
    by_check: dict[str | None, tuple[str, Distribution]] = field(default_factory=dict)
    """Each with the folder that it comes from."""


class BaselineReader:
    """Reads each output once for all partitions of a run."""

    def __init__(self, storage: Store) -> None:
        self._storage, self._once = storage, Once()

    def mark_for(self, own: PartitionFiles) -> str:
        """It reads no answer. A partition that is its own baseline does not change it by being published."""
        paths = (check["against"] for check in own.plan.spec.checks if check["type"] == "drift")
        chosen = (files for path in paths for files in self._chosen(normalize(path), own.layout)[1])
        return digest([(one.layout.folder, self._mark_of(one)) for one in chosen if one.layout != own.layout])

    def read_for(self, own: PartitionFiles) -> Baselines:
        """Refuses a check that cannot be measured, on either side."""
        drifts = (one for one in (measures_of(own) if own.plan.rows else ()) if isinstance(one, Drift))
        return Baselines(self.mark_for(own), {one.check.name: self._read(one, own.layout) for one in drifts})

    def _read(self, drift: Drift, own: Layout) -> tuple[str, Distribution]:
        folder, chosen = self._chosen(normalize(drift.check.against), own)
        asked = drift.check.column, drift.columns[0].is_a_number
        whole = self._once((folder, *asked), lambda: self._measure(drift, chosen))
        if folder != own.folder and (itself := [one for one in chosen if one.layout == own]):
            whole = copy.deepcopy(whole)
            whole.remove(self._measure(drift, itself))
        return folder, whole

    def _measure(self, drift: Drift, partitions: list[PartitionFiles]) -> Distribution:
        whole = Distribution()
        for files in (one for one in partitions if one.plan.rows):
            measure = drift.of_the_baseline(files)
            for _, batch in columns.read(self._storage, files, measure.columns):
                measure.add(batch)
            whole.merge(measure.own)
        return whole

    def _chosen(self, path: str, own: Layout) -> tuple[str, list[PartitionFiles]]:
        """The other output's partition of the same name, or else all of that output."""
        found = self._once(path, lambda: self._published_below(path))
        twin = found.get(_name_of(own))
        return (twin.layout.folder, [twin]) if twin and twin.layout != own else (path, list(found.values()))

    def _published_below(self, path: str) -> dict[Hashable, PartitionFiles]:
        storage = self._storage
        layouts = [Layout(join(path, name)) for name in checkpointed_folders(storage, path)]
        if not layouts and (storage.stat(path) or storage.list_folder(path).files):
            raise ConfigError(
                f"Drift is measured from the output_path of a job, and none has written {path}."
            )
        found = map_calls(lambda one: published_files(storage, read_output_state(storage, one)), layouts)
        return {_name_of(files.layout): files for files in found if files}

    def _mark_of(self, files: PartitionFiles) -> str:
        return self._once(files.layout, lambda: files.mark)


def _name_of(layout: Layout) -> Hashable:
    """The same for a daily run into ``replies/dt=X/`` and for a backfill into ``replies/``."""
    return tuple(trailing_values(layout.folder).items())
