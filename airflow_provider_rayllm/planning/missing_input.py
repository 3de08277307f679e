"""Input that is gone: whether its rows have only moved, and what becomes of their answers if not."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import read_output_state
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile
from airflow_provider_rayllm.checkpoint.requests import read_requests
from airflow_provider_rayllm.planning.diff import PlanDiff, refuse_to_replace
from airflow_provider_rayllm.planning.image_versions import keys_to_look_up
from airflow_provider_rayllm.planning.shard_job import in_batches, jobs_of
from airflow_provider_rayllm.sources.contract import InputPartition, Source, source_of
from airflow_provider_rayllm.sources.partitions import folder_values, selection
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.status.partitions import checkpointed_folders
from airflow_provider_rayllm.storage.paths import join, normalize
from airflow_provider_rayllm.storage.router import map_calls
from airflow_provider_rayllm.storage.store import Store

log = logging.getLogger(__name__)


def moved_partitions(source: Source[Any], spec: JobSpec, diffs: list[PlanDiff]) -> list[InputPartition]:
    """The output's partitions whose very files have come in elsewhere, now as partitions without files.

    Equal rows would not do as a sign: each day's export may hold most of those of a day that has expired.
    """
    if spec.is_a_trial or any(diff.partition.snapshot or not diff.partition.name for diff in diffs):
        return []
    storage, output = source.storage, normalize(spec.output_path)
    chosen, planned = selection(spec.partitions, {}), {diff.partition.name for diff in diffs}

    def without_input(name: str) -> Plan | None:
        plan = read_output_state(storage, Layout(join(output, name))).plan
        infos = (source_of(storage, file.dialect).stat(file.path) for file in plan.files) if plan else ()
        return plan if plan and plan.rows and not any(info and info.size for info in infos) else None

    names = checkpointed_folders(storage, output, but=planned)
    names = [name for name in names if name and chosen.takes(folder_values(name.split("/")))]
    gone = {name: plan for name, plan in zip(names, map_calls(without_input, names), strict=True) if plan}
    sizes = {file.size for plan in gone.values() for file in plan.files}
    infos = [file.info for diff in diffs for file in diff.arrived if file.info.size in sizes]
    arrived, moved = Counter(map_calls(source.fingerprint, infos)), []
    for name, plan in list(gone.items()):
        if (files := Counter(file.fingerprint for file in plan.files if file.shards)) <= arrived:
            arrived -= files
            moved.append(InputPartition(name, gone.pop(name).partition_values, []))
    if gone and spec.missing_input != "keep":
        log.warning(
            "%d partition(s) keep their output although their input is gone, such as %s.",
            len(gone),
            min(gone),
        )
    return moved


def settle_missing_files(
    storage: Store, spec: JobSpec, diffs: list[PlanDiff], plan_of: Callable[[PlanDiff], Plan]
) -> None:
    """A kept file whose rows have moved is let go, and one that is simply gone may be refused."""
    missing = [(diff, file) for diff in diffs for file in diff.missing if file.shards]
    if not missing or spec.missing_input == "drop" or (spec.overwrite and spec.missing_input != "keep"):
        return
    plans = [(diff, plan_of(diff)) for diff in diffs if diff.arrived]
    arrivals = [(diff, plan, _arrived_files(diff, plan)) for diff, plan in plans]
    contents = Counter(file.fingerprint for *_, files in arrivals for file in files)

    def requests() -> Iterator[bytes]:
        jobs = (job for diff, plan, files in arrivals for job in jobs_of(plan, diff.found.layout, files))
        for batch in in_batches(jobs):
            for keys in map_calls(lambda job: keys_to_look_up(storage, spec, job), batch):
                yield from (key for both in keys for key in both if key)

    new_rows, lost = None, dict[str, list[str]]()
    for diff, file in missing:
        if contents[file.fingerprint]:
            contents[file.fingerprint] -= 1
            share = 1.0
        else:
            new_rows = Counter(requests()) if new_rows is None else new_rows
            share = _share_that_turns_up(storage, diff, file, new_rows)
        if file.path in diff.gone:
            if share == 1:
                diff.let_go(file)
        elif share < 0.5:  # a few common prompts are no sign of a compaction
            lost.setdefault(diff.partition.name, []).append(f"{file.path} is no longer in the input")
    for diff in diffs:
        if reasons := lost.get(diff.partition.name):
            refuse_to_replace(storage, spec, diff, reasons, "input_missing")


def _arrived_files(diff: PlanDiff, plan: Plan) -> list[PlannedFile]:
    names = {file.name for file in diff.arrived}
    return [file for file in diff.new_files_of(plan) if file.name in names]


def _share_that_turns_up(
    storage: Store, diff: PlanDiff, file: PlannedFile, new_rows: Counter[bytes]
) -> float:
    """Each new row counts for one old one."""
    if not new_rows:
        return 0
    stored = map_calls(lambda shard: read_requests(storage, diff.found.layout, shard.key), file.shards)
    asked = Counter(key for keys in stored for key in keys or ())
    if not asked:  # no worker had begun it, so there is nothing to know its rows by, and nothing to lose
        has_room = new_rows.total() >= sum(shard.rows for shard in file.shards)
        return float(file.is_reusable and has_room and file.path not in diff.gone)
    found = asked & new_rows
    new_rows.subtract(found)
    return found.total() / asked.total()
