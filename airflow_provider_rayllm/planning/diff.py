"""Holds a partition's input against its stored plan, and makes the next plan."""

import itertools
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_rayllm.checkpoint.chunks import Chunks
from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import (
    OutputState,
    published_plan,
    read_output_state,
    take_inventory,
)
from airflow_provider_rayllm.checkpoint.plan import PROMPT_RULES, Plan, PlannedFile, SetAside, Shard, Split
from airflow_provider_rayllm.errors import ErrorCode, StaleOutputError
from airflow_provider_rayllm.planning.fingerprint import differences
from airflow_provider_rayllm.planning.wanted import Wanted
from airflow_provider_rayllm.sources.contract import InputFile, InputPartition, Scan, Source
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.storage.paths import join, normalize
from airflow_provider_rayllm.storage.store import Store

_MAX_SHOWN = 12


@dataclass
class PlanDiff:
    partition: InputPartition
    found: OutputState
    kept: list[PlannedFile] = field(default_factory=list)
    new: list[InputFile] = field(default_factory=list)
    replaces: bool = False
    reasons: list[str] = field(default_factory=list)
    """Why stored answers are replaced."""
    answers_still_hold: bool = True
    gone: set[str] = field(default_factory=set)
    """Files that have left the input, and whose answers are to stay."""
    missing: list[PlannedFile] = field(default_factory=list)
    """All files that have left it. Empty for a table and after a trial, which are followed anyway."""
    arrived: list[InputFile] = field(default_factory=list)
    """The files that are new or edited."""
    set_aside: list[SetAside] = field(default_factory=list)
    """Without those whose time is over."""
    given_up: Plan | None = None
    """An unfinished replacement. ``found`` then has the plan of the published files in its place."""
    moved_to: list[str] = field(default_factory=list)

    def let_go(self, file: PlannedFile) -> None:
        self.gone.remove(file.path)
        self.kept = [one for one in self.kept if one.name != file.name]
        self.reasons.append(f"the rows of {file.path} have moved")
        self.replaces = True

    def start_over(self, reasons: list[str], answers_still_hold: bool = True) -> None:
        self.kept, self.new, self.reasons = [], self.partition.files, [*self.reasons, *reasons]
        self.replaces = self.found.fingerprint is not None or self.found.has_parts
        self.answers_still_hold &= answers_still_hold

    def new_files_of(self, plan: Plan) -> list[PlannedFile]:
        return plan.files[len(self.kept) :]

    def replaced_files(self) -> list[PlannedFile]:
        """The stored plan's files, each with the shards that the next plan lacks."""
        kept = {shard.key for file in self.kept for shard in file.shards}
        return self.found.plan.files_without(kept) if self.found.plan else []

    @property
    def rows_kept(self) -> int:
        return sum(shard.rows for file in self.kept for shard in file.shards)

    @property
    def has_spare_answers(self) -> bool:
        return bool(self.found.plan and self.found.plan.spare and not self.found.claims_to_be_complete)

    @property
    def may_have_answers_to_offer(self) -> bool:
        return bool(
            self.set_aside or (self.answers_still_hold and (self.has_spare_answers or self.replaced_files()))
        )

    @property
    def has_news_of_kept_files(self) -> bool:
        """They have moved, left or come back."""
        stored = (
            {file.name: (file.path, file.is_gone) for file in self.found.plan.files}
            if self.found.plan
            else {}
        )
        return any(stored[file.name] != (file.path, file.is_gone) for file in self.kept)

    @property
    def has_unanswered_shards(self) -> bool:
        state = self.found.state
        return bool(self.kept and not (state and state.progress.shards_done == state.progress.shards_total))

    def add_new_files(
        self, plan: Plan, source: Source[Any], scans: Mapping[str, tuple[Scan[Any], str]]
    ) -> Plan:
        """Fill ``plan`` with the kept shards, and new ones under the lowest free numbers."""
        taken = {shard.number for file in self.kept for shard in file.shards}
        free = (number for number in itertools.count() if number not in taken)
        # A replaced shard must never match an old marker, even if the old settings come back. Otherwise
        # keys are repeatable, so that a run which is killed before its claim finds what it carried over,
        # and a lost plan can be made again without losing finished shards.
        state, salt = self.found.state, ""
        if self.replaces or not self.answers_still_hold:
            salt = state.attempt if state and self.answers_still_hold else uuid.uuid4().hex
        common = digest(plan.settings, plan.input_schema, plan.answer_schema, plan.partition_values, salt)
        if selection := plan.selection.selection:
            common = digest(common, selection)
        plan.files = list(self.kept)
        for file in self.new:
            scan, fingerprint = scans[file.info.path]
            shards = [
                Shard(
                    number=next(free),
                    key=digest(common, file.name, fingerprint, rows.first_row, rows.rows),
                    slice=rows,
                )
                for rows in map(Split.model_validate, scan.splits)
            ]
            plan.files.append(
                PlannedFile(
                    name=file.name,
                    path=file.info.path,
                    version=file.info.version,
                    fingerprint=fingerprint,
                    size=file.info.size,
                    dialect=source.signed(scan.dialect),
                    shards=shards,
                    prompt_rules=PROMPT_RULES,
                )
            )
        return plan

    def retire_names(self, plan: Plan) -> None:
        if old := self.found.plan:
            plan.retired = sorted({*old.retired, *old.part_names()} - plan.part_names())


def diff_partition(source: Source[Any], spec: JobSpec, wanted: Wanted, partition: InputPartition) -> PlanDiff:
    """Raises `StaleOutputError` where other requests would replace stored answers."""
    storage = source.storage
    found = read_output_state(storage, Layout(join(normalize(spec.output_path), partition.name)))
    diff = PlanDiff(partition, found, new=partition.files)
    _go_back_if_needed(storage, spec, wanted, diff)
    found, plan = diff.found, diff.found.plan
    known = {file.name for file in plan.files} if plan else set()
    diff.arrived = [file for file in partition.files if file.name not in known]
    is_a_trial = bool(plan and plan.selection.is_a_trial)
    if spec.is_a_trial and not is_a_trial and _has_answers(storage, found):
        raise StaleOutputError(
            f"{found.layout.folder} holds a full run's answers, which a trial would replace. Give the trial "
            "an output_path of its own, and this one as reuse_from."
        )
    if plan:
        days = spec.keep_replaced_days if found.claims_to_be_complete else math.inf
        diff.set_aside = [one for one in plan.set_aside if not one.has_expired(days)]
    if not spec.checkpoint_config.resume_from_checkpoint:
        diff.start_over(["resume_from_checkpoint is False"], answers_still_hold=False)
    elif plan is None:
        if found.fingerprint not in (None, wanted.fingerprint):
            diff.start_over(["the settings (the plan that lists them is damaged)"], answers_still_hold=False)
            refuse_to_replace(storage, spec, diff, diff.reasons, "settings_changed")
    elif changes := wanted.other_requests(plan):
        diff.start_over(changes, answers_still_hold=False)
        refuse_to_replace(storage, spec, diff, changes, "settings_changed")
    else:
        _follow(source, spec, wanted, diff, plan)
    return diff


def _go_back_if_needed(storage: Store, spec: JobSpec, wanted: Wanted, diff: PlanDiff) -> None:
    """To the published files: if the run has their settings again, or keeps rows that only they hold."""
    unfinished, published = diff.found.plan, published_plan(storage, diff.found)
    if not (unfinished and published):
        return
    present, kept = {file.name for file in diff.partition.files}, {file.name for file in published.files}
    has_lost_a_file = any(not file.is_gone and file.name in kept - present for file in unfinished.files)
    is_undone = wanted.other_requests(unfinished) and not wanted.other_requests(published)
    if is_undone or (has_lost_a_file and spec.missing_input == "keep"):
        # What the replacement has set aside under these settings is a copy of the published answers.
        own = [one for one in published.set_aside if one.settings == published.settings]
        published.set_aside = own + [
            one for one in unfinished.set_aside if one.settings != published.settings
        ]
        diff.given_up, diff.found = unfinished, replace(diff.found, plan=published)


def _follow(source: Source[Any], spec: JobSpec, wanted: Wanted, diff: PlanDiff, plan: Plan) -> None:
    """The stored answers hold, and the input or the layout may have changed."""
    _keep_unchanged_files(source, spec, diff, plan)
    snapshot, of_the_input = diff.partition.snapshot, list(diff.reasons)
    before, now = plan.selection.selection, spec.selection
    if changes := differences(before, now) + wanted.other_layout(plan):
        diff.start_over(changes)
    if plan.selection.is_a_trial or snapshot:
        diff.missing = []
    if plan.selection.is_a_trial:  # what it has answered is carried over
        return
    if before.get("filters") != now.get("filters"):
        refuse_to_replace(source.storage, spec, diff, changes, "settings_changed")
    # A table's log says that rows were deleted on purpose.
    is_another_table = snapshot and of_the_input and not snapshot.follows(plan.snapshot)
    if is_another_table or not all(file.is_reusable for file in diff.replaced_files()):
        refuse_to_replace(source.storage, spec, diff, diff.reasons, "input_changed")


def _keep_unchanged_files(source: Source[Any], spec: JobSpec, diff: PlanDiff, plan: Plan) -> None:
    present = {file.name: file.info for file in diff.partition.files}
    for file in plan.files:
        info = present.get(file.name)
        if info is None:
            diff.missing.append(file)
        elif file.lacks_shards:
            diff.reasons.append(f"{info.path} is back, and had left the input before all of it was answered")
        elif info.version == file.version or source.fingerprint(info) == file.fingerprint:
            diff.kept.append(
                file.model_copy(update={"path": info.path, "version": info.version, "is_gone": False})
            )
        else:
            diff.reasons.append(f"{info.path} has other content")
    kept = {file.name for file in diff.kept}
    diff.new = diff.arrived = [file for file in diff.partition.files if file.name not in kept]
    if diff.missing and spec.missing_input == "keep" and not diff.partition.snapshot:
        _keep_what_is_published(source.storage, diff, plan)
    else:
        diff.reasons += [f"{file.path} is no longer in the input" for file in diff.missing]
    diff.replaces = bool(diff.reasons)
    if diff.new and not any(file.shards for file in diff.kept):  # files without rows fix no schema
        diff.kept, diff.new = [], diff.partition.files


def _keep_what_is_published(storage: Store, diff: PlanDiff, plan: Plan) -> None:
    done = take_inventory(storage, diff.found.layout, plan).done
    for file in diff.missing:
        published = [shard for shard in file.shards if shard.number in done]
        if is_cut := len(published) < len(file.shards):
            diff.reasons.append(f"{file.path} left the input before all of it was answered")
        diff.kept.append(
            file.model_copy(
                update={"shards": published, "lacks_shards": is_cut or file.lacks_shards, "is_gone": True}
            )
        )
        diff.gone.add(file.path)


def _has_answers(storage: Store, found: OutputState) -> bool:
    if found.plan and found.plan.empty_part and found.claims_to_be_complete:
        return False
    checkpoint_path = found.plan.spec["checkpoint_config"]["path"] if found.plan else None
    return found.has_parts or bool(
        found.fingerprint and Chunks(storage, found.layout.chunks(checkpoint_path)).paths()
    )


def refuse_to_replace(
    storage: Store, spec: JobSpec, diff: PlanDiff, reasons: list[str], code: ErrorCode
) -> None:
    if spec.overwrite or not _has_answers(storage, diff.found):
        return
    cost = "" if diff.answers_still_hold else "Replacing them means paying for every row again."
    folder = diff.found.layout.folder
    text = f"{folder} holds answers that this run would not give. What differs:\n{listed(reasons)}{cost}"
    raise StaleOutputError(text, code=code, folder=folder)


def listed(reasons: list[str]) -> str:
    more = [f"and {len(reasons) - _MAX_SHOWN} more"] if len(reasons) > _MAX_SHOWN else []
    return "".join(f"  {reason}\n" for reason in [*reasons[:_MAX_SHOWN], *more])
