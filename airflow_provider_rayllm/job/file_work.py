"""A worker's part in the file job: rows come from a source, and go to chunks and then to the output."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ROW, totals_of, with_bookkeeping, with_earlier_answers
from airflow_provider_rayllm.checkpoint.chunks import Chunks
from airflow_provider_rayllm.checkpoint.commit import publish, published_marker
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.fence import Fence
from airflow_provider_rayllm.checkpoint.plan import decode_schema
from airflow_provider_rayllm.checkpoint.requests import write_requests
from airflow_provider_rayllm.engines.protocol import EngineLimits, Request
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.job.work import Finished, LoadedShard, RowsMissingError, Saved
from airflow_provider_rayllm.outputs import encode_output
from airflow_provider_rayllm.planning.image_versions import keys_to_store
from airflow_provider_rayllm.planning.shard_job import ShardJob
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.storage.router import map_calls
from airflow_provider_rayllm.storage.store import Store
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.answers import answer_table
from airflow_provider_rayllm.tasks.prompt import PromptBuilder


@dataclass(frozen=True)
class FileWork:
    spec: JobSpec
    access: Access
    image_folders: Sequence[str] = ()
    made_by: str = ""
    """For the metadata of each Parquet file."""

    def load(self, storage: Store, job: ShardJob) -> LoadedShard:
        columns = self.spec.columns_for_requests(job.input_columns, job.partition_values)
        builder = PromptBuilder(self.spec, decode_schema(job.answer_schema).names, columns)
        found = job.read(storage, self.spec, builder.columns)
        keys = keys_to_store(
            storage, self.spec, job, found.rows, self.image_folders, lambda: self.saved_rows(storage, job)
        )
        write_requests(storage, job.layout, job.key, keys)
        place = f"{json.dumps(job.partition_values, sort_keys=True)}/{job.file.name}"

        def build(index: int) -> Request:
            row = found.rows[index]
            if row.error:
                raise RowError(row.error)
            key = f"{place}/{job.shard.slice.first_row + row.number}"
            request = builder.build(row.cells, key, found.is_from_arrow)
            if (job.shard.max_tokens or 0) > (request.sampling.max_tokens or float("inf")):
                request.sampling = request.sampling.model_copy(update={"max_tokens": job.shard.max_tokens})
            return request

        return LoadedShard(
            found.table,
            build,
            builder.warnings,
            found.places,
            task_of(self.spec).gains_from_order,
            file=job.file.path,
        )

    def saved_rows(self, storage: Store, job: ShardJob) -> set[int]:
        return set(_saved(storage, job)[ROW].to_pylist())

    def save(self, storage: Store, finished: list[Finished]) -> list[Saved]:
        def write(one: Finished) -> Saved:
            table = answer_table(task_of(self.spec), decode_schema(one.shard.answer_schema), one.outcomes)
            Chunks(storage, one.shard.chunk_folder).write(one.shard.key, table)
            return Saved(one.shard.key, totals_of(table))

        return map_calls(write, finished)

    def publish(
        self, storage: Store, job: ShardJob, loaded: LoadedShard | None, limits: EngineLimits | None
    ) -> Marker:
        # A worker may have published it and died before it could say so.
        marker = published_marker(storage, job.layout, job.shard, job.is_staged)
        spec, fence = self.spec, Fence(storage, job.layout, job.attempt)
        if marker is None:
            saved = _saved(storage, job)
            if missing := job.shard.rows - saved.num_rows:
                fence.check()  # a newer attempt may have cleaned up
                raise RowsMissingError(f"The checkpoint of {missing} row(s) is missing or damaged.")
            with_errors = totals_of(saved)
            if job.shard.max_tokens and with_errors.failed:
                cut_off = Chunks(storage, job.chunk_folder).read(job.shard.cut_off_key, saved.schema)
                saved = with_earlier_answers(saved, cut_off)
            totals, answers = totals_of(saved), saved.select(decode_schema(job.answer_schema).names)
            inputs = loaded or job.read(storage, spec)
            data = encode_output(
                inputs.table,
                task_of(spec).finish(
                    answers, lambda: limits.embedding_size if limits else len(answers[0].drop_null()[0])
                ),
                spec.output_format,
                output_column=spec.output_column,
                model=spec.model,
                made_by=self.made_by,
            )
            failed = compress(inputs.places, saved[f"{spec.output_column}_error"].is_valid().to_pylist())
            not_redone = (with_errors - totals).errors
            marker = publish(fence, job.shard, job.part_name, data, totals, list(failed), not_redone)
        if spec.checkpoint_config.cleanup_checkpoint:
            chunks = Chunks(storage, job.chunk_folder)
            chunks.drop(chunks.paths(job.key))
        return marker


def _saved(storage: Store, job: ShardJob) -> pa.Table:
    return Chunks(storage, job.chunk_folder).read(job.key, with_bookkeeping(decode_schema(job.answer_schema)))
