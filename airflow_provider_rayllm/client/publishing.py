"""Publishes what a job has held back. It takes only the storage: no Ray, no model and no input."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_rayllm.checkpoint.claim import Claim
from airflow_provider_rayllm.checkpoint.completion import Completion
from airflow_provider_rayllm.checkpoint.files import PartitionFiles, newest_files
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import OutputState, read_output_state
from airflow_provider_rayllm.checkpoint.review import Review, refusal_of
from airflow_provider_rayllm.checkpoint.table.commits import open_commits
from airflow_provider_rayllm.errors import Cause, ConfigError, RayLLMError, did_you_mean
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.tables import OutputTable
from airflow_provider_rayllm.status.overview import NoOutputError
from airflow_provider_rayllm.status.partitions import PartitionStatus, read_all_partitions


@dataclass(frozen=True)
class Approval:
    by: str
    reason: str | None = None
    partitions: Collection[str] | None = None
    """By default, all that are held."""
    ids: Collection[str] | None = None
    """Of the reviews that were seen."""


@dataclass(frozen=True)
class _Held:
    found: OutputState
    files: PartitionFiles
    review: Review


def publish_output(
    storage: Store, output_path: str, approval: Approval, log: Callable[[str], None]
) -> list[PartitionStatus]:
    """Every refusal comes before the first write. After a kill, another call does the rest.

    Returns the partitions that the approval covers as they are now, with those that an earlier try did.
    """
    chosen = _choose(read_all_partitions(storage, output_path), output_path, approval, log)
    held = map_calls(lambda one: _inspect(storage, one, approval), [one for one in chosen if _is_held(one)])
    if not held:
        log(f"Nothing is left to publish in {output_path}.")
    _rehearse(storage, held)
    completion = Completion()
    for one in sorted(held, key=lambda one: bool(one.files.plan.moved_to)):
        _publish(storage, one, approval, completion, log)
    names = {one.name for one in chosen}
    return [one for one in read_all_partitions(storage, output_path) if one.name in names]


def require_all_published(storage: Store, output_path: str) -> None:
    if left := [one for one in read_all_partitions(storage, output_path) if not _is_published(one)]:
        raise RayLLMError(
            f"{len(left):,} partition(s) had no result to publish, such as {left[0].layout.folder}. "
            "Let their job finish, or run that again."
        )


def _is_held(partition: PartitionStatus) -> bool:
    """Or half published. A job that is doing that itself is left to it."""
    state = partition.state
    if not (state and state.review) or _is_published(partition):
        return False
    return bool(state.review.published_by) or not partition.has_a_live_job(time.time())


def _is_published(partition: PartitionStatus) -> bool:
    state = partition.state
    is_a_finished_trial = state and state.progress.is_a_trial and state.review and not state.stale_files
    return partition.status == "complete" or bool(is_a_finished_trial and partition.status == "stopped")


def _choose(
    partitions: list[PartitionStatus], output_path: str, approval: Approval, log: Callable[[str], None]
) -> list[PartitionStatus]:
    if not partitions:
        raise NoOutputError(output_path)
    by_name = {one.name: one for one in partitions}
    for name in (name for name in approval.partitions or () if name not in by_name):
        raise ConfigError(f"{output_path} has no partition {name!r}. {did_you_mean(name, by_name)}")
    named = partitions if approval.partitions is None else [by_name[name] for name in approval.partitions]
    for one in (one for one in named if not (_is_held(one) or _is_published(one))):
        text = f"{one.layout.folder} has no result to publish: it is {one.state_at(time.time())}."
        if approval.partitions is not None or not any(map(_is_held, named)):
            raise RayLLMError(f"{text} Let its job finish, or run that again.")
        log(text)
    if approval.partitions is None:
        if not any(map(_is_held, named)) and not any(_was_seen(one.review, approval) for one in named):
            _refuse_if_unseen(named[0].layout, None, approval)
        named = [
            one for one in named if _is_held(one) or (one.review and one.review.published_by == approval.by)
        ]
    else:
        for one in named:
            _refuse_if_unseen(one.layout, one.review, approval)
    return list({one.name: one for one in named}.values())


def _was_seen(review: Review | None, approval: Approval) -> bool:
    return approval.ids is None or bool(review and review.id in approval.ids)


def _refuse_if_unseen(layout: Layout, review: Review | None, approval: Approval) -> None:
    if not _was_seen(review, approval):
        raise ConfigError(
            f"{layout.folder} was answered again since it was looked at, so nothing is published. "
            "Look at it again. In Airflow that takes a new DAG run, which pays for no answer twice."
        )


def _inspect(storage: Store, partition: PartitionStatus, approval: Approval) -> _Held:
    """What is judged here is what is claimed: the claim fails if the state has had another owner since."""
    found = read_output_state(storage, partition.layout)
    files, review = newest_files(storage, found), found.state and found.state.review
    if not (files and review and files.is_whole and files.mark == review.files):
        raise ConfigError(
            f"The held files of {partition.layout.folder} have changed or are damaged, so nothing is "
            "published. Run the job again, which answers only what is missing."
        )
    _refuse_if_unseen(partition.layout, review, approval)
    if not approval.reason and (error := refusal_of(review, partition.layout.folder)):
        raise error
    return _Held(found, files, review)


def _rehearse(storage: Store, held: list[_Held]) -> None:
    """A table that this machine cannot write must show before any published file is replaced."""
    folders = {one.files.layout.folder for one in held}
    for plan, layout in ((one.files.plan, one.files.layout) for one in held):
        if plan.spec.output_table and not plan.selection.is_a_trial:
            open_commits(storage, OutputTable.parse(plan.spec.output_table)).prepare([(layout, plan, ())], {})
        for heir in (folder for folder in plan.moved_to if folder not in folders):
            if not read_output_state(storage, Layout(heir)).claims_to_be_complete:
                raise ConfigError(f"The rows of {layout.folder} move to {heir}. Publish that first.")


def _publish(
    storage: Store, held: _Held, approval: Approval, completion: Completion, log: Callable[[str], None]
) -> None:
    assert held.found.state
    plan, folder, progress = held.files.plan, held.files.layout.folder, held.found.state.progress
    review = held.review.model_copy(
        update={"published_by": approval.by, "published_at": time.time()}, deep=True
    )
    for result in (one for one in review.results if one.blocks):
        result.reason = approval.reason
    claim = Claim(storage, held.found, plan, replaces=False)
    try:
        claim.take_to_publish(review)
        if error := completion.prepare(claim, claim.swap_in_staged_files()):
            raise error
        claim.complete(progress, keep_chunks=not plan.spec.checkpoint_config.cleanup_checkpoint)
    except RayLLMError as error:
        with suppress(RayLLMError):
            claim.give_up("failed", progress, Cause(str(error), error.code))
        raise
    for result in (one for one in review.results if not one.passed):
        log(result.described(folder))
    log(f"{folder} is published{', as a trial' * progress.is_a_trial}: {plan.rows:,} rows.")
