"""With ``missing_input="drop"``, the last document of a partition or of the input goes as any other does."""

import os
from collections.abc import Sequence

from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import read_output_state
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import MissingInputError
from airflow_provider_rayllm.io.partitions import natural_order, selection, trailing_values
from airflow_provider_rayllm.io.sources.contract import InputPartition
from airflow_provider_rayllm.io.sources.documents.source import DocumentSource
from airflow_provider_rayllm.io.sources.locations import common_folder, input_folders
from airflow_provider_rayllm.io.storage.paths import is_remote, join, normalize
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.status.partitions import checkpointed_folders


def with_emptied_partitions(source: DocumentSource, job: Job, exclude: Sequence[str]) -> list[InputPartition]:
    """The input's partitions, and without files those that it had. Another job's are left to that job."""
    storage, settings, output = source.storage, job.source, normalize(job.sink.output_path)
    folders, paths = input_folders(settings.input_paths, storage), set(map(normalize, settings.input_paths))
    chosen = selection(settings.partitions, trailing_values(common_folder(folders)))
    arguments = settings.input_paths, settings.input_options, settings.partitions, exclude
    try:
        listed, absence = source.partitions(*arguments), None
    except MissingInputError as error:
        if gone := [one for one in folders if not (is_remote(one) or os.path.isdir(one))]:  # or not mounted
            raise MissingInputError(
                f"{error}\nTo drop the documents that {gone[0]} had, leave an empty folder there."
            ) from None
        listed, absence = source.partitions(*arguments, may_be_empty=True), error

    def own_plan(name: str) -> Plan | None:
        found = read_output_state(storage, Layout(join(output, name)))
        if (plan := found.plan) and all(file.is_a_bundle for file in plan.files):
            is_own = _paths_of(plan) <= paths and chosen.takes(plan.partition_values)
            return plan if is_own and (absence or plan.files or not found.claims_to_be_complete) else None
        return None

    present = {one.name for one in listed}
    names = [name for name in checkpointed_folders(storage, output) if absence or name not in present]
    plans = {name: plan for name, plan in zip(names, map_calls(own_plan, names), strict=True) if plan}
    emptied = (
        InputPartition(name, plans[name].partition_values, [], root="") for name in plans.keys() - present
    )
    partitions = sorted([*listed, *emptied], key=lambda one: natural_order(one.name))
    # What never had a document is misspelled, or yet to arrive.
    if absence and (
        paths not in map(_paths_of, plans.values()) or chosen.missing([one.values for one in partitions])
    ):
        raise absence
    return partitions


def _paths_of(plan: Plan) -> set[str]:
    return set(map(normalize, plan.spec.input_paths))
