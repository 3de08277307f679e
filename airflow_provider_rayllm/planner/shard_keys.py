"""The keys of a shard's requests. That of a row which names images or sound holds their versions too."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answer_store import KEY_BYTES, NOT_YET_ASKED, ShardAnswers
from airflow_provider_rayllm.checkpoint.answers import ROW
from airflow_provider_rayllm.checkpoint.plan import Shard
from airflow_provider_rayllm.io.keys import content_key
from airflow_provider_rayllm.io.media.expected import Expected
from airflow_provider_rayllm.io.sources.locations import input_folders
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.file_shard import FileShard
from airflow_provider_rayllm.planner.shard_rows import ShardRows
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.prompts import MultimodalConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from airflow_provider_rayllm.tasks.request_keys import unreadable_key


class ShardKeys(NamedTuple):
    keys: list[bytes]
    former: dict[int, bytes]
    """What release 7d99990 stored for a row, where that differs."""
    media: dict[int, list[str]]
    """The paths and addresses that rows name."""


def keys_of(rows: ShardRows) -> ShardKeys:
    """Without the versions of its media."""
    found, keys = ShardKeys([], {}, {}), rows.builder.keys
    for index, cells in enumerate(rows.cells):
        if index in rows.waiting:
            found.keys.append(NOT_YET_ASKED)
            continue
        if index in rows.errors:
            found.keys.append(unreadable_key(rows.places[index][0] - 1))
            continue
        if rows.files:
            found.keys.append(keys.of_a_file(cells, rows.files[index].fingerprint))
            continue
        key, former = keys.with_former(cells, rows.is_from_arrow)
        found.keys.append(key)
        if former:  # as each row with named media has, which spares plain rows the search
            found.former[index] = former
            if names := keys.named_media(cells):
                found.media[index] = names
    return found


def keys_to_look_up(
    storage: Store, job: Job, shard: FileShard, rows: ShardRows, as_column: str | None = None
) -> ShardKeys:
    """``as_column`` gives those that the rows would have if ``input_column`` had that name."""
    step = job.steps[rows.step]
    if as_column:
        step, name = step.model_copy(update={"input_column": as_column}), step.input_column
        columns = [as_column if one == name else one for one in rows.builder.columns]
        builder = PromptBuilder(step, shard.store(storage).schema.names, columns, shard.input_folder)
        rows = replace(rows, cells=[one | {as_column: one.get(name)} for one in rows.cells], builder=builder)
    found = keys_of(rows)
    if found.media:
        folders = input_folders(job.source.input_paths, storage)
        for index, (key, _) in _with_versions(storage, step, shard, found, found.media, folders).items():
            found.keys[index] = key
    return found


def store_keys(
    storage: Store,
    step: Step,
    shard: FileShard,
    rows: ShardRows,
    answers: ShardAnswers,
    folders: Sequence[str],
) -> tuple[list[bytes], dict[int, Expected]]:
    """Gives the rows' keys, and the files that those stand for.

    A shard can be loaded many times, and each stored key must name the images that its row's answer saw.
    """
    found, expected = keys_of(rows), {row: Expected(file) for row, file in enumerate(rows.files)}
    if not found.media:
        answers.write_keys(rows.step, found.keys)
        return found.keys, expected
    saved = set(shard.answers(storage).saved(rows.step)[ROW].to_pylist())
    present = _with_versions(storage, step, shard, found, found.media.keys() - saved, folders)
    for index in found.media:
        if index in saved:  # it is asked again only if its chunk gets lost
            expected[index] = Expected(is_unmet=True)
        else:
            found.keys[index], expected[index] = present[index]

    def merged(stored: list[bytes] | None) -> list[bytes]:
        keys = list(found.keys)
        for index in found.media:
            if index in saved:
                keys[index] = stored[index] if stored else unmatchable()
            elif stored and stored[index] not in (keys[index], found.former[index], NOT_YET_ASKED):
                keys[index] = unmatchable()  # another worker may be answering the image as it was
        return keys

    answers.change_keys(rows.step, merged)
    return found.keys, expected


def void_keys(answers: ShardAnswers, step: int, rows: Collection[int]) -> None:
    """Before these rows are saved, so that no later run takes their answers."""

    def voided(stored: list[bytes] | None) -> list[bytes]:
        return [unmatchable() if row in rows else key for row, key in enumerate(stored or ())]

    answers.change_keys(step, voided)


def pass_on_keys(old: ShardAnswers, step: int, new: Shard, staying: pa.Table) -> None:
    """For a redo, since the input cannot tell which images the answers that stay have seen."""
    if stored := old.keys(step):
        rows = set(staying[ROW].to_pylist())
        keys = [key if row in rows else NOT_YET_ASKED for row, key in enumerate(stored)]
        old.write_keys(step, keys, new.key_of(step))


def _with_versions(
    storage: Store,
    step: Step,
    shard: FileShard,
    found: ShardKeys,
    rows: Iterable[int],
    folders: Sequence[str],
) -> dict[int, tuple[bytes, Expected]]:
    from airflow_provider_rayllm.io.media.versions import versions_of  # it needs aiohttp

    config = step.media_config or MultimodalConfig()
    most = config.max_images_per_row if isinstance(config, MultimodalConfig) else 1
    names = {index: found.media[index] for index in rows}
    # A row with more is an error row, and must not have them all fetched.
    wanted = {name for one in names.values() if len(one) <= most for name in one}
    known = versions_of(wanted, config, storage, list(folders))

    def key(index: int) -> bytes:
        # An image without a version goes by its name, but only within this partition.
        versions = [known.get(name) or shard.layout.folder for name in names[index]]
        return content_key({"(row)": found.keys[index], "(images)": versions})

    return {index: (key(index), Expected(versions=known)) for index in names}


def unmatchable() -> bytes:
    return os.urandom(KEY_BYTES)
