"""What an attempt has to do in one partition."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import cast

from airflow_provider_rayllm.checkpoint.answers import totals_of
from airflow_provider_rayllm.checkpoint.calibrations import keep_what_holds
from airflow_provider_rayllm.checkpoint.chunks import key_of
from airflow_provider_rayllm.checkpoint.claim import Claim
from airflow_provider_rayllm.checkpoint.documents import Failure, Marker, ProxyCheck, Totals
from airflow_provider_rayllm.checkpoint.fence import TRIES, CompletedMeanwhileError, SupersededError
from airflow_provider_rayllm.checkpoint.output_state import Inventory, OutputState, take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, allowed_failures
from airflow_provider_rayllm.checkpoint.review import Review
from airflow_provider_rayllm.errors import Cause, ErrorCode, RayLLMError, StorageError
from airflow_provider_rayllm.io.storage.proof import prove_conditional_writes
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.baselines import Baselines


@dataclass
class PartitionWork:
    name: str
    plan: Plan
    done: dict[int, Marker]
    claim: Claim | None = None
    """``None`` if the partition is complete, and so is left as it is."""
    saved: dict[int, Totals] = field(default_factory=dict)
    """What the chunks of unpublished shards hold."""
    left_out: dict[int, Cause | None] = field(default_factory=dict)
    """Unpublished shards that a retry did not name, each with its stored failure."""
    quarantined: dict[int, list[int]] = field(default_factory=dict)
    """As in `Failure`."""
    baselines: Baselines = field(default_factory=Baselines)
    review: Review | None = None
    reused: Counter[str] = field(default_factory=Counter)
    """By column, how many of the saved rows this attempt has carried over from other shards or outputs."""
    proxy_checks: dict[str, ProxyCheck] = field(default_factory=dict)
    """As in `Progress`."""


@dataclass(frozen=True)
class NextPlan:
    """A partition's next plan, before it is claimed."""

    name: str
    found: OutputState
    plan: Plan
    replaces: bool
    only: Collection[int] | None = None
    """The shards that a retry named."""
    reused: Counter[str] = field(default_factory=Counter)
    stays_complete: PartitionWork | None = None
    """Set if the plan has the same shards as that of the complete partition."""
    baselines: Baselines = field(default_factory=Baselines)


def already_complete(
    storage: Store, name: str, found: OutputState, max_failed_rows: float | None
) -> PartitionWork | None:
    """Trusts no marker: every file must be there and whole."""
    if not (found.claims_to_be_complete and found.plan):
        return None
    done = take_inventory(storage, found.layout, found.plan).done
    failed = sum(marker.totals.failed for marker in done.values())
    if any(shard.number not in done for _, shard in found.plan.shards()):
        return None
    if failed > max(allowed_failures(max_failed_rows, found.plan.rows), found.plan.accepted_failures):
        return None
    assert found.state
    checks = found.state.progress.proxy_checks
    return PartitionWork(name, found.plan, done, review=found.state.review, proxy_checks=checks)


def claim_all(storage: Store, draft: Callable[[], list[NextPlan | PartitionWork]]) -> list[PartitionWork]:
    """Claim every partition that ``draft`` finds unfinished, or leave none claimed.

    Runs that start together must not each win some partitions. So the first by name is claimed alone, and
    decides: whoever holds it drafts again for what the other has taken meanwhile, and the other gives way.
    """
    claimed: dict[str, PartitionWork] = {}
    losses: list[SupersededError] = []
    deciding: Claim | None = None

    def claim(one: NextPlan) -> None:
        try:
            claimed[one.name] = _claim(storage, one)
        except SupersededError as error:
            losses.append(error)

    try:
        for _ in range(TRIES):
            found = draft()
            # After the draft: if this holds, the draft has seen no claim of a run that came after us.
            if deciding:
                deciding.fence.check()
            losses.clear()
            drafts = sorted((one for one in found if isinstance(one, NextPlan)), key=_order_of_claims)
            for first in drafts[:1]:
                prove_conditional_writes(storage, first.found.layout.checkpoints)
                try:
                    claimed[first.name] = _claim(storage, first)
                except CompletedMeanwhileError as error:
                    losses.append(error)
                    drafts = []
                else:
                    deciding = claimed[first.name].claim
            for _, together in itertools.groupby(drafts[1:], lambda one: _order_of_claims(one)[:2]):
                map_calls(claim, together)
            if not losses:
                return [claimed[one.name] if isinstance(one, NextPlan) else one for one in found]
        raise losses[0]
    except Exception:
        release(claimed.values())
        raise


def _order_of_claims(draft: NextPlan) -> tuple[bool, bool, str]:
    """Only its own plan records that a partition has moved.

    One that stays complete decides nothing, and deletes at once the answers that it has given to the others.
    """
    return not draft.plan.moved_to, draft.stays_complete is not None, draft.name


def release(partitions: Iterable[PartitionWork]) -> None:
    """Partitions that get no work after all must not look as if a job ran there."""
    with suppress(StorageError):  # in an outage, not every partition is to wait its turn
        map_calls(Claim.release, (work.claim for work in partitions if work.claim))


def _claim(storage: Store, draft: NextPlan) -> PartitionWork:
    claim = Claim(storage, draft.found, draft.plan, draft.replaces)
    try:
        if draft.stays_complete:
            claim.amend()
            return replace(draft.stays_complete, name=draft.name, plan=draft.plan)
        return _work_under(claim, draft, claim.take())
    except Exception:
        with suppress(RayLLMError):
            claim.release()
        raise


def _work_under(claim: Claim, draft: NextPlan, inventory: Inventory) -> PartitionWork:
    plan, only = draft.plan, draft.only
    work = PartitionWork(
        draft.name, plan, inventory.done, claim, reused=draft.reused, baselines=draft.baselines
    )
    if draft.found.plan and (plan.spec.has_a_proxy or draft.found.plan.spec.has_a_proxy):
        resumes = plan.spec.checkpoint_config.model_dump().get("resume_from_checkpoint", True)
        work.proxy_checks = keep_what_holds(claim.fence, plan, starts_over=draft.replaces and not resumes)
    may_have_chunks = draft.reused.total() or not draft.found.is_untouched or plan.spec.checkpoint_config.path
    with_chunks = set(map(key_of, claim.store.chunks.paths() if may_have_chunks else []))
    forgiven = []
    for _, shard in plan.shards():
        failure_path = claim.layout.failure(shard.number)
        pending = shard.number not in work.done
        if pending and any(shard.key_of(step) in with_chunks for step in range(len(claim.store.steps))):
            stored = claim.store.of(shard)
            totals = {step.name: totals_of(stored.saved(at)) for at, step in enumerate(claim.store.steps)}
            work.saved[shard.number] = plan.totals(totals)
        has_failed = pending and failure_path in inventory.marker_files
        failure = Failure.load(claim.fence.storage, failure_path) if has_failed else None
        if pending and only is not None and shard.number not in only:
            work.left_out[shard.number] = (
                Cause(failure.cause, cast(ErrorCode, failure.error_code)) if failure else None
            )
            continue
        if failure and failure.key == shard.key:
            work.quarantined[shard.number] = failure.suspects
        forgiven.append(inventory.marker_files.get(failure_path))
    claim.fence.delete(forgiven)
    return work
