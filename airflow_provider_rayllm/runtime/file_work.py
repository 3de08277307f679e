"""A worker's part in the file job: rows come from a source, and go to chunks and then to the output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import compress

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ROW, have_failed, totals_of, totals_side_by_side
from airflow_provider_rayllm.checkpoint.commit import publish, published_marker
from airflow_provider_rayllm.checkpoint.documents import Marker, Totals
from airflow_provider_rayllm.checkpoint.fence import Fence
from airflow_provider_rayllm.engines.protocol import EngineLimits
from airflow_provider_rayllm.io.media.expected import Expected
from airflow_provider_rayllm.io.sinks.contract import MadeBy, side_by_side
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.io.storage.values import repeated_rows
from airflow_provider_rayllm.planner.file_shard import FileShard
from airflow_provider_rayllm.planner.passes import EngineGroup
from airflow_provider_rayllm.planner.shard_keys import store_keys, void_keys
from airflow_provider_rayllm.planner.shard_rows import ShardRows
from airflow_provider_rayllm.runtime.work import Finished, LoadedShard, RowsMissingError, Saved, Work
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.answers import Outcome, answer_table
from airflow_provider_rayllm.tasks.contract import Asked
from airflow_provider_rayllm.tasks.explode import typed_sample, with_unfit_samples_failed


@dataclass(frozen=True)
class Unpublished:
    """A pass has ended, and the driver is to see what else its shard needs."""

    embedding_size: int | None


class FileWork(Work):
    def __init__(
        self,
        job: Job,
        access: Access,
        media_folders: Sequence[str] = (),
        made_by: str = "",
        group: EngineGroup | None = None,
    ) -> None:
        """Any worker can publish a shard, but it answers only the steps of its ``group``."""
        steps, pool = (group.steps, group.pool) if group else (dict(enumerate(job.steps)), job.pool)
        super().__init__(steps, pool, job.sink.checkpoint_config, access, media_folders)
        self._all_steps, self._made_by = job.steps, MadeBy(job.step.model, made_by)

    def load(self, storage: Store, shard: FileShard) -> LoadedShard:
        stored, file = shard.answers(storage), shard.lasting_name

        def build(rows: ShardRows, keys: list[bytes], expected: dict[int, Expected], row: int) -> Asked:
            if refusal := rows.refusal(row):
                raise refusal
            name = f"{file}/{rows.number_in_the_file(row) - 1}"
            asked = rows.builder.build(
                rows.cells[row], name, rows.is_from_arrow, keys[row], shard.planned.max_tokens
            )
            asked.expected = expected.get(row)
            return asked

        views, builds = shard.read_for(storage, self._all_steps, stored), {}
        for rows in views:
            if rows.waiting:
                raise RowsMissingError(f"The checkpoint of {len(rows.waiting)} row(s) is missing or damaged.")
            keyed = store_keys(storage, self.steps[rows.step], shard, rows, stored, self.media_folders)
            builds[rows.step] = partial(build, rows, *keyed)
        return LoadedShard(
            views[0].table,
            builds,
            [rows.builder.warnings for rows in views],
            views[0].places,
            any(task_of(self.steps[step]).gains_from_order for step in shard.steps),
            shard.file.path,
            [stored.bases(step) for step in shard.steps],
            shard.planned.is_mostly_reused,
        )

    def saved_rows(self, storage: Store, shard: FileShard) -> set[int]:
        stored, steps = shard.answers(storage), shard.steps
        return {
            row * len(steps) + at
            for at, step in enumerate(steps)
            for row in stored.saved(step)[ROW].to_pylist()
        }

    def save(self, storage: Store, finished: list[Finished]) -> list[Saved]:
        def write(shard: FileShard, step: int, outcomes: list[tuple[int, Outcome]]) -> Saved:
            store = shard.store(storage)
            table = answer_table(task_of(self.steps[step]), store.steps[step].schema, outcomes)
            if unfit := {row for row, outcome in outcomes if not outcome.fits_its_key}:
                void_keys(store.of(shard.planned), step, unfit)
            store.of(shard.planned).write(step, table, [outcome.basis for _, outcome in outcomes])
            return Saved(shard.key, totals_of(table), step)

        parts = [(one.shard, *part) for one in finished for part in one.by_step(one.shard.steps)]
        return map_calls(lambda part: write(*part), parts)

    def publish(
        self, storage: Store, shard: FileShard, loaded: LoadedShard | None, limits: EngineLimits | None
    ) -> Marker | Unpublished:
        if shard.is_the_last_pass:
            try:
                return self.publish_the_file(storage, shard, loaded, limits)
            except RowsMissingError:
                if not shard.turn:  # or else they may be of another pass
                    raise
        return Unpublished(limits.embedding_size if limits else None)

    def publish_the_file(
        self,
        storage: Store,
        shard: FileShard,
        loaded: LoadedShard | None = None,
        limits: EngineLimits | None = None,
    ) -> Marker:
        # A worker may have published it and died before it could say so.
        marker = published_marker(storage, shard.layout, shard.planned, shard.is_staged)
        marker = marker or self._write_the_file(storage, shard, loaded, limits)
        if self.checkpoints.cleanup_checkpoint:
            chunks = shard.store(storage).chunks
            for step in range(len(self._all_steps)):
                chunks.drop(chunks.paths(shard.planned.key_of(step)))
        return marker

    def _write_the_file(
        self, storage: Store, shard: FileShard, loaded: LoadedShard | None, limits: EngineLimits | None
    ) -> Marker:
        planned, steps = shard.planned, range(len(self._all_steps))
        stored, fence = shard.store(storage).of(planned), Fence(storage, shard.layout, shard.attempt)
        if missing := max(planned.rows - stored.saved(step).num_rows for step in steps):
            fence.check()  # a newer attempt may have cleaned up
            raise RowsMissingError(f"The checkpoint of {missing} row(s) is missing or damaged.")
        saved = list(map(stored.answers, steps))
        if explosion := shard.plan.explosion:
            at = shard.plan.step_of(explosion.answer)
            schema = self._all_steps[at].answer_json_schema
            saved[at] = with_unfit_samples_failed(explosion, schema, saved[at])
        inputs = loaded or shard.read(storage, self._all_steps[0])
        table, answers, empty_lists = inputs.table, self._answer_columns(shard, saved, limits), []
        totals = totals_side_by_side(saved) if shard.plan.columns else totals_of(saved[0])
        if explosion:
            empty_lists = explosion.empty_lists(answers)
            answers, parents = explosion.apply(answers, partial(typed_sample, schema))
            table = repeated_rows(table, parents)
            explosion.count(answers, parents, totals)
        data = shard.plan.sink.encode(table, answers, self._made_by)
        failed = list(compress(inputs.places, have_failed(saved).to_pylist()))
        not_redone = Totals.sum(
            totals_of(stored.saved(step)) - totals_of(stored.answers(step))
            for step in steps
            if planned.max_tokens
        )
        return publish(
            fence,
            planned,
            shard.plan.part_name(planned),
            data,
            totals,
            failed,
            not_redone.errors,
            empty_lists,
        )

    def _answer_columns(
        self, shard: FileShard, saved: list[pa.Table], limits: EngineLimits | None
    ) -> pa.Table:
        """Of all steps, as they are written."""
        sizes = dict(shard.embedding_sizes)
        if limits:
            sizes |= dict.fromkeys(shard.steps, limits.embedding_size)
        columns = (
            task_of(step).finish(saved[at].select(planned.schema.names), sizes.get(at))
            for at, (step, planned) in enumerate(zip(self._all_steps, shard.plan.steps, strict=True))
        )
        return reduce(side_by_side, columns)
