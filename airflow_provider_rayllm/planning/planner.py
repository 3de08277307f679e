"""Plans a run over files. Every refusal comes before the first write."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.chunks import Chunks
from airflow_provider_rayllm.checkpoint.documents import State
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan, decode_schema, encode_schema
from airflow_provider_rayllm.errors import InputError, StorageError
from airflow_provider_rayllm.planning.deletions import (
    announce_deletions,
    protect_files_without_a_plan,
    protect_kept_answers,
)
from airflow_provider_rayllm.planning.diff import PlanDiff, diff_partition
from airflow_provider_rayllm.planning.earlier_outputs import Output, earlier_outputs
from airflow_provider_rayllm.planning.fingerprint import settings_to_store
from airflow_provider_rayllm.planning.missing_input import moved_partitions, settle_missing_files
from airflow_provider_rayllm.planning.output_table import TableCommits
from airflow_provider_rayllm.planning.overlaps import refuse_repartitioned_input
from airflow_provider_rayllm.planning.preflight import check_columns, may_be_without_a_header
from airflow_provider_rayllm.planning.reuse import Reuse
from airflow_provider_rayllm.planning.selection import fill_the_limit, select_rows
from airflow_provider_rayllm.planning.shard_job import jobs_of
from airflow_provider_rayllm.planning.wanted import Wanted
from airflow_provider_rayllm.planning.work import NextPlan, PartitionWork, already_complete, claim_all
from airflow_provider_rayllm.sources.contract import InputFile, InputPartition, Scan, source_at
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.storage.paths import name_of, normalize, parent_of
from airflow_provider_rayllm.storage.router import map_calls
from airflow_provider_rayllm.storage.store import Store
from airflow_provider_rayllm.tasks.columns import answer_schema, row_sampling_fields
from airflow_provider_rayllm.tasks.placeholders import Placeholders

log = logging.getLogger(__name__)


class Planner:
    def __init__(
        self,
        storage: Store,
        spec: JobSpec,
        settings: dict[str, Any],
        adapters: dict[str, str],
        origin: dict[str, str],
    ) -> None:
        """``adapters`` are the fingerprints of what ``lora_config.root`` holds."""
        self._wanted, self._stored_spec = Wanted(settings, adapters), spec.as_stored()
        self._listed_inputs = {normalize(path): path for path in spec.input_paths}
        self._storage, self._spec, self._origin = storage, spec, origin
        self._source = source_at(storage, spec.input_paths, spec.input_options)
        self._scans: dict[str, tuple[Scan[Any], str]] = {}
        self._body_fields = set[str]()
        self._looked_up: str | None = None

    def plan(
        self, partitions: list[InputPartition], on_new_input: Callable[[int], None] = lambda size: None
    ) -> list[PartitionWork]:
        """``on_new_input`` hears how many bytes are sure to need an engine, before they are scanned."""
        return claim_all(self._storage, lambda: self.draft(partitions, on_new_input))

    def draft(
        self, partitions: list[InputPartition], on_new_input: Callable[[int], None] = lambda size: None
    ) -> list[NextPlan | PartitionWork]:
        """Claims nothing."""
        compare = partial(diff_partition, self._source, self._spec, self._wanted)
        diffs = map_calls(compare, partitions)
        output = normalize(self._spec.output_path)
        refuse_repartitioned_input(self._storage, output, [diff.found for diff in diffs])
        for partition, moved_to in moved_partitions(self._source, self._spec, diffs):
            diffs.append(replace(compare(partition), moved_to=moved_to))
        fill_the_limit(self._spec, diffs)
        earlier = self._earlier_outputs(diffs)
        if not self._scans:
            may_need_few = (
                earlier or self._spec.leaves_out_rows or any(one.may_have_answers_to_offer for one in diffs)
            )
            on_new_input(0 if may_need_few else sum(file.info.size for diff in diffs for file in diff.new))
        self._scan(diffs)
        for diff in diffs:
            self._check_late_files(diff)
        self._scan(diffs)  # for those that start over
        if any(diff.missing for diff in diffs):
            plan_of = partial(self._plan_of, common_schema=self._common_schema(diffs))
            settle_missing_files(self._storage, self._spec, diffs, plan_of)
        settings = None if self._spec.is_a_trial else self._spec.output_table
        table = TableCommits(self._storage, settings) if settings else None
        found = map_calls(partial(self._draft_of, self._common_schema(diffs), table), diffs)
        plans = [
            (diff, one.plan) for diff, one in zip(diffs, found, strict=True) if isinstance(one, NextPlan)
        ]
        if table:
            table.prepare([(diff.found.layout, plan) for diff, plan in plans])
        reuse = self._fill(diffs, plans, earlier)
        return map_calls(lambda pair: self._with_set_aside(reuse, *pair), zip(diffs, found, strict=True))

    def _earlier_outputs(self, diffs: list[PlanDiff]) -> list[Output]:
        needs_answers = any(diff.new or diff.has_unanswered_shards for diff in diffs)
        if not (self._spec.checkpoint_config.resume_from_checkpoint and needs_answers):
            return []
        own = {diff.found.layout for diff in diffs}
        earlier, mark = earlier_outputs(self._storage, self._spec, own, self._wanted.other_requests)
        self._looked_up = mark if earlier else None
        for diff in diffs if earlier else ():
            is_news = diff.found.plan and diff.found.plan.looked_up != mark
            if is_news and diff.has_unanswered_shards and not diff.gone:
                diff.start_over([])  # so that those are looked up too
        return earlier

    def _fill(
        self, diffs: list[PlanDiff], plans: list[tuple[PlanDiff, Plan]], earlier: list[Output]
    ) -> Reuse:
        """Settle the new shards' rows, and give them the answers that exist."""
        storage, spec = self._storage, self._spec
        if spec.leaves_out_rows:
            select_rows(storage, spec, plans, sum(diff.rows_kept for diff in diffs))
        for diff, plan in plans:
            diff.retire_names(plan)
            protect_files_without_a_plan(storage, spec, diff, plan)
            if spec.missing_input == "keep" and not diff.partition.snapshot:
                protect_kept_answers(storage, diff)
        reuse = Reuse(storage, spec, self._wanted, diffs)
        jobs = [
            job for diff, plan in plans for job in jobs_of(plan, diff.found.layout, diff.new_files_of(plan))
        ]
        reuse.carry_over(jobs, earlier)
        map_calls(lambda one: announce_deletions(storage, one, reuse.rows_from[one.found.layout]), diffs)
        return reuse

    def _with_set_aside(
        self, reuse: Reuse, diff: PlanDiff, draft: NextPlan | PartitionWork
    ) -> NextPlan | PartitionWork:
        layout = diff.found.layout
        if isinstance(draft, PartitionWork):
            # A retry goes by the stored paths and settings, and would delete what this run keeps.
            starts_to_keep = self._spec.missing_input == "keep" != draft.plan.spec.get("missing_input")
            if not (
                starts_to_keep or diff.has_news_of_kept_files or reuse.set_aside[layout] != diff.set_aside
            ):
                chunks = Chunks.set_aside(self._storage, layout)
                for expired in (one for one in draft.plan.set_aside if one not in diff.set_aside):
                    chunks.drop(chunks.paths(expired.key))
                return draft
            given = ("missing_input", "keep_replaced_days")
            spec = draft.plan.spec | {name: self._stored_spec[name] for name in given}
            spec["input_path"] = self._own_input_path(diff.partition)
            plan = draft.plan.model_copy(update={"spec": spec, "files": diff.kept})
            draft = NextPlan(draft.name, diff.found, plan, replaces=False, stays_complete=draft)
        draft.plan.set_aside = reuse.set_aside[layout]
        return replace(draft, reused=reuse.rows_in[layout])

    def _scan(self, diffs: list[PlanDiff]) -> None:
        spec, source = self._spec, self._source

        def scan(file: InputFile) -> None:
            found = source.scan(file.info, spec.input_options, spec.rows_per_shard, spec.needed_columns)
            self._scans[file.info.path] = found, source.fingerprint(file.info)
            self._body_fields.update(found.body_fields)

        map_calls(scan, (file for diff in diffs for file in diff.new if file.info.path not in self._scans))

    def _check_late_files(self, diff: PlanDiff) -> None:
        if not (diff.kept and diff.found.plan):
            return
        scans = {file.info.path: self._scans[file.info.path][0] for file in diff.new}
        if not self._all_fit(scans, decode_schema(diff.found.plan.input_schema), [diff]):
            diff.start_over(["a file does not fit the output's columns"])

    def _all_fit(self, scans: dict[str, Scan[Any]], schema: pa.Schema, diffs: list[PlanDiff]) -> bool:
        """``False`` for an edited file, and with ``overwrite``. A new one that does not fit is refused."""
        known, fit = {file.path for diff in diffs if diff.found.plan for file in diff.found.plan.files}, True
        for path, scan in scans.items():
            try:
                self._source.check_fits(path, scan, schema)
            except InputError:
                if not (self._spec.overwrite or path in known):
                    raise
                fit = False
        return fit

    def _common_schema(self, diffs: list[PlanDiff]) -> pa.Schema:
        """One schema for the partitions that have none yet: that of the others, if there are any."""
        paths = [file.info.path for diff in diffs if not diff.kept for file in diff.new]
        if not paths:
            return pa.schema([])
        scans = {path: self._scans[path][0] for path in paths}
        planned = [diff.found.plan for diff in diffs if diff.kept and diff.found.plan]
        example = next((plan for plan in reversed(planned) if plan.rows), None)
        if example:
            schema = decode_schema(example.input_schema)
            if self._all_fit(scans, schema, diffs):
                return schema
            for diff in diffs:
                diff.start_over(["a new partition does not fit the output's columns"])
            self._scan(diffs)
            return self._common_schema(diffs)
        if (neighbour := self._neighbouring_plan()) and neighbour.rows:
            theirs = decode_schema(neighbour.input_schema)
            if (schema := self._source.schema(scans, theirs)) != theirs:
                changed = ", ".join(field.name for field in schema if field not in list(theirs))
                log.warning("This partition's schema differs from the ones beside it in: %s.", changed)
            return schema
        return self._source.schema(scans)

    def _neighbouring_plan(self) -> Plan | None:
        """A daily run sees one partition, yet its files are read together with those of other days."""
        output = normalize(self._spec.output_path)
        key, is_partition, _ = name_of(output).partition("=")
        if not is_partition or not self._spec.checkpoint_config.resume_from_checkpoint:
            return None
        with suppress(StorageError):  # the job may have rights to its own folder only
            folders = self._storage.list_folder(parent_of(output)).folders
            others = [
                folder for folder in folders if name_of(folder).startswith(f"{key}=") and folder != output
            ]
            for layout in map(Layout, reversed(others[-3:])):
                state = State.load(self._storage, layout.state)
                if state and state.fingerprint == self._wanted.fingerprint:
                    return Plan.load(self._storage, layout.plan(state.plan))
        return None

    def _plan_of(self, diff: PlanDiff, common_schema: pa.Schema) -> Plan:
        old = diff.found.plan if diff.kept else None
        answers = answer_schema(self._spec, row_sampling_fields(self._spec, common_schema, self._body_fields))
        function = self._spec.row_function
        plan = Plan(
            settings=settings_to_store(
                diff.found.plan.settings if diff.found.plan else None, self._wanted.settings
            ),
            spec={**self._stored_spec, "input_path": self._own_input_path(diff.partition)},
            origin=self._origin | ({"row_function": function.name} if function else {}),
            adapters={**(old.adapters if old else {}), **self._wanted.adapters},
            partition_values=diff.partition.values,
            input_schema=old.input_schema if old else encode_schema(common_schema),
            answer_schema=old.answer_schema if old else encode_schema(answers),
            files=[],
            moved_to=diff.moved_to,
            looked_up=self._looked_up,
            snapshot=diff.partition.snapshot,
        )
        plan = diff.add_new_files(plan, self._source, self._scans)
        # A file of one line and no header passes for a header without rows.
        if not old and (plan.rows or (common_schema.names and may_be_without_a_header(diff.partition))):
            check_columns(self._spec, common_schema.names, diff.partition)
            Placeholders(self._spec, plan.input_columns).check_fields(common_schema)
        return plan

    def _own_input_path(self, partition: InputPartition) -> str | list[str]:
        """Of a long list, each plan keeps only the entries that gave its files."""
        if isinstance(self._spec.input_path, str):
            return self._spec.input_path
        steps = [file.info.path.split("/") for file in partition.files]
        around = dict.fromkeys(
            "/".join(parts[:depth]) for parts in steps for depth in range(1, len(parts) + 1)
        )
        return [
            self._listed_inputs[path] for path in around if path in self._listed_inputs
        ] or self._spec.input_path

    def _draft_of(
        self, common_schema: pa.Schema, table: TableCommits | None, diff: PlanDiff
    ) -> NextPlan | PartitionWork:
        name, found = diff.partition.name, diff.found
        if (
            not (diff.new or diff.replaces)
            and (complete := already_complete(self._storage, name, found, self._spec.max_failed_rows))
            and (table is None or table.holds(found.layout, complete.plan, complete.done))
        ):
            return complete
        return NextPlan(name, found, self._plan_of(diff, common_schema), diff.replaces)
