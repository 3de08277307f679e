"""Refuses an accuracy check on rows that have no labels, before those rows are paid for."""

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checks import measures_of
from airflow_provider_rayllm.checks.accuracy import Accuracy
from airflow_provider_rayllm.checks.measure import count
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.file_shard import shards_of
from airflow_provider_rayllm.spec.job import Job


def require_labels(storage: Store, job: Job, partitions: list[PartitionFiles]) -> None:
    """In a trial, and for a check that only warns, labels in one partition will do."""
    partitions = [one for one in partitions if one.plan.rows]
    if not any(check.type == "accuracy" for check in job.sink.checks):
        return
    lacking = map_calls(lambda one: _checks_without_labels(storage, job, one), partitions)
    for check in (one for one in job.sink.checks if one.type == "accuracy"):
        bare = [
            one.layout.folder for one, names in zip(partitions, lacking, strict=True) if check.name in names
        ]
        is_strict = check.severity == "error" and not job.source.is_a_trial
        if bare and (is_strict or len(bare) == len(partitions)):
            way = "Label some rows, or leave the check out."
            if len(bare) < len(partitions):
                way = (
                    "Label some rows there, leave it out with partitions, or give the check severity='warn'."
                )
            elif job.source.is_a_trial:
                way = "Take labelled rows into the trial, with filters or a higher limit or sample."
            raise ConfigError(
                f"The check {check.name!r} could measure nothing: no row for {bare[0]} has a value in "
                f"{check.against} that an answer could equal, letter case included. {way}"
            )


def _checks_without_labels(storage: Store, job: Job, files: PartitionFiles) -> list[str | None]:
    """It reads the input only as far as the first label."""
    if any(file.is_gone for file in files.plan.files):  # their labels are in the output alone
        return []
    lacking = [one for one in measures_of(files) if isinstance(one, Accuracy)]
    lacking = [one for one in lacking if one.label.path[0] in files.plan.written_columns(files.layout).names]
    for shard in shards_of(files.plan, files.layout, files.plan.files):
        if lacking:
            rows: pa.Table = shard.read(storage, job.step).table
            lacking = [one for one in lacking if not count(one.can_be_right(rows))]
    return [one.check.name for one in lacking]
