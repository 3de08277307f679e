"""Input that is gone: whether its rows have only moved, and what becomes of their answers if not."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from airflow_provider_rayllm.checkpoint.answer_store import AnswerStore
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import read_output_state
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile
from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.partitions import folder_values, selection
from airflow_provider_rayllm.io.sources.contract import InputPartition, Source, source_of
from airflow_provider_rayllm.io.sources.documents.bundle import is_a_bundle, members_of
from airflow_provider_rayllm.io.storage.paths import join, normalize
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.decide import Decision, refuse_to_replace
from airflow_provider_rayllm.planner.file_shard import FileShard, a_few_at_a_time, shards_of
from airflow_provider_rayllm.planner.refusals import refusing_together
from airflow_provider_rayllm.planner.shard_keys import ShardKeys, keys_to_look_up
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.status.partitions import checkpointed_folders

log = logging.getLogger(__name__)


def moved_partitions(
    source: Source[Any], job: Job, decisions: list[Decision]
) -> list[tuple[InputPartition, list[str]]]:
    """The output's partitions whose very files have come in elsewhere, each with the folders that get them.

    Equal rows would not do as a sign: each day's export may hold most of those of a day that has expired.
    """
    if job.source.is_a_trial or any(
        decision.partition.snapshot or not decision.partition.name for decision in decisions
    ):
        return []
    planned = {decision.partition.name for decision in decisions}
    decisions = [decision for decision in decisions if decision.partition.files]
    gone = _partitions_without_input(source.storage, job, {decision.partition.name for decision in decisions})
    moved = []
    sizes = {file.size for plan in gone.values() for file in plan.files}
    files = [
        (decision, file.info)
        for decision in decisions
        for file in decision.arrived
        if file.info.size in sizes or (gone and is_a_bundle(file.info.path))
    ]
    homes = defaultdict[str, list[str]](list)
    for (decision, file), content in zip(
        files, map_calls(lambda pair: source.fingerprint(pair[1]), files), strict=True
    ):
        for one in _contents(source.storage, file.path, content):
            homes[one].append(decision.layout.folder)
    # Content that repeats from day to day says nothing either.
    repeats = {file.fingerprint for decision in decisions for file in decision.kept}
    for plan in filter(None, (decision.found.plan for decision in decisions if gone)):
        repeats.update(_contents_of(source.storage, (file for file in plan.files if file.is_a_bundle)))
    for name, plan in list(gone.items()):
        contents = Counter(_contents_of(source.storage, (file for file in plan.files if file.shards)))
        if all(one not in repeats and len(homes[one]) >= count for one, count in contents.items()):
            folders = plan.moved_to or sorted({homes[one].pop(0) for one in contents.elements()})
            log.warning("The rows of %s move to %s, as their input files did.", name, ", ".join(folders))
            moved.append((InputPartition(name, gone.pop(name).partition_values, []), folders))
    if (staying := gone.keys() - planned) and job.source.missing_input != "keep":
        log.warning(
            "%d partition(s) keep their output although their input is gone, such as %s.",
            len(staying),
            min(staying),
        )
    return moved


def _contents(storage: Store, path: str, fingerprint: str) -> list[str]:
    """A bundle goes by those of its documents."""
    with suppress(InputError):
        if is_a_bundle(path):
            return [member.fingerprint for member in members_of(storage, path)]
    return [fingerprint]


def _contents_of(storage: Store, files: Iterable[PlannedFile]) -> Iterator[str]:
    return (one for file in files for one in _contents(storage, file.path, file.fingerprint))


def _partitions_without_input(storage: Store, job: Job, planned: set[str]) -> dict[str, Plan]:
    """Of those that still hold rows."""
    output, chosen = normalize(job.sink.output_path), selection(job.source.partitions, {})

    def plan_of(name: str) -> Plan | None:
        found = read_output_state(storage, Layout(join(output, name)))
        if not ((plan := found.plan) and (plan.rows or (plan.moved_to and not found.claims_to_be_complete))):
            return None
        infos = (one for file in plan.files for one in source_of(storage, file.dialect).originals(file.path))
        return None if any(info and info.size for info in infos) else plan

    names = checkpointed_folders(storage, output, but=planned)
    names = [name for name in names if name and chosen.takes(folder_values(name.split("/")))]
    return {name: plan for name, plan in zip(names, map_calls(plan_of, names), strict=True) if plan}


def settle_missing_files(
    storage: Store, job: Job, decisions: list[Decision], plan_of: Callable[[Decision], Plan]
) -> None:
    """A kept file whose rows have moved is let go, and one that is simply gone may be refused."""
    missing = [
        (decision, file)
        for decision in decisions
        for file in decision.missing
        if file.shards and not (file.is_gone and file.path in decision.gone)
    ]
    if (
        not missing
        or job.source.missing_input == "drop"
        or (job.sink.overwrite and job.source.missing_input != "keep")
    ):
        return
    plans = [(decision, plan_of(decision)) for decision in decisions if decision.arrived]
    arrivals = [(decision, plan, _arrived_files(decision, plan)) for decision, plan in plans]
    contents = Counter(file.fingerprint for *_, files in arrivals for file in files)

    def requests() -> Iterator[bytes]:
        shards = (new for one, plan, files in arrivals for new in shards_of(plan, one.layout, files))
        for batch in a_few_at_a_time(shards):
            for found in map_calls(lambda shard: _requests_of(storage, job, shard), batch):
                yield from (*found.keys, *found.former.values())

    new_rows, lost = None, dict[str, list[str]]()
    for decision, file in missing:
        if contents[file.fingerprint]:
            contents[file.fingerprint] -= 1
            share = 1.0
        else:
            if new_rows is None:
                new_rows = Counter(requests()) - Counter(_requests_before_edits(storage, decisions))
            share = _share_that_turns_up(storage, decision, file, new_rows)
        if file.path in decision.gone:
            if share == 1:
                log.warning("%s is gone, and its rows count as moved, since new files have them.", file.path)
                decision.let_go(file)
        elif share < 0.5:  # a few common prompts are no sign of a compaction
            lost.setdefault(decision.partition.name, []).append(f"{file.path} is no longer in the input")
    refusing_together(
        lambda one: refuse_to_replace(job, one, lost[one.partition.name], "input_missing"),
        [decision for decision in decisions if decision.partition.name in lost],
    )


def _requests_of(storage: Store, job: Job, shard: FileShard) -> ShardKeys:
    (rows,) = shard.read_for(storage, job.steps, shard.answers(storage))
    return keys_to_look_up(storage, job, shard, rows)


def _arrived_files(decision: Decision, plan: Plan) -> list[PlannedFile]:
    names = {file.name for file in decision.arrived}
    return [file for file in decision.new_files_of(plan) if file.name in names]


def _requests_before_edits(storage: Store, decisions: list[Decision]) -> Iterator[bytes]:
    for decision in decisions:
        edited, files = (
            {file.name for file in decision.arrived},
            decision.found.plan.files if decision.found.plan else [],
        )
        for file in (file for file in files if file.name in edited):
            yield from _stored_requests(storage, decision, file)


def _stored_requests(storage: Store, decision: Decision, file: PlannedFile) -> Iterator[bytes]:
    assert decision.found.plan
    store = AnswerStore(storage, decision.layout, decision.found.plan)
    stored = map_calls(lambda shard: store.of(shard).keys(0), file.shards)
    return (key for keys in stored for key in keys or ())


def _share_that_turns_up(
    storage: Store, decision: Decision, file: PlannedFile, new_rows: Counter[bytes]
) -> float:
    """Each new row counts for one old one."""
    if not new_rows:
        return 0
    asked = Counter(_stored_requests(storage, decision, file))
    if not asked:  # no worker had begun it, so there is nothing to know its rows by, and nothing to lose
        has_room = new_rows.total() >= sum(shard.rows for shard in file.shards)
        return float(file.is_reusable and has_room and file.path not in decision.gone)
    found = asked & new_rows
    new_rows.subtract(found)
    return found.total() / asked.total()
