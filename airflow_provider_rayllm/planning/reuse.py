"""Carries stored answers over to the shards of a new plan, before the claim removes anything.

They are written as the new shards' chunks, so the job resumes from them as from any other.
"""

import logging
import uuid
from collections import Counter
from collections.abc import Callable, Iterator

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import as_saved
from airflow_provider_rayllm.checkpoint.chunks import Chunks
from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import read_output_state
from airflow_provider_rayllm.checkpoint.plan import Plan, decode_schema
from airflow_provider_rayllm.checkpoint.requests import write_requests
from airflow_provider_rayllm.errors import ConfigError, StaleOutputError
from airflow_provider_rayllm.planning.answer_index import AnswerIndex
from airflow_provider_rayllm.planning.diff import PlanDiff
from airflow_provider_rayllm.planning.shard_job import SelectedRow, ShardJob, in_batches, jobs_of
from airflow_provider_rayllm.planning.stored_answers import REQUEST, good_answers
from airflow_provider_rayllm.planning.work import chunks_of
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.status.partitions import checkpointed_folders
from airflow_provider_rayllm.storage.paths import join, normalize
from airflow_provider_rayllm.storage.router import map_calls
from airflow_provider_rayllm.storage.store import Store

log = logging.getLogger(__name__)

Output = tuple[Layout, Plan]


def earlier_outputs(
    storage: Store, spec: JobSpec, own: set[Layout], changes: Callable[[Plan], list[str]]
) -> tuple[list[Output], str]:
    """The partitions under ``reuse_from`` that have this job's settings, and a mark for how far they are."""
    usable: dict[Layout, Plan] = {}
    complete = set[Layout]()
    for path in map(normalize, spec.reuse_paths):
        layouts = [Layout(join(path, name)) for name in checkpointed_folders(storage, path)]
        if not layouts and (storage.stat(path) or storage.list_folder(path).files):
            raise ConfigError(
                f"reuse_from: no job has written {path}. Give the output_path of an earlier job."
            )
        states = map_calls(
            lambda one: read_output_state(storage, one), [one for one in layouts if one not in own]
        )
        plans = {state.layout: state.plan for state in states if state.plan}
        other = {layout: found for layout, plan in plans.items() if (found := changes(plan))}
        if not plans:
            log.info("reuse_from: there is no earlier output at %s yet.", path)
        for layout, found in list(other.items())[:1]:
            text = (
                f"reuse_from: the answers in {layout.folder} have other settings, and do not count. "
                "What differs:\n" + "".join(f"  {change}\n" for change in found)
            )
            if len(other) == len(plans) and not spec.overwrite:
                raise StaleOutputError(f"{text}To pay for new answers, set overwrite=True or drop that path.")
            log.warning("%sThat holds for %d of its %d partition(s).", text, len(other), len(plans))
        usable |= {layout: plan for layout, plan in plans.items() if layout not in other}
        complete |= {state.layout for state in states if state.claims_to_be_complete}
    return list(usable.items()), digest(sorted((one.folder, one in complete) for one in usable))


class Reuse:
    def __init__(self, storage: Store, spec: JobSpec, plans: list[tuple[PlanDiff, Plan]]) -> None:
        self._storage, self._spec, self._plans = storage, spec, plans
        self.rows_in, self.rows_from = Counter[Layout](), Counter[str | None]()
        """How many answers each partition got, and how many of its own were used."""

    def carry_over(self, earlier: list[Output]) -> None:
        jobs = [
            job
            for diff, plan in self._plans
            for job in jobs_of(plan, diff.found.layout, diff.new_files_of(plan))
        ]
        offering = [diff for diff, _ in self._plans if diff.has_answers_to_offer]
        # With no new rows, the answers that leave are still set aside.
        if not ((jobs and (earlier or offering)) or any(diff.replaces for diff in offering)):
            return
        with AnswerIndex() as index:
            for owner, requests, answers in self._offered(earlier):
                index.add(owner, requests, answers)
            index.seal()
            for batch in in_batches(jobs):
                rows_of = map_calls(lambda job: job.read(self._storage, self._spec).rows, batch)
                map_calls(
                    self._write, [self._take(index, *pair) for pair in zip(batch, rows_of, strict=True)]
                )
            self._set_aside(index)

    def _offered(self, earlier: list[Output]) -> Iterator[tuple[str | None, list[bytes], pa.Table]]:
        """The output's own come first. Only they have an owner, since only they are about to go."""
        own = [
            (diff.found.layout.folder, diff.found.layout, diff.found.plan, diff.replaced_files())
            for diff, _ in self._plans
            if diff.has_answers_to_offer and diff.found.plan
        ]
        offers = [*own, *((None, layout, plan, plan.files) for layout, plan in earlier)]
        if old := sum(not file.is_reusable for *_, files in offers for file in files):
            log.warning(
                "The answers to %d file(s) are not reused: the first release sent other prompts.", old
            )
        for owner, layout, plan, files in offers:
            for answers in good_answers(self._storage, layout, plan, files, self._spec):
                yield owner, *answers

    def _take(
        self, index: AnswerIndex, job: ShardJob, rows: list[SelectedRow]
    ) -> tuple[ShardJob, list[bytes], pa.Table]:
        found = {number: answer for number, row in enumerate(rows) if (answer := index.take(row.key))}
        self.rows_in[job.layout] += len(found)
        self.rows_from.update(owner for owner, _ in found.values())
        answers = pa.Table.from_pylist(
            [cells for _, cells in found.values()], decode_schema(job.answer_schema)
        )
        return job, [row.key for row in rows], as_saved(answers, list(found))

    def _write(self, taken: tuple[ShardJob, list[bytes], pa.Table]) -> None:
        job, requests, saved = taken
        if saved.num_rows:
            write_requests(self._storage, job.layout, job.key, requests)
            Chunks(self._storage, job.chunk_folder).write(job.key, saved)

    def _set_aside(self, index: AnswerIndex) -> None:
        """If the job is stopped and the input changes back, these are still there."""
        by_owner = {diff.found.layout.folder: (diff, plan) for diff, plan in self._plans}
        for diff, plan in self._plans:
            plan.spare = uuid.uuid4().hex if diff.has_answers_to_offer else None
        for owner, requests, rows in index.unused():
            diff, plan = by_owner[owner]
            assert plan.spare
            assert diff.found.plan
            answers = pa.Table.from_pylist(rows, decode_schema(diff.found.plan.answer_schema))
            chunks = chunks_of(self._storage, diff.found, plan)
            chunks.write(plan.spare, answers.append_column(REQUEST, pa.array(requests, pa.binary())))
