"""Input that is gone: whether its rows have only moved, and what becomes of their answers if not."""

import logging
from collections import Counter, defaultdict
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


def moved_partitions(
    source: Source[Any], spec: JobSpec, diffs: list[PlanDiff]
) -> list[tuple[InputPartition, list[str]]]:
    """The output's partitions whose very files have come in elsewhere, each with the folders that get them.

    Equal rows would not do as a sign: each day's export may hold most of those of a day that has expired.
    """
    if spec.is_a_trial or any(diff.partition.snapshot or not diff.partition.name for diff in diffs):
        return []
    gone, moved = _partitions_without_input(source.storage, spec, {diff.partition.name for diff in diffs}), []
    sizes = {file.size for plan in gone.values() for file in plan.files}
    files = [(diff, file.info) for diff in diffs for file in diff.arrived if file.info.size in sizes]
    homes = defaultdict[str, list[str]](list)
    for (diff, _), content in zip(
        files, map_calls(lambda pair: source.fingerprint(pair[1]), files), strict=True
    ):
        homes[content].append(diff.found.layout.folder)
    # Content that repeats from day to day says nothing either.
    repeats = {file.fingerprint for diff in diffs for file in diff.kept}
    for name, plan in list(gone.items()):
        contents = Counter(file.fingerprint for file in plan.files if file.shards)
        if all(one not in repeats and len(homes[one]) >= count for one, count in contents.items()):
            folders = plan.moved_to or sorted({homes[one].pop(0) for one in contents.elements()})
            log.warning("The rows of %s move to %s, as their input files did.", name, ", ".join(folders))
            moved.append((InputPartition(name, gone.pop(name).partition_values, []), folders))
    if gone and spec.missing_input != "keep":
        log.warning(
            "%d partition(s) keep their output although their input is gone, such as %s.",
            len(gone),
            min(gone),
        )
    return moved


def _partitions_without_input(storage: Store, spec: JobSpec, planned: set[str]) -> dict[str, Plan]:
    """Of those that still hold rows."""
    output, chosen = normalize(spec.output_path), selection(spec.partitions, {})

    def plan_of(name: str) -> Plan | None:
        found = read_output_state(storage, Layout(join(output, name)))
        if not ((plan := found.plan) and (plan.rows or (plan.moved_to and not found.claims_to_be_complete))):
            return None
        infos = (source_of(storage, file.dialect).stat(file.path) for file in plan.files)
        return None if any(info and info.size for info in infos) else plan

    names = checkpointed_folders(storage, output, but=planned)
    names = [name for name in names if name and chosen.takes(folder_values(name.split("/")))]
    return {name: plan for name, plan in zip(names, map_calls(plan_of, names), strict=True) if plan}


def settle_missing_files(
    storage: Store, spec: JobSpec, diffs: list[PlanDiff], plan_of: Callable[[PlanDiff], Plan]
) -> None:
    """A kept file whose rows have moved is let go, and one that is simply gone may be refused."""
    missing = [
        (diff, file)
        for diff in diffs
        for file in diff.missing
        if file.shards and not (file.is_gone and file.path in diff.gone)
    ]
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
            if new_rows is None:
                new_rows = Counter(requests()) - Counter(_requests_before_edits(storage, diffs))
            share = _share_that_turns_up(storage, diff, file, new_rows)
        if file.path in diff.gone:
            if share == 1:
                log.warning("%s is gone, and its rows count as moved, since new files have them.", file.path)
                diff.let_go(file)
        elif share < 0.5:  # a few common prompts are no sign of a compaction
            lost.setdefault(diff.partition.name, []).append(f"{file.path} is no longer in the input")
    for diff in diffs:
        if reasons := lost.get(diff.partition.name):
            refuse_to_replace(storage, spec, diff, reasons, "input_missing")


def _arrived_files(diff: PlanDiff, plan: Plan) -> list[PlannedFile]:
    names = {file.name for file in diff.arrived}
    return [file for file in diff.new_files_of(plan) if file.name in names]


def _requests_before_edits(storage: Store, diffs: list[PlanDiff]) -> Iterator[bytes]:
    for diff in diffs:
        edited, files = {file.name for file in diff.arrived}, diff.found.plan.files if diff.found.plan else []
        for file in (file for file in files if file.name in edited):
            yield from _stored_requests(storage, diff, file)


def _stored_requests(storage: Store, diff: PlanDiff, file: PlannedFile) -> Iterator[bytes]:
    stored = map_calls(lambda shard: read_requests(storage, diff.found.layout, shard.key), file.shards)
    return (key for keys in stored for key in keys or ())


def _share_that_turns_up(
    storage: Store, diff: PlanDiff, file: PlannedFile, new_rows: Counter[bytes]
) -> float:
    """Each new row counts for one old one."""
    if not new_rows:
        return 0
    asked = Counter(_stored_requests(storage, diff, file))
    if not asked:  # no worker had begun it, so there is nothing to know its rows by, and nothing to lose
        has_room = new_rows.total() >= sum(shard.rows for shard in file.shards)
        return float(file.is_reusable and has_room and file.path not in diff.gone)
    found = asked & new_rows
    new_rows.subtract(found)
    return found.total() / asked.total()
