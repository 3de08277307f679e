"""For a retry with ``overwrite``: plans a stored partition anew, from its input as that is now."""

import logging
from dataclasses import replace

from airflow_provider_rayllm.checkpoint.output_state import OutputState
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import MissingInputError
from airflow_provider_rayllm.planning.diff import diff_partition
from airflow_provider_rayllm.planning.inputs import find_input
from airflow_provider_rayllm.planning.planner import Planner
from airflow_provider_rayllm.planning.wanted import Wanted
from airflow_provider_rayllm.planning.work import NextPlan, PartitionWork
from airflow_provider_rayllm.sources.contract import InputFile, InputPartition, source_at
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.storage.store import Store

log = logging.getLogger(__name__)


class MendedInput:
    """Each partition is planned as a daily run would plan it, since the plans may come from many jobs."""

    def __init__(self, storage: Store) -> None:
        self._storage, self._listings = storage, dict[str, list[InputPartition]]()

    def changed(self, spec: JobSpec, found: OutputState, plan: Plan) -> InputPartition | None:
        """The partition's input, if it is no longer what ``plan`` has."""
        if spec.is_a_trial:  # its size counts over all partitions, and running it again takes no overwrite
            return None
        names = {file.path: file.name for file in plan.files}
        listed = self._list(spec)
        sharing = (one for one in listed if any(file.info.path in names for file in one.files))
        alike = (one for one in listed if one.values == plan.partition_values)
        if (now := next(sharing, None) or next(alike, None)) is None:
            log.warning("%s keeps its answers as they are, since its input is gone.", found.layout.folder)
            return None
        # Names depend on the other paths that the job was given, which the plan does not keep.
        files = [InputFile(file.info, names.get(file.info.path, file.name)) for file in now.files]
        partition = replace(now, name="", values=plan.partition_values, files=files)
        source = source_at(self._storage, spec.input_paths, spec.input_options)
        diff = diff_partition(source, _aimed_at(found, spec), Wanted(plan.settings, plan.adapters), partition)
        return partition if diff.new or diff.replaces else None

    def draft(
        self, spec: JobSpec, found: OutputState, plan: Plan, partition: InputPartition
    ) -> NextPlan | PartitionWork:
        """Unchanged files keep their shards, and the rows of the others get every answer that still holds."""
        planner = Planner(self._storage, _aimed_at(found, spec), plan.settings, plan.adapters, plan.origin)
        return planner.draft([partition])[0]

    def _list(self, spec: JobSpec) -> list[InputPartition]:
        key = spec.model_dump_json(include={"input_path", "input_options"})
        if key not in self._listings:
            try:
                self._listings[key] = find_input(self._storage, spec.model_copy(update={"partitions": None}))
            except MissingInputError:
                self._listings[key] = []
        return self._listings[key]


def _aimed_at(found: OutputState, spec: JobSpec) -> JobSpec:
    resuming = spec.checkpoint_config.model_copy(update={"resume_from_checkpoint": True})
    changes = {"output_path": found.layout.folder, "overwrite": True, "checkpoint_config": resuming}
    return spec.model_copy(update=changes)
