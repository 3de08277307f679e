"""The input as a job sees it: its partitions, and the files that a plan has frozen."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, decode_schema
from airflow_provider_rayllm.errors import ConfigError, InputError
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.sources.contract import InputPartition, Source, source_at, source_of
from airflow_provider_rayllm.io.sources.documents.source import DocumentSource
from airflow_provider_rayllm.io.storage.paths import is_within, normalize
from airflow_provider_rayllm.io.storage.store import FileInfo, Store
from airflow_provider_rayllm.io.tables.reading.source import TableSource
from airflow_provider_rayllm.planner.emptied import with_emptied_partitions
from airflow_provider_rayllm.planner.overlaps import without_own_output
from airflow_provider_rayllm.planner.snapshots import table_partitions
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.source import SourceSettings
from airflow_provider_rayllm.spec.step import Step

# They go with the job's storage, whose keys must not stay in a warm engine's process.
_fingerprints = WeakKeyDictionary[Store, dict[FileInfo, str]]()


def find_input(storage: Store, job: Job, task_run: str | None = None) -> list[InputPartition]:
    output, inputs = normalize(job.sink.output_path), [normalize(path) for path in job.source.input_paths]
    if output in inputs:
        raise ConfigError(f"output_path is the input, {output}. Choose another folder for the answers.")
    if storage.stat(output):
        raise ConfigError(f"output_path must be a folder, but {output} is a file. Choose another.")
    table = job.sink.output_table and job.sink.output_table.path and normalize(job.sink.output_table.path)
    if table and (table in inputs or is_within(table, output) or is_within(output, table)):
        raise ConfigError(f"output_table needs a folder apart from the input and the output, not {table}.")
    source = source_at(storage, job.source.input_paths, job.source.input_options)
    if isinstance(source, TableSource):
        return table_partitions(source, job, task_run)
    ours = [
        normalize(path) for path in (job.sink.output_path, job.sink.checkpoint_config.path, table) if path
    ]
    exclude = [folder for folder in ours if not any(is_within(path, folder) for path in inputs)]
    if (
        isinstance(source, DocumentSource)
        and job.source.missing_input == "drop"
        and not job.source.is_a_trial
    ):
        return without_own_output(
            _in_order(with_emptied_partitions(source, job, exclude), job.source), output
        )
    return without_own_output(list_input(storage, job.source, exclude), output)


def list_input(storage: Store, settings: SourceSettings, exclude: Sequence[str] = ()) -> list[InputPartition]:
    paths, options = settings.input_paths, settings.input_options
    partitions = source_at(storage, paths, options).partitions(paths, options, settings.partitions, exclude)
    return _in_order(partitions, settings)


def _in_order(partitions: list[InputPartition], settings: SourceSettings) -> list[InputPartition]:
    return partitions[::-1] if settings.partition_order == "descending" else partitions


def may_hold_messages(plan: Plan, step: Step) -> bool:
    """Whether the input column is more than plain text."""
    schema = decode_schema(plan.input_schema)
    name = find_column(step.input_column, schema.names)
    is_json = step.input_is_json or any(file.dialect.get("openai_batch") for file in plan.files)
    return bool(is_json or (name and pa.types.is_nested(schema.field(name).type)))


def require_unchanged(storage: Store, file: PlannedFile) -> None:
    source = source_of(storage, file.dialect)
    info = source.stat(file.path)
    if info is None or (
        source.files_can_change
        and info.version != file.version
        and _content(storage, source, info) != file.fingerprint
    ):
        what = "changed" if info else "went missing"
        raise InputError(f"{file.path} {what} after the job was planned.", code="input_changed")


def _content(storage: Store, source: Source[Any], info: FileInfo) -> str:
    """Remembered, since each shard of a file that was only touched would read all of it."""
    known = _fingerprints.setdefault(storage, {})
    if info not in known:
        known[info] = source.fingerprint(info)
    return known[info]
