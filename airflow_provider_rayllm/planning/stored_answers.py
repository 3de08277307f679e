"""Reads back the answers that an output holds, with the request that each belongs to."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import (
    ROW,
    as_saved,
    with_bookkeeping,
    with_earlier_answers,
    without_errors,
)
from airflow_provider_rayllm.checkpoint.chunks import Chunks
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.layout import Layout, staged_name
from airflow_provider_rayllm.checkpoint.output_state import take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, SetAside, decode_schema
from airflow_provider_rayllm.checkpoint.requests import read_requests
from airflow_provider_rayllm.errors import InputError, StorageError
from airflow_provider_rayllm.outputs import decode_answers
from airflow_provider_rayllm.planning.shard_job import ShardJob, in_batches, jobs_of
from airflow_provider_rayllm.spec.task import RequestSettings
from airflow_provider_rayllm.storage.paths import join
from airflow_provider_rayllm.storage.router import map_calls
from airflow_provider_rayllm.storage.store import Store

log = logging.getLogger(__name__)

_REQUEST = "rayllm.request"
Answers = tuple[list[bytes], pa.Table]
"""The key of each one's request, and their columns."""


def saved_answers(storage: Store, job: ShardJob, output_format: str, marker: Marker | None) -> pa.Table:
    """As in a chunk, whether the shard is published or not."""
    schema = decode_schema(job.answer_schema)
    if marker is None:
        chunks, schema = Chunks(storage, job.chunk_folder), with_bookkeeping(schema)
        saved = chunks.read(job.key, schema)
        is_redone = job.shard.max_tokens
        return with_earlier_answers(saved, chunks.read(job.shard.cut_off_key, schema)) if is_redone else saved
    path = join(job.layout.folder, staged_name(job.key) if marker.is_staged else job.part_name)
    if (found := storage.read(path)) is None:
        raise StorageError(f"{path} went missing while it was read. Run the job again.")
    answers = decode_answers(found[0], output_format, schema, output_column=schema.names[0])
    return as_saved(answers, range(answers.num_rows))


def good_answers(
    storage: Store, layout: Layout, plan: Plan, files: Iterable[PlannedFile], spec: RequestSettings | None
) -> Iterator[Answers]:
    """Those of ``files`` and the plan's spare ones, without error rows. ``spec`` must be as the plan's."""
    done, output_format = take_inventory(storage, layout, plan).done, plan.spec["output_format"]
    names = decode_schema(plan.answer_schema).names

    def read(job: ShardJob) -> Answers:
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
        yield from _with_requests(
            Chunks(storage, layout.chunks(plan.spec["checkpoint_config"]["path"])), plan.spare
        )


def read_set_aside(storage: Store, layout: Layout, made: SetAside) -> Iterator[Answers]:
    return _with_requests(Chunks.set_aside(storage, layout), made.key)


def write_set_aside(storage: Store, layout: Layout, made: SetAside, answers: Iterable[Answers]) -> int:
    """Returns how many there were."""
    chunks, count = Chunks.set_aside(storage, layout), 0
    for requests, table in answers:
        if requests:
            chunks.write(made.key, table.append_column(_REQUEST, pa.array(requests, pa.binary())))
            count += len(requests)
    return count


def _with_requests(chunks: Chunks, key: str) -> Iterator[Answers]:
    for table in chunks.each(key):
        yield table[_REQUEST].to_pylist(), table.drop_columns(_REQUEST)


def _requests(storage: Store, job: ShardJob, spec: RequestSettings | None) -> list[bytes] | None:
    if (keys := read_requests(storage, job.layout, job.key)) or spec is None:
        return keys
    with suppress(InputError):
        return [row.key for row in job.read(storage, spec).rows]
    return None
