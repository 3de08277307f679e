"""Reads back the answers that an output holds, with the request that each belongs to."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ROW, as_saved, with_bookkeeping, without_errors
from airflow_provider_rayllm.checkpoint.chunks import Chunks
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, decode_schema
from airflow_provider_rayllm.checkpoint.requests import read_requests
from airflow_provider_rayllm.errors import InputError, StorageError
from airflow_provider_rayllm.outputs import decode_answers
from airflow_provider_rayllm.planning.shard_job import ShardJob, in_batches, jobs_of
from airflow_provider_rayllm.spec.task import RequestSettings
from airflow_provider_rayllm.storage.paths import join
from airflow_provider_rayllm.storage.router import map_calls
from airflow_provider_rayllm.storage.store import Store

log = logging.getLogger(__name__)

REQUEST = "rayllm.request"
"""The column that spare answers have their request in."""


def saved_answers(storage: Store, job: ShardJob, output_format: str, marker: Marker | None) -> pa.Table:
    """As in a chunk, whether the shard is published or not."""
    schema = decode_schema(job.answer_schema)
    if marker is None:
        return Chunks(storage, job.chunk_folder).read(job.key, with_bookkeeping(schema))
    answers = decode_answers(_published(storage, job), output_format, schema, output_column=schema.names[0])
    return as_saved(answers, range(answers.num_rows))


def good_answers(
    storage: Store, layout: Layout, plan: Plan, files: Iterable[PlannedFile], spec: RequestSettings
) -> Iterator[tuple[list[bytes], pa.Table]]:
    """Those of ``files`` and the plan's spare ones, without the error rows."""
    done, output_format = take_inventory(storage, layout, plan).done, plan.spec["output_format"]
    names = decode_schema(plan.answer_schema).names

    def read(job: ShardJob) -> tuple[list[bytes], pa.Table]:
        marker = done.get(job.shard.number)
        saved = without_errors(saved_answers(storage, job, output_format, marker))
        requests = _requests(storage, job, spec) if len(saved) else []
        if requests is None:
            path = join(layout.folder, job.part_name)
            log.warning(
                "%d answer(s) in %s cannot be reused: their file of requests is lost.", len(saved), path
            )
            return [], saved.select(names)[:0]
        return [requests[row] for row in saved[ROW].to_pylist()], saved.select(names)

    for batch in in_batches(jobs_of(plan, layout, (file for file in files if file.is_reusable))):
        yield from map_calls(read, batch)
    if plan.spare:
        for table in Chunks(storage, layout.chunks(plan.spec["checkpoint_config"]["path"])).each(plan.spare):
            yield table[REQUEST].to_pylist(), table.drop_columns(REQUEST)


def _requests(storage: Store, job: ShardJob, spec: RequestSettings) -> list[bytes] | None:
    if keys := read_requests(storage, job.layout, job.key):
        return keys
    # The file is lost, or a retry gave the shard a new key, and no worker has loaded it since.
    with suppress(InputError):
        return [row.key for row in job.read(storage, spec).rows]
    return None


def _published(storage: Store, job: ShardJob) -> bytes:
    path = join(job.layout.folder, job.part_name)
    if (found := storage.read(path)) is None:
        raise StorageError(f"{path} went missing while it was read. Run the job again.")
    return found[0]
