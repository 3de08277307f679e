"""A worker's part in the file job: rows come from a source, and go to chunks and then to the output."""

import json
from collections.abc import Sequence
from itertools import compress

from airflow_provider_rayllm.checkpoint.answers import ROW, totals_of, with_earlier_answers
from airflow_provider_rayllm.checkpoint.commit import publish, published_marker
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.fence import Fence
from airflow_provider_rayllm.engines.protocol import EngineLimits
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.sinks.contract import MadeBy
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.file_shard import FileShard
from airflow_provider_rayllm.planner.shard_keys import keys_of, keys_to_store
from airflow_provider_rayllm.runtime.work import Finished, LoadedShard, RowsMissingError, Saved, Work
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.answers import answer_table
from airflow_provider_rayllm.tasks.contract import Asked


class FileWork(Work):
    def __init__(
        self, job: Job, access: Access, image_folders: Sequence[str] = (), made_by: str = ""
    ) -> None:
        super().__init__(job.step, job.pool, job.sink.checkpoint_config, access, image_folders)
        self._made_by = MadeBy(job.step.model, made_by)

    def load(self, storage: Store, shard: FileShard) -> LoadedShard:
        rows = shard.read(storage, self.step)
        found, builder, max_tokens = keys_of(rows), rows.builder, shard.planned.max_tokens
        stored = keys_to_store(storage, self.step, shard, found, self.image_folders)
        shard.store(storage).write_keys(shard.planned, stored)
        file = f"{json.dumps(shard.plan.partition_values, sort_keys=True)}/{shard.file.name}"

        def build(row: int) -> Asked:
            if row in rows.errors:
                raise RowError(rows.errors[row])
            name = f"{file}/{rows.places[row][0] - 1}"
            return builder.build(rows.cells[row], name, rows.is_from_arrow, found.keys[row], max_tokens)

        reorders, needs_few = task_of(self.step).gains_from_order, shard.planned.is_mostly_reused
        return LoadedShard(
            rows.table, build, builder.warnings, rows.places, reorders, shard.file.path, needs_few
        )

    def saved_rows(self, storage: Store, shard: FileShard) -> set[int]:
        return set(shard.store(storage).saved(shard.key)[ROW].to_pylist())

    def save(self, storage: Store, finished: list[Finished]) -> list[Saved]:
        def write(one: Finished) -> Saved:
            store = one.shard.store(storage)
            table = answer_table(task_of(self.step), store.schema, one.outcomes)
            store.chunks.write(one.shard.key, table)
            return Saved(one.shard.key, totals_of(table))

        return map_calls(write, finished)

    def publish(
        self, storage: Store, shard: FileShard, loaded: LoadedShard | None, limits: EngineLimits | None
    ) -> Marker:
        planned, store, fence = (
            shard.planned,
            shard.store(storage),
            Fence(storage, shard.layout, shard.attempt),
        )
        # A worker may have published it and died before it could say so.
        marker = published_marker(storage, shard.layout, planned, shard.is_staged)
        if marker is None:
            saved = store.saved(shard.key)
            if missing := planned.rows - saved.num_rows:
                fence.check()  # a newer attempt may have cleaned up
                raise RowsMissingError(f"The checkpoint of {missing} row(s) is missing or damaged.")
            totals = with_errors = totals_of(saved)
            if planned.max_tokens and with_errors.failed:
                saved = with_earlier_answers(saved, store.saved(planned.cut_off_key))
                totals = totals_of(saved)
            answers, inputs = saved.select(store.schema.names), loaded or shard.read(storage, self.step)
            finished = task_of(self.step).finish(
                answers, lambda: limits.embedding_size if limits else len(answers[0].drop_null()[0])
            )
            data = shard.plan.sink.encode(inputs.table, finished, self._made_by)
            failed = compress(inputs.places, saved[f"{self.step.output_column}_error"].is_valid().to_pylist())
            name, not_redone = shard.plan.part_name(planned), (with_errors - totals).errors
            marker = publish(fence, planned, name, data, totals, list(failed), not_redone)
        if self.checkpoints.cleanup_checkpoint:
            store.chunks.drop(store.chunks.paths(shard.key))
        return marker
