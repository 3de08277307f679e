"""Plans a retry from what is stored beside the output."""

import logging
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.answers import are_cut_off, without_errors
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.layout import shard_name
from airflow_provider_rayllm.checkpoint.output_state import OutputState, read_output_state, take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import (
    ConfigError,
    InputError,
    RayLLMError,
    StaleOutputError,
    did_you_mean,
)
from airflow_provider_rayllm.planning.fingerprint import changed_adapters, differences
from airflow_provider_rayllm.planning.image_versions import pass_on_keys
from airflow_provider_rayllm.planning.inputs import require_unchanged
from airflow_provider_rayllm.planning.mended_input import MendedInput
from airflow_provider_rayllm.planning.model import ResolvedModel
from airflow_provider_rayllm.planning.shard_job import ShardJob, jobs_of
from airflow_provider_rayllm.planning.stored_answers import saved_answers
from airflow_provider_rayllm.planning.work import (
    NextPlan,
    PartitionWork,
    allowed_failures,
    already_complete,
    chunks_of,
    claim_all,
)
from airflow_provider_rayllm.sources.contract import InputPartition
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import RetrySpec
from airflow_provider_rayllm.spec.row_function import RowFunction
from airflow_provider_rayllm.status.partitions import PartitionStatus, read_partitions
from airflow_provider_rayllm.storage.router import map_calls
from airflow_provider_rayllm.storage.store import Store

log = logging.getLogger(__name__)


@dataclass
class RetryGroup:
    """Partitions with the same settings, which one set of engines can answer."""

    spec: JobSpec
    partitions: list[PartitionWork]


@dataclass
class _Stored:
    name: str
    found: OutputState
    plan: Plan
    changed_input: InputPartition | None = None


def plan_retry(
    storage: Store, retry: RetrySpec, resolve: Callable[[JobSpec], ResolvedModel], now: float
) -> list[RetryGroup]:
    partitions, mended = _idle_partitions(storage, retry, now), MendedInput(storage)
    groups: dict[str, RetryGroup] = {}

    def draft() -> list[NextPlan | PartitionWork]:
        stored = map_calls(partial(_read_plan, storage), partitions)
        named = _named_shards(retry, stored)
        stored = [one for one in stored if named is None or one.name in named]
        for one in stored if retry.overwrite else ():
            one.changed_input = mended.changed(_with_overrides(one.plan, retry), one.found, one.plan)
        names = [one.name for one in stored]
        complete = dict(zip(names, map_calls(partial(_complete, storage, retry), stored), strict=True))
        for fingerprint in dict.fromkeys(one.plan.fingerprint for one in stored):
            alike = [one for one in stored if one.plan.fingerprint == fingerprint]
            newest = max(alike, key=lambda one: one.found.state.updated_at if one.found.state else 0)
            groups[fingerprint] = RetryGroup(_with_overrides(newest.plan, retry), [])
            if not all(complete[one.name] for one in alike):
                _require_the_code(newest.plan, retry)
                _refuse_other_answers(newest.plan, resolve(groups[fingerprint].spec))
        return map_calls(
            lambda one: complete[one.name] or next_plan(one, named[one.name] if named else None), stored
        )

    def next_plan(one: _Stored, only: Collection[int] | None) -> NextPlan:
        if one.changed_input:
            spec = _with_overrides(one.plan, retry)
            anew = mended.draft(spec, one.found, one.plan, one.changed_input)
            if isinstance(anew, NextPlan):  # its shards have other numbers now, so all are taken
                return _with_the_retry(storage, retry, one, replace(anew, name=one.name))
        kept = NextPlan(one.name, one.found, one.plan.model_copy(deep=True), False, only)
        return _with_the_retry(storage, retry, one, kept)

    for work in claim_all(storage, draft):
        groups[work.plan.fingerprint].partitions.append(work)
    return [group for group in groups.values() if group.partitions]


def _complete(storage: Store, retry: RetrySpec, stored: _Stored) -> PartitionWork | None:
    if stored.changed_input:
        return None
    limit = _with_overrides(stored.plan, retry).max_failed_rows
    work = already_complete(storage, stored.name, stored.found, limit)
    return None if work and any(_has_rows_to_redo(retry, marker) for marker in work.done.values()) else work


def _has_rows_to_redo(retry: RetrySpec, marker: Marker) -> bool:
    totals = marker.totals
    return bool((retry.retry_failed_rows and totals.failed) or (retry.truncated_rows and totals.truncated))


def _with_the_retry(storage: Store, retry: RetrySpec, stored: _Stored, draft: NextPlan) -> NextPlan:
    plan = draft.plan.model_copy(deep=True)
    plan.spec = _with_overrides(stored.plan, retry).as_stored()
    if "max_failed_rows" in retry.overrides:
        plan.accepted_failures = allowed_failures(plan.spec["max_failed_rows"], plan.rows)
    reopened = (retry.retry_failed_rows or retry.truncated_rows) and _reopen(
        storage, retry, draft.found, plan, draft.only
    )
    return replace(draft, plan=plan, replaces=draft.replaces or reopened)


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


def _with_overrides(plan: Plan, retry: RetrySpec) -> JobSpec:
    settings = {**plan.spec, **retry.overrides, "output_path": retry.output_path}
    settings["vllm_kwargs"] = {**plan.spec["vllm_kwargs"], **retry.overrides.get("vllm_kwargs", {})}
    # Whatever the plan says of code, only the submitter's is used.
    stored = settings.get("row_function") and RowFunction.parse(settings["row_function"])
    function = retry.row_function or (stored and stored.model_copy(update={"files": {}}))
    # Planning anew needs its return type. Should the code differ, the retry is refused before that.
    settings["row_function"] = function and function.model_copy(update={"returns": stored and stored.returns})
    return JobSpec.parse(settings | {"runtime_env": retry.runtime_env})


def _require_the_code(plan: Plan, retry: RetrySpec) -> None:
    for name in ("row_function", "runtime_env") if plan.spec.get("row_function") else ():
        if any(stored.startswith(name) for stored in plan.settings) and not getattr(retry, name):
            raise ConfigError(
                f"The job had a {name}. Code is never taken from an output, so give the retry the same "
                f"{name}: as an argument of the operator, or in the file of --config."
            )


def _refuse_other_answers(plan: Plan, model: ResolvedModel) -> None:
    adapters = changed_adapters(plan.adapters, model.adapters_under_root)
    if changes := differences(plan.settings, model.settings) + adapters:
        raise StaleOutputError(
            "A retry must give the answers that the original job would have given. What differs:\n"
            + "\n".join(f"  {change}" for change in changes),
            code="settings_changed",
        )


def _reopen(
    storage: Store, retry: RetrySpec, found: OutputState, plan: Plan, only: Collection[int] | None
) -> bool:
    """Give each shard with rows to redo a new key, and save its other rows as a chunk under that key."""
    if retry.max_tokens and retry.max_tokens <= (
        limit := plan.spec["sampling_params"].get("max_tokens") or 0
    ):
        raise ConfigError(f"The answers were cut off at {limit} tokens. Give a max_tokens above that.")
    chunks, done = chunks_of(storage, found, plan), take_inventory(storage, found.layout, plan).done
    redone = 0
    for job in jobs_of(plan, found.layout, plan.files):
        shard, marker = job.shard, done.get(job.shard.number)
        if (only is not None and shard.number not in only) or (
            marker and not _has_rows_to_redo(retry, marker)
        ):
            continue
        staying = saved = saved_answers(storage, job, plan.spec["output_format"], marker)
        if retry.retry_failed_rows:
            staying = without_errors(staying)
        # An earlier retry may have allowed as much already, and its answers are no shorter.
        limit, name = shard.max_tokens or 0, saved.column_names[0]
        is_limit_in_doubt = bool(limit and (marker is None or marker.not_redone))
        cut_off = staying[:0]
        if retry.max_tokens and (retry.max_tokens > limit or is_limit_in_doubt):
            is_cut = are_cut_off(staying)
            if retry.max_tokens <= limit:
                is_short = pc.less(staying[f"{name}_generated_tokens"], retry.max_tokens).fill_null(True)
                is_cut = pc.and_(is_cut, is_short)
            cut_off, staying = staying.filter(is_cut), staying.filter(pc.invert(is_cut))
        if staying.num_rows < saved.num_rows and _can_be_written_again(storage, job, plan):
            old_key, cut_off = shard.key, without_errors(cut_off)
            shard.key, redone = uuid.uuid4().hex, redone + saved.num_rows - staying.num_rows
            shard.max_tokens = max(retry.max_tokens or 0, 0 if is_limit_in_doubt else limit) or None
            pass_on_keys(storage, found.layout, old_key, shard.key, pa.concat_tables([staying, cut_off]))
            chunks.write(shard.key, staying)
            if cut_off.num_rows:
                chunks.write(shard.cut_off_key, cut_off)
    if redone:
        log.info("%s: %d row(s) are answered again, in place of what they have.", found.layout.folder, redone)
    return bool(redone)


def _can_be_written_again(storage: Store, job: ShardJob, plan: Plan) -> bool:
    try:
        require_unchanged(storage, job.file)
    except InputError:
        if plan.spec.get("missing_input") != "keep" or storage.stat(job.file.path):
            raise
        log.warning("%s stays as it is, since its input %s is gone.", job.part_name, job.file.path)
        return False
    return True
