"""Plans a run or a retry: it surveys each partition, decides, and drafts the next plan.

Every refusal comes before the first write, other than that of parsed documents.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answer_store import AnswerStore
from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan, decode_schema, encode_schema
from airflow_provider_rayllm.checkpoint.table.commits import TableCommits, open_commits
from airflow_provider_rayllm.io.sources.contract import InputPartition, source_at
from airflow_provider_rayllm.io.storage.paths import normalize
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.baselines import BaselineReader
from airflow_provider_rayllm.planner.decide import Decision, decide, refuse_outdated_files
from airflow_provider_rayllm.planner.deletions import (
    announce_deletions,
    protect_files_without_a_plan,
    protect_kept_answers,
)
from airflow_provider_rayllm.planner.documents.bundling import Bundling, Spread
from airflow_provider_rayllm.planner.earlier_outputs import Output, earlier_outputs
from airflow_provider_rayllm.planner.file_shard import shards_of
from airflow_provider_rayllm.planner.labels import require_labels
from airflow_provider_rayllm.planner.missing_input import moved_partitions, settle_missing_files
from airflow_provider_rayllm.planner.overlaps import refuse_repartitioned_input
from airflow_provider_rayllm.planner.pieces.cutter import Cutter
from airflow_provider_rayllm.planner.pieces.shards import Pieces
from airflow_provider_rayllm.planner.preflight import check_columns, check_fields, may_be_without_a_header
from airflow_provider_rayllm.planner.redo import Retry
from airflow_provider_rayllm.planner.refusals import refusing_together
from airflow_provider_rayllm.planner.reuse import Reuse
from airflow_provider_rayllm.planner.scans import Scans
from airflow_provider_rayllm.planner.selection import fill_the_limit, select_rows
from airflow_provider_rayllm.planner.survey import survey
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.planner.work import NextPlan, PartitionWork, already_complete, claim_all
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.request import FUNCTION_OF
from airflow_provider_rayllm.tasks.columns import answer_schema, earlier_answers, row_sampling_fields
from airflow_provider_rayllm.tasks.explode import explosion_of

Draft = NextPlan | PartitionWork
_GUESSED_ROW_BYTES = 1000


class Planner:
    def __init__(
        self,
        storage: Store,
        job: Job,
        wanted: Wanted,
        origin: dict[str, str],
        retry: Retry | None = None,
        spread: Spread | None = None,
        cutter: Cutter | None = None,
    ) -> None:
        """Only a job on documents needs ``spread``, and only one with ``chunk`` a ``cutter``."""
        self._spread = spread
        self._storage, self._job, self._wanted, self._origin, self._retry = (
            storage,
            job,
            wanted,
            origin,
            retry,
        )
        self._stored = retry.stored if retry else job.stored()
        self._listed_inputs = {normalize(path): path for path in job.source.input_paths}
        self._follows_the_input = retry is None or retry.follows_the_input
        self._baselines = retry.baselines if retry else BaselineReader(storage)
        self._looked_up: str | None = None
        self._pieces = Pieces(storage, job, cutter) if cutter and job.source.chunk else None
        if self._follows_the_input:  # otherwise the input may be gone
            source = source_at(storage, job.source.input_paths, job.source.input_options)
            self._scans = Scans(source, job, wanted)

    def plan(
        self, partitions: list[InputPartition], on_new_rows: Callable[[int], None] = lambda rows: None
    ) -> list[PartitionWork]:
        """``on_new_rows`` hears a guess of how many rows need an engine, as soon as one is sure to."""
        return claim_all(self._storage, lambda: self.draft(partitions, on_new_rows))

    def draft(
        self, partitions: list[InputPartition], on_new_rows: Callable[[int], None] = lambda rows: None
    ) -> list[Draft]:
        """Claims nothing."""
        if self._follows_the_input and self._job.source.input_options.reads_whole_files:
            partitions = self._bundled(partitions, on_new_rows)
        decisions, earlier, schema = refusing_together(self._decide, partitions), [], pa.schema([])
        if self._follows_the_input:
            earlier = self._settle_the_input(decisions, on_new_rows)
            schema = self._scans.common_schema(decisions)
        table = self._open_the_table()
        drafts = map_calls(partial(self._draft_of, schema, table), decisions)
        plans = [
            (one, new.plan) for one, new in zip(decisions, drafts, strict=True) if isinstance(new, NextPlan)
        ]
        if self._retry and plans:
            self._retry.refuse_other_answers()
        if self._pieces and self._follows_the_input:
            self._pieces.cut(plans, sum(one.rows_kept for one in decisions))
        if table and self._follows_the_input:  # in a retry, one partition holds back no other
            planned = [(one.layout, plan, self._input_rows(one, plan)) for one, plan in plans]
            table.prepare(planned, self._wanted.vector_sizes)
        if self._follows_the_input:
            reuse = self._fill(decisions, plans, earlier, on_new_rows)
            drafts = map_calls(
                lambda pair: self._with_set_aside(reuse, *pair), zip(decisions, drafts, strict=True)
            )
        return [self._retry.applied_to(self._storage, one) for one in drafts] if self._retry else drafts

    def _bundled(
        self, listed: list[InputPartition], on_new_rows: Callable[[int], None]
    ) -> list[InputPartition]:
        assert self._spread
        # Other settings are refused before anything is parsed.
        outputs = refusing_together(self._decide, [replace(one, files=[]) for one in listed])
        retry = self._retry.spec if self._retry else None

        def on_new_documents(rows: int) -> None:
            on_new_rows(rows)
            if self._pieces:
                self._pieces.prepare()

        bundling = Bundling(self._storage, self._job, self._spread, retry)
        return bundling.bundled(listed, outputs, on_new_documents)

    def _decide(self, partition: InputPartition) -> Decision:
        found = survey(self._storage, self._job, partition, lambda file: self._scans.source.fingerprint(file))
        return decide(found, self._job, self._wanted, self._follows_the_input)

    def _open_the_table(self) -> TableCommits | None:
        if self._job.source.is_a_trial or not (settings := self._job.sink.output_table):
            return None
        return (self._retry.open_table if self._retry else open_commits)(self._storage, settings)

    def _input_rows(self, decision: Decision, plan: Plan) -> Iterator[pa.Table]:
        for shard in shards_of(plan, decision.layout, (file for file in plan.files if not file.is_gone)):
            yield shard.read(self._storage, self._job.step).table

    def _settle_the_input(
        self, decisions: list[Decision], on_new_rows: Callable[[int], None]
    ) -> list[Output]:
        """What only all partitions together, or the new files' content, can tell."""
        job, scans = self._job, self._scans
        refuse_repartitioned_input(
            self._storage, normalize(job.sink.output_path), [one.found for one in decisions]
        )
        by_name = {one.partition.name: one for one in decisions}
        for partition, moved_to in moved_partitions(scans.source, job, decisions):
            if (decision := by_name.get(partition.name)) is None:
                decisions.append(decision := self._decide(partition))
            decision.moved_to = moved_to
        fill_the_limit(job.source, decisions)
        earlier = self._earlier_outputs(decisions)
        if not scans.of_path:
            may_need_few = (
                earlier
                or job.source.leaves_out_rows
                or (job.has_columns and any(one.found.plan for one in decisions))
                or any(one.may_have_answers_to_offer for one in decisions)
            )
            if not may_need_few and (size := sum(file.info.size for one in decisions for file in one.new)):
                on_new_rows(size // _GUESSED_ROW_BYTES)
        if self._pieces and any(one.new for one in decisions):
            self._pieces.prepare()
        scans.read(decisions)
        if any(one.missing for one in decisions):
            plan_of = partial(self._plan_with_its_rows, common_schema=scans.common_schema(decisions))
            settle_missing_files(self._storage, job, decisions, plan_of)
        return earlier

    def _plan_with_its_rows(self, decision: Decision, common_schema: pa.Schema) -> Plan:
        plan = self._plan_of(decision, common_schema)
        if self._pieces:
            self._pieces.cut([(decision, plan)])
        return plan

    def _earlier_outputs(self, decisions: list[Decision]) -> list[Output]:
        needs_answers = any(one.new or one.has_unanswered_shards for one in decisions)
        if not (self._job.sink.checkpoint_config.resume_from_checkpoint and needs_answers):
            return []
        own = {one.layout for one in decisions}
        earlier, mark = earlier_outputs(self._storage, self._job.sink, own, self._wanted.why_no_answer_holds)
        self._looked_up = mark if earlier else None
        for one in decisions if earlier else ():
            is_news = one.found.plan and one.found.plan.looked_up != mark
            if is_news and one.has_unanswered_shards and not one.gone:
                one.start_over([])  # so that those are looked up too
        return earlier

    def _draft_of(self, common_schema: pa.Schema, table: TableCommits | None, decision: Decision) -> Draft:
        name, found = decision.partition.name, decision.found
        is_unchanged = not (decision.new or decision.replaces)
        if (
            is_unchanged
            and (complete := already_complete(self._storage, name, found, self._job.sink.max_failed_rows))
            and not (self._retry and any(map(self._retry.has_rows_to_redo, complete.done.values())))
            and self._is_reviewed(found.layout, complete)
            and (table is None or table.holds(found.layout, complete.plan, complete.done))
        ):
            return complete
        if self._follows_the_input or not found.plan:
            plan = self._plan_of(decision, common_schema)
        else:
            refuse_outdated_files(self._job, found.plan, found.layout.folder)
            plan = found.plan.model_copy(update={"spec": self._stored})
        only = self._retry.only if self._retry and is_unchanged else None
        if is_unchanged and found.plan:
            plan.accepted_failures = found.plan.accepted_failures
        baselines = self._baselines.read_for(PartitionFiles(found.layout, plan, {}))
        return NextPlan(name, found, plan, decision.replaces, only, baselines=baselines)

    def _is_reviewed(self, layout: Layout, complete: PartitionWork) -> bool:
        """Whether its stored verdict is on these checks, these files and these baselines."""
        before, now, review = complete.plan.spec, self._stored, complete.review
        if (before.checks, before.publish) != (now.checks, now.publish):
            return False
        if not now.is_gated:
            return True
        files = PartitionFiles(layout, complete.plan, complete.done)
        if review is None or review.files != files.mark:
            return False
        return bool(self._retry) or review.baselines == self._baselines.mark_for(files)

    def _plan_of(self, decision: Decision, common_schema: pa.Schema) -> Plan:
        job, stored, partition = self._job, decision.found.plan, decision.partition
        old = stored if decision.kept else None
        answers = pa.schema(
            field
            for step in job.steps
            for field in answer_schema(
                step, row_sampling_fields(step, common_schema, self._scans.body_fields)
            )
        )
        uses = zip(job.steps, earlier_answers(job.steps), strict=True) if job.has_columns else ()
        plan = Plan(
            settings=self._wanted.settings_to_store(stored),
            spec=self._stored.model_copy(update={"input_path": self._own_input_path(partition)}),
            origin=self._origin | _names_of_functions(job),
            adapters={**(old.adapters if old else {}), **self._wanted.adapters},
            partition_values=partition.values,
            input_schema=old.input_schema if old else encode_schema(common_schema),
            answer_schema=old.answer_schema if old else encode_schema(answers),
            named_columns=job.step.row_function.named(common_schema.names) if job.step.row_function else [],
            columns={step.output_column: used for step, used in uses},
            files=[],
            moved_to=decision.moved_to,
            looked_up=self._looked_up,
            snapshot=partition.snapshot,
            contexts=job.contexts,
        )
        # An input without columns cannot show that its rows set n.
        may_set_n = any(step.sampling_column for step in job.steps) and not (old or common_schema.names)
        if job.source.explode and not may_set_n:
            plan.explosion = explosion_of(job.steps, decode_schema(plan.answer_schema))
        plan = decision.add_new_files(plan, self._scans.source, self._scans.of_path)
        # A file of one line and no header passes for a header without rows.
        if not old and (plan.rows or (common_schema.names and may_be_without_a_header(partition))):
            check_columns(self._job, common_schema.names, partition)
            check_fields(job, plan)
        return plan

    def _own_input_path(self, partition: InputPartition) -> str | list[str]:
        """Of a long list, each plan keeps only the entries that gave its files."""
        if isinstance(given := self._job.source.input_path, str) or partition.root is not None:
            return given
        steps = [file.info.path.split("/") for file in partition.files]
        around = dict.fromkeys(
            "/".join(parts[:depth]) for parts in steps for depth in range(1, len(parts) + 1)
        )
        return [self._listed_inputs[path] for path in around if path in self._listed_inputs] or given

    def _fill(
        self,
        decisions: list[Decision],
        plans: list[tuple[Decision, Plan]],
        earlier: list[Output],
        on_new_rows: Callable[[int], None],
    ) -> Reuse:
        """Settle the new shards' rows, and give them the answers that exist."""
        storage, job = self._storage, self._job
        if job.source.leaves_out_rows and not self._pieces:
            select_rows(storage, job, plans, sum(one.rows_kept for one in decisions))
        require_labels(storage, job, [PartitionFiles(one.layout, plan, {}) for one, plan in plans])
        for one, plan in plans:
            one.retire_names(plan)
            protect_files_without_a_plan(storage, job, one, plan)
            if job.source.missing_input == "keep" and not one.partition.snapshot:
                protect_kept_answers(one)
        reuse = Reuse(storage, job, self._wanted, decisions)
        reuse.carry_over(plans, earlier, on_new_rows)
        map_calls(lambda one: announce_deletions(storage, one, reuse.rows_from[one.layout]), decisions)
        return reuse

    def _with_set_aside(self, reuse: Reuse, decision: Decision, draft: Draft) -> Draft:
        layout, stored = decision.layout, self._stored
        if isinstance(draft, PartitionWork):
            # A retry goes by the stored paths and settings, and would delete what this run keeps.
            starts_to_keep = stored.missing_input == "keep" != draft.plan.spec.missing_input
            has_news = decision.has_news_of_kept_files or reuse.set_aside[layout] != decision.set_aside
            if not (starts_to_keep or has_news):
                replaced = AnswerStore(self._storage, layout, draft.plan).replaced
                for expired in (one for one in draft.plan.set_aside if one not in decision.set_aside):
                    replaced.drop(replaced.paths(expired.key))
                return draft
            news = stored.model_dump(include={"missing_input", "keep_replaced_days"})
            spec = draft.plan.spec.model_copy(
                update=news | {"input_path": self._own_input_path(decision.partition)}
            )
            plan = draft.plan.model_copy(update={"spec": spec, "files": decision.kept})
            draft = NextPlan(draft.name, decision.found, plan, replaces=False, stays_complete=draft)
        draft.plan.set_aside = reuse.set_aside[layout]
        return replace(draft, reused=reuse.rows_in[layout])


def _names_of_functions(job: Job) -> dict[str, str]:
    return {
        FUNCTION_OF + step.output_column if job.has_columns else "row_function": step.row_function.name
        for step in job.steps
        if step.row_function
    }
