"""Completes the keys of rows that name images, so that no answer is given to an image that has changed."""

import os
from collections.abc import Callable, Collection, Sequence

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ROW
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.requests import KEY_BYTES, read_requests, write_requests
from airflow_provider_rayllm.planning.shard_job import SelectedRow, ShardJob
from airflow_provider_rayllm.sources.keys import content_key
from airflow_provider_rayllm.sources.locations import input_folders
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.prompts import MultimodalConfig
from airflow_provider_rayllm.storage.store import Store

_NOT_YET_ASKED = bytes(KEY_BYTES)


def keys_to_look_up(storage: Store, spec: JobSpec, job: ShardJob) -> list[tuple[bytes, bytes | None]]:
    """Each row's key, and the one that it had in release 7d99990 if that differs."""
    rows, present = job.read(storage, spec).rows, {}
    if names := _named_images(spec, job, rows):
        present = _present_keys(storage, spec, job, rows, names, input_folders(spec.input_paths, storage))
    return [(present.get(index, row.key), row.former_key) for index, row in enumerate(rows)]


def keys_to_store(
    storage: Store,
    spec: JobSpec,
    job: ShardJob,
    rows: list[SelectedRow],
    folders: Sequence[str],
    saved_rows: Callable[[], Collection[int]],
) -> list[bytes]:
    """A shard can be loaded many times, and each key must name the images that its row's answer saw."""
    keys = [row.key for row in rows]
    if not (names := _named_images(spec, job, rows)):
        return keys
    stored, saved = read_requests(storage, job.layout, job.key), saved_rows()
    unanswered = {index: one for index, one in names.items() if index not in saved}
    present = _present_keys(storage, spec, job, rows, unanswered, folders)
    for index in names:
        if index in saved:
            keys[index] = stored[index] if stored else _unmatchable()
        elif stored and stored[index] not in (present[index], rows[index].former_key, _NOT_YET_ASKED):
            keys[index] = _unmatchable()  # another worker may be answering the image as it was
        else:
            keys[index] = present[index]
    return keys


def pass_on_keys(storage: Store, layout: Layout, old_shard: str, new_shard: str, staying: pa.Table) -> None:
    """For a redo, since the input cannot tell which images the answers that stay have seen."""
    if stored := read_requests(storage, layout, old_shard):
        rows = set(staying[ROW].to_pylist())
        keys = [key if row in rows else _NOT_YET_ASKED for row, key in enumerate(stored)]
        write_requests(storage, layout, new_shard, keys)


def _named_images(spec: JobSpec, job: ShardJob, rows: list[SelectedRow]) -> dict[int, list[str]]:
    # Each such row has a former key, which spares plain rows the search.
    if not (candidates := {index: row for index, row in enumerate(rows) if row.former_key}):
        return {}
    keys = job.request_keys(spec)
    return {index: names for index, row in candidates.items() if (names := keys.named_images(row.cells))}


def _present_keys(
    storage: Store,
    spec: JobSpec,
    job: ShardJob,
    rows: list[SelectedRow],
    names: dict[int, list[str]],
    folders: Sequence[str],
) -> dict[int, bytes]:
    from airflow_provider_rayllm.inference.images.versions import versions_of  # it needs aiohttp

    config = spec.prompt_config if isinstance(spec.prompt_config, MultimodalConfig) else MultimodalConfig()
    # A row with more is an error row, and must not have them all fetched.
    wanted = {name for one in names.values() if len(one) <= config.max_images_per_row for name in one}
    known = versions_of(wanted, config, storage, list(folders))

    def key(index: int) -> bytes:
        # An image without a version goes by its name, but only within this partition.
        versions = [known.get(name) or job.layout.folder for name in names[index]]
        return content_key({"(row)": rows[index].key, "(images)": versions})

    return {index: key(index) for index in names}


def _unmatchable() -> bytes:
    return os.urandom(KEY_BYTES)
