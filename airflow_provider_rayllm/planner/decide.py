"""Holds a partition's input against its stored plan. It reads and writes nothing."""

import itertools
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_rayllm.checkpoint.answers import count_cut_off_unasked
from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import (
    OutputState,
)
from airflow_provider_rayllm.checkpoint.plan import (
    PROMPT_RULES,
    VALUE_RULES,
    Plan,
    PlannedFile,
    SetAside,
    Shard,
    Split,
)
from airflow_provider_rayllm.errors import ErrorCode, StaleOutputError
from airflow_provider_rayllm.io.sources.contract import InputFile, InputPartition, Scan, Source
from airflow_provider_rayllm.planner.fingerprint import differences
from airflow_provider_rayllm.planner.survey import Survey
from airflow_provider_rayllm.planner.value_rules import mended_placeholder, mended_rule, why_outdated
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.step import Step

_MAX_SHOWN = 12


@dataclass
class Decision:
    survey: Survey
    found: OutputState
    step: Step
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

    @property
    def partition(self) -> InputPartition:
        return self.survey.partition

    @property
    def layout(self) -> Layout:
        return self.found.layout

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
        return self.found.plan.files_without(self.kept) if self.found.plan else []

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
        if mended_rule(plan, self.step):
            common = digest(common, VALUE_RULES)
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
                    value_rules=VALUE_RULES,
                )
            )
        return plan

    def retire_names(self, plan: Plan) -> None:
        if old := self.found.plan:
            plan.retired = sorted({*old.retired, *old.part_names()} - plan.part_names())


def decide(survey: Survey, job: Job, wanted: Wanted, follows_the_input: bool = True) -> Decision:
    """Raises `StaleOutputError` where other requests would replace stored answers."""
    if survey.found.plan and not follows_the_input:
        return Decision(survey, survey.found, job.step, kept=survey.found.plan.files)
    decision = Decision(survey, survey.found, job.step, new=survey.partition.files)
    _go_back_if_needed(job, wanted, decision)
    found, plan = decision.found, decision.found.plan
    known = {file.name for file in plan.files} if plan else set()
    decision.arrived = [file for file in survey.partition.files if file.name not in known]
    if job.source.is_a_trial and not (plan and plan.selection.is_a_trial) and survey.has_answers:
        raise StaleOutputError(
            f"{found.layout.folder} holds a full run's answers, which a trial would replace. Give the trial "
            "an output_path of its own, and this one as reuse_from."
        )
    if plan:
        days = job.sink.keep_replaced_days if found.claims_to_be_complete else math.inf
        decision.set_aside = [one for one in plan.set_aside if not one.has_expired(days)]
    if not job.sink.checkpoint_config.resume_from_checkpoint:
        decision.start_over(["resume_from_checkpoint is False"], answers_still_hold=False)
    elif plan is None:
        if found.fingerprint not in (None, wanted.fingerprint):
            decision.start_over(
                ["the settings (the plan that lists them is damaged)"], answers_still_hold=False
            )
            refuse_to_replace(job, decision, decision.reasons, "settings_changed")
    elif changes := wanted.other_requests(plan):
        decision.start_over(changes, answers_still_hold=False)
        refuse_to_replace(job, decision, changes, "settings_changed")
    else:
        _follow(job, wanted, decision, plan)
    return decision


def refuse_outdated_files(job: Job, plan: Plan, folder: str) -> None:
    for why in filter(None, (why_outdated(file, plan, job.step) for file in plan.files if not file.is_gone)):
        text = f"{why}. Run the job itself again, which pays only for new requests."
        raise StaleOutputError(text, code="input_changed", folders=[folder])


def _go_back_if_needed(job: Job, wanted: Wanted, decision: Decision) -> None:
    """To the published files: if the run has their settings again, or keeps rows that only they hold."""
    unfinished, published = decision.found.plan, decision.survey.published
    if not (unfinished and published):
        return
    present, kept = {file.name for file in decision.partition.files}, {file.name for file in published.files}
    has_lost_a_file = any(not file.is_gone and file.name in kept - present for file in unfinished.files)
    is_undone = wanted.other_requests(unfinished) and not wanted.other_requests(published)
    if is_undone or (has_lost_a_file and job.source.missing_input == "keep"):
        # What has been set aside since, under these settings, is mostly a copy. `Reuse` takes the rest.
        own = [one for one in published.set_aside if published.has_the_settings_of(one)]
        others = [one for one in unfinished.set_aside if not published.has_the_settings_of(one)]
        plan = published.model_copy(update={"set_aside": own + others})
        decision.given_up, decision.found = unfinished, replace(decision.found, plan=plan)


def _follow(job: Job, wanted: Wanted, decision: Decision, plan: Plan) -> None:
    """The stored answers hold, and the input or the layout may have changed."""
    _keep_unchanged_files(job, decision, plan)
    snapshot, of_the_input = decision.partition.snapshot, list(decision.reasons)
    before, now = plan.selection.selection, job.source.selection
    is_recut = job.fills_other_contexts_than(plan.contexts)
    changes = differences(before, now) + wanted.other_layout(plan)
    if plan.contexts and job.contexts and plan.contexts != job.contexts:
        changes.append(f"the contexts that chunk cuts for: were {plan.contexts}, are now {job.contexts}")
    if changes:
        decision.start_over(changes)
    elif (state := decision.found.state) and not decision.gone:
        limited = (step.output_column for step in job.steps if step.sampling_params.has_a_chosen_limit)
        if any(count_cut_off_unasked(state.progress.totals.of(name)) for name in limited):
            decision.start_over(["max_tokens is set, so answers that it cuts off are no errors"])
    if plan.selection.is_a_trial or snapshot:
        decision.missing = []
    if plan.selection.is_a_trial:  # what it has answered is carried over
        return
    if is_recut or any(before.get(name) != now.get(name) for name in ("filters", "chunk")):
        refuse_to_replace(job, decision, changes, "settings_changed")
    outdated = [why for file in decision.replaced_files() if (why := why_outdated(file, plan, job.step))]
    if outdated and mended_placeholder(plan, job.step):  # most of its rows may have to be paid for again
        refuse_to_replace(job, decision, outdated, "settings_changed")
    # A table's log says that rows were deleted on purpose.
    is_another_table = snapshot and of_the_input and not snapshot.follows(plan.snapshot)
    if is_another_table or not all(file.is_reusable for file in decision.replaced_files()):
        refuse_to_replace(job, decision, decision.reasons, "input_changed")


def _keep_unchanged_files(job: Job, decision: Decision, plan: Plan) -> None:
    files = decision.partition.files
    present = {file.name: file.info for file in files}
    for file in plan.files:
        info = present.get(file.name)
        if info is None and file.name in decision.partition.replaced:
            decision.reasons.append(decision.partition.replaced[file.name])
        elif info is None:
            decision.missing.append(file)
        elif file.lacks_shards:
            decision.reasons.append(
                f"{info.path} is back, and had left the input before all of it was answered"
            )
        elif why := why_outdated(file, plan, job.step):
            decision.reasons.append(why)
        elif info.version == file.version or decision.survey.contents[file.name] == file.fingerprint:
            decision.kept.append(
                file.model_copy(update={"path": info.path, "version": info.version, "is_gone": False})
            )
        else:
            decision.reasons.append(f"{info.path} has other content")
    kept = {file.name for file in decision.kept}
    decision.new = decision.arrived = [file for file in files if file.name not in kept]
    if job.source.missing_input == "keep" and not decision.partition.snapshot:
        _keep_what_is_published(decision)
    else:
        decision.reasons += [f"{file.path} is no longer in the input" for file in decision.missing]
    decision.replaces = bool(decision.reasons)
    if decision.new and not any(file.shards for file in decision.kept):  # files without rows fix no schema
        decision.kept, decision.new = [], files


def _keep_what_is_published(decision: Decision) -> None:
    for file in decision.missing:
        published = [shard for shard in file.shards if shard.key in decision.survey.done]
        if is_cut := len(published) < len(file.shards):
            decision.reasons.append(f"{file.path} left the input before all of it was answered")
        changes = {"shards": published, "lacks_shards": is_cut or file.lacks_shards, "is_gone": True}
        decision.kept.append(file.model_copy(update=changes))
        decision.gone.add(file.path)


def refuse_to_replace(job: Job, decision: Decision, reasons: list[str], code: ErrorCode) -> None:
    if job.sink.overwrite or not decision.survey.has_answers:
        return
    what = "those columns" if job.has_columns else "every row"
    cost = "" if decision.answers_still_hold else f"Replacing them means paying for {what} again."
    folder = decision.layout.folder
    text = f"{folder} holds answers that this run would not give. What differs:\n{listed(reasons)}{cost}"
    raise StaleOutputError(text, code=code, folders=[folder])


def listed(reasons: list[str]) -> str:
    more = [f"and {len(reasons) - _MAX_SHOWN} more"] if len(reasons) > _MAX_SHOWN else []
    return "".join(f"  {reason}\n" for reason in [*reasons[:_MAX_SHOWN], *more])
