"""The partitions that an output still lacks."""

import re
from contextlib import suppress
from datetime import timedelta
from typing import Any

from airflow_provider_rayllm.checkpoint.plan import PlannedFile
from airflow_provider_rayllm.errors import ConfigError, InputError
from airflow_provider_rayllm.io.sources.contract import InputPartition, Source, source_at
from airflow_provider_rayllm.io.sources.documents.bundle import Member, members_of
from airflow_provider_rayllm.io.storage.paths import is_within, join, name_of, normalize
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.inputs import DateRange, InputOptions
from airflow_provider_rayllm.status.metrics import partition_name, read_metrics
from airflow_provider_rayllm.status.partitions import read_partition
from airflow_provider_rayllm.status.plans import load_plan

_DATE_FOLDER = re.compile(r"([^=]+)=\d{4}-\d\d-\d\d")


def missing_by_name(storage: Store, output_path: str, partitions: list[str] | DateRange) -> list[str]:
    root = normalize(output_path)
    wanted = _days(storage, root, partitions) if isinstance(partitions, DateRange) else partitions
    names = dict.fromkeys(map(partition_name, wanted))
    found = map_calls(lambda name: read_metrics(storage, root, name), names)
    return [metrics["partition"] for metrics in found if metrics["state"] != "complete"]


def missing_by_input(
    storage: Store,
    output_path: str,
    input_paths: list[str],
    partitions: list[str] | DateRange | None,
    options: InputOptions,
) -> list[str]:
    root = normalize(output_path)
    exclude = [] if any(is_within(normalize(path), root) for path in input_paths) else [root]
    source = source_at(storage, input_paths, options)
    inputs = source.partitions(input_paths, options, partitions, exclude)
    answered = map_calls(lambda one: _is_answered(source, root, one), inputs)
    return [one.name for one, is_answered in zip(inputs, answered, strict=True) if not is_answered]


def _is_answered(source: Source[Any], root: str, wanted: InputPartition) -> bool:
    """A complete partition falls behind when a file arrives late or changes."""
    found = read_partition(source.storage, root, wanted.name)
    if found.status != "complete":
        return False
    plan = load_plan(source.storage, found)
    planned: dict[str, PlannedFile | Member] = {}
    for file in plan.files if plan else ():
        with suppress(InputError):  # the documents of a lost bundle count as new
            path = join(found.layout.bundles, file.name)
            planned |= (
                {one.name: one for one in members_of(source.storage, path)}
                if file.is_a_bundle
                else {file.name: file}
            )
    if wanted.snapshot and len(planned) != len(wanted.files):  # a whole file's rows were deleted
        return False
    return all(
        (known := planned.get(file.name)) is not None
        and (known.version == file.info.version or known.fingerprint == source.fingerprint(file.info))
        for file in wanted.files
    )


def _days(storage: Store, root: str, dates: DateRange) -> list[str]:
    if not (dates.start and dates.end):
        raise ConfigError("Without input_path, a date range needs both its start and its end.")
    key = dates.key or _date_key(storage, root)
    days = range((dates.end - dates.start).days + 1)
    return [f"{key}={dates.start + timedelta(days=day)}" for day in days]


def _date_key(storage: Store, root: str) -> str:
    matches = (_DATE_FOLDER.fullmatch(name_of(folder)) for folder in storage.list_folder(root).folders)
    keys = {match[1] for match in matches if match}
    if len(keys) != 1:
        raise ConfigError(
            f"The folders in {root} do not tell which key holds the date. "
            "Add it to the range, as in {'key': 'dt'}, or give input_path."
        )
    return keys.pop()
