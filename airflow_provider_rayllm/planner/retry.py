"""Turns a retry into the planner's arguments, from what is stored beside the output.

Each partition is planned as a daily run would plan it, since the plans may come from many jobs.
"""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import shard_name
from airflow_provider_rayllm.checkpoint.output_state import OutputState, read_output_state
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.checkpoint.table.commits import open_commits
from airflow_provider_rayllm.errors import (
    ConfigError,
    MissingInputError,
    RayLLMError,
    StaleOutputError,
    did_you_mean,
)
from airflow_provider_rayllm.io.sources.contract import InputFile, InputPartition
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.baselines import BaselineReader
from airflow_provider_rayllm.planner.documents.bundling import Spread
from airflow_provider_rayllm.planner.inputs import find_input
from airflow_provider_rayllm.planner.model import ResolvedModel
from airflow_provider_rayllm.planner.once import Once
from airflow_provider_rayllm.planner.pieces.cutter import Cutter
from airflow_provider_rayllm.planner.planner import Draft, Planner
from airflow_provider_rayllm.planner.redo import Retry
from airflow_provider_rayllm.planner.wanted import Wanted, steps_of
from airflow_provider_rayllm.planner.work import PartitionWork, claim_all
from airflow_provider_rayllm.spec.columns import arguments_for
from airflow_provider_rayllm.spec.job import Job, JobSpec
from airflow_provider_rayllm.spec.request import RetrySpec
from airflow_provider_rayllm.spec.row_function import RowFunction
from airflow_provider_rayllm.status.partitions import PartitionStatus, read_partitions

log = logging.getLogger(__name__)


@dataclass
class RetryGroup:
    """Partitions with the same settings, which one set of engines can answer."""

    job: Job
    partitions: list[PartitionWork]


@dataclass
class _Stored:
    name: str
    found: OutputState
    plan: Plan


def plan_retry(
    storage: Store,
    retry: RetrySpec,
    resolve: Callable[[Job], list[ResolvedModel]],
    now: float,
    spread: Spread,
) -> list[RetryGroup]:
    partitions, groups = _idle_partitions(storage, retry, now), dict[str, RetryGroup]()
    once = Once()

    def draft_of(one: _Stored, only: Collection[int] | None) -> Draft:
        plan, job = one.plan, _with_overrides(one.plan, retry)
        listing = job.source.model_dump_json(include={"input_path", "input_options"})
        now = None
        # A trial's size counts over all partitions, and running it again takes no overwrite.
        rereads_documents = retry.retry_failed_rows and job.source.input_options.reads_whole_files
        if (retry.overwrite or rereads_documents) and not job.source.is_a_trial:
            now = _present_input(one, once(listing, partial(_listed, storage, job)))
        check = partial(_refuse_other_answers, plan, retry, groups[plan.fingerprint].job, resolve)
        argument = Retry(
            retry,
            job.stored(),
            only,
            follows_the_input=now is not None,
            refuse_other_answers=lambda: once(digest(plan.fingerprint, plan.contexts), check),
            open_table=lambda _, table: once(table.model_dump_json(), partial(open_commits, storage, table)),
            baselines=once("baselines", partial(BaselineReader, storage)),
        )
        cut_by = digest(plan.fingerprint, job.source.selection, job.contexts)
        cutter = once(cut_by, partial(Cutter, job, partial(resolve, job)))
        wanted = Wanted(plan.settings, plan.adapters)
        planner = Planner(storage, _aimed_at(one, job), wanted, plan.origin, argument, spread, cutter)
        (found,) = planner.draft([now or InputPartition("", plan.partition_values, [])])
        return replace(found, name=one.name)

    def draft() -> list[Draft]:
        stored = map_calls(partial(_read_plan, storage), partitions)
        named = _named_shards(retry, stored)
        stored = [one for one in stored if named is None or one.name in named]
        for fingerprint in dict.fromkeys(one.plan.fingerprint for one in stored):
            alike = [one for one in stored if one.plan.fingerprint == fingerprint]
            newest = max(alike, key=lambda one: one.found.state.updated_at if one.found.state else 0)
            groups[fingerprint] = RetryGroup(_with_overrides(newest.plan, retry), [])
        return map_calls(lambda one: draft_of(one, named[one.name] if named else None), stored)

    for work in claim_all(storage, draft):
        groups[work.plan.fingerprint].partitions.append(work)
    return [group for group in groups.values() if group.partitions]


def _idle_partitions(storage: Store, retry: RetrySpec, now: float) -> list[PartitionStatus]:
    partitions = read_partitions(storage, retry.output_path)
    if not partitions:
        raise ConfigError(f"No job has written to {retry.output_path}. Give the output_path of the job.")
    if not retry.shards:
        # Taking them over would fail a healthy job, such as today's daily run.
        if busy := [one for one in partitions if one.has_a_live_job(now)]:
            log.info("Left to the job that is running: %s", ", ".join(one.layout.folder for one in busy[:5]))
        if len(busy) == len(partitions):
            raise RayLLMError(f"A job is still writing to {retry.output_path}. Retry once it has ended.")
        partitions = [one for one in partitions if not one.has_a_live_job(now)]
    return partitions


def _read_plan(storage: Store, partition: PartitionStatus) -> _Stored:
    found = read_output_state(storage, partition.layout)
    if found.plan is None:
        raise ConfigError(f"The plan in {partition.layout.folder} is damaged. Run the original job again.")
    return _Stored(partition.name, found, found.plan)


def _named_shards(retry: RetrySpec, stored: list[_Stored]) -> dict[str, set[int]] | None:
    if not retry.shards:
        return None
    known: dict[str, tuple[str, list[int]]] = {}
    for one in stored:
        numbers = [shard.number for _, shard in one.plan.shards()]
        known |= {one.name: (one.name, numbers)} if one.name else {}
        known |= {shard_name(one.name, number): (one.name, [number]) for number in numbers}
    named: dict[str, set[int]] = {}
    for name in retry.shards:
        if name not in known:
            raise ConfigError(f"{retry.output_path} has no shard {name!r}. {did_you_mean(name, known)}")
        partition, numbers = known[name]
        named.setdefault(partition, set()).update(numbers)
    return named


def _with_overrides(plan: Plan, retry: RetrySpec) -> Job:
    before = plan.spec.model_dump()
    settings = {**before, **retry.overrides, "output_path": retry.output_path}
    settings["vllm_kwargs"] = {**before["vllm_kwargs"], **retry.overrides.get("vllm_kwargs", {})}
    if columns := settings.get("output_columns"):
        for name, column in columns.items():
            column["vllm_kwargs"] |= arguments_for(
                column, before["model"], retry.overrides.get("vllm_kwargs", {})
            )
            column["row_function"] = _submitted(column, retry.column_functions.get(name))
    else:
        settings["row_function"] = _submitted(settings, retry.row_function)
    return JobSpec.parse(settings | {"runtime_env": retry.runtime_env}).as_job()


def _submitted(step: dict[str, Any], given: RowFunction | None) -> RowFunction | None:
    """Whatever the plan says of code, only the submitter's is used."""
    stored = RowFunction.parse(step["row_function"]) if step.get("row_function") else None
    function = given or (stored and stored.model_copy(update={"files": {}}))
    # Planning anew needs its return type. Should the code differ, the retry is refused before that.
    return function and function.model_copy(update={"returns": stored and stored.returns})


def _aimed_at(one: _Stored, job: Job) -> Job:
    resuming = job.sink.checkpoint_config.model_copy(update={"resume_from_checkpoint": True})
    changes = {"output_path": one.found.layout.folder, "overwrite": True, "checkpoint_config": resuming}
    return replace(job, sink=job.sink.model_copy(update=changes))


def _listed(storage: Store, job: Job) -> list[InputPartition]:
    try:
        return find_input(storage, replace(job, source=job.source.model_copy(update={"partitions": None})))
    except MissingInputError:
        return []


def _present_input(stored: _Stored, listed: list[InputPartition]) -> InputPartition | None:
    plan, names = stored.plan, {file.path: file.name for file in stored.plan.files}
    sharing = (one for one in listed if any(file.info.path in names for file in one.files))
    alike = (one for one in listed if one.values == plan.partition_values)
    if (now := next(sharing, None) or next(alike, None)) is None:
        log.warning("%s keeps its answers as they are, since its input is gone.", stored.found.layout.folder)
        return None
    # Names depend on the other paths that the job was given, which the plan does not keep.
    files = [InputFile(file.info, names.get(file.info.path, file.name)) for file in now.files]
    return replace(now, name="", values=plan.partition_values, files=files)


def _refuse_other_answers(
    plan: Plan, retry: RetrySpec, job: Job, resolve: Callable[[Job], list[ResolvedModel]]
) -> None:
    for step, stored in zip(job.steps, steps_of(plan), strict=True):
        given = (
            {"row_function": step.row_function.files, "runtime_env": retry.runtime_env}
            if step.row_function
            else {}
        )
        for name in given:
            if any(setting.startswith(name) for setting in stored.settings) and not given[name]:
                raise ConfigError(
                    f"The job had a {name}. Code is never taken from an output, so give the retry the same "
                    f"{name}: as an argument of the operator, or in the file of --config."
                )
    limit = min(step.sampling_params.max_tokens or 0 for step in job.steps)
    if retry.max_tokens and retry.max_tokens <= limit:
        raise ConfigError(f"The answers were cut off at {limit} tokens. Give a max_tokens above that.")
    if job.fills_other_contexts_than(plan.contexts):  # the pieces would overflow, or all be paid for again
        raise ConfigError(
            f"chunk has no tokens, so the pieces were cut for max_model_len ({', '.join(plan.contexts)}). "
            "Retry with that, or run the job itself with the new one, which cuts them anew."
        )
    wanted = Wanted.of(job, resolve(job))
    if changes := wanted.other_requests(plan) + wanted.other_layout(plan):
        raise StaleOutputError(
            "A retry must give the answers that the original job would have given. What differs:\n"
            + "\n".join(f"  {change}" for change in changes),
            code="settings_changed",
        )
