"""Which snapshot of an input table a run reads, and which of the output's partitions have left the table."""

import logging
from dataclasses import replace

from airflow_provider_rayllm.checkpoint.plan import Plan, allowed_failures
from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.partitions import folder_values, natural_order, selection
from airflow_provider_rayllm.io.sources.contract import InputPartition
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store, UnavailableNameError
from airflow_provider_rayllm.io.tables.reading.listing import TableListing
from airflow_provider_rayllm.io.tables.reading.source import TableSource, has_no_partition, partitions_of
from airflow_provider_rayllm.planner.job_identity import identity_of
from airflow_provider_rayllm.spec.inputs import InputOptions
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.tables import Snapshot
from airflow_provider_rayllm.status.partitions import PartitionStatus, read_partitions
from airflow_provider_rayllm.status.plans import load_plan

log = logging.getLogger(__name__)


def table_partitions(source: TableSource, job: Job, task_run: str | None) -> list[InputPartition]:
    stored = read_partitions(source.storage, job.sink.output_path)
    identity, wanted = identity_of(job), selection(job.source.partitions, {})
    chosen = [one for one in stored if wanted.takes(folder_values(one.name.split("/")))]
    listing = _pinned(source, chosen, identity, task_run) or source.listing(
        job.source.input_paths, job.source.input_options
    )
    listing = replace(
        listing, snapshot=listing.snapshot.model_copy(update={"job": identity, "task_run": task_run})
    )
    found = partitions_of(listing, job.source.partitions)
    if job.source.missing_input != "keep":
        found += _dropped(source.storage, job, chosen, {one.name for one in found}, listing.snapshot)
    if not (found or stored):
        raise has_no_partition(listing)
    return sorted(
        found, key=lambda one: natural_order(one.name), reverse=job.source.partition_order == "descending"
    )


def _snapshots_of(storage: Store, partitions: list[PartitionStatus]) -> list[Snapshot]:
    plans = map_calls(lambda one: load_plan(storage, one), partitions)
    return [plan.snapshot for plan in plans if plan and plan.snapshot]


def _pinned(
    source: TableSource, stored: list[PartitionStatus], job: str, task_run: str | None
) -> TableListing | None:
    """The snapshot that an earlier try of this job left unfinished, while the table still has it."""
    storage = source.storage
    unfinished = sorted((one for one in stored if one.status != "complete"), key=lambda one: -one.updated_at)
    for partition in unfinished:
        plan = load_plan(storage, partition)
        if not (plan and plan.snapshot and _was_cut_short(partition, plan)):
            continue
        if plan.snapshot.job != job or task_run not in (None, plan.snapshot.task_run):
            continue
        # A redo keeps its partition's old plan, while later runs have moved the others on.
        if any(other.order > plan.snapshot.order for other in _snapshots_of(storage, stored)):
            return None
        try:
            listing = source.listing([plan.snapshot.path], InputOptions(version=plan.snapshot.version))
            planned = {file.path for file in plan.files if file.shards}
            if not all(map_calls(storage.stat, planned)):
                raise InputError("Some of its files were removed.")
        except (InputError, UnavailableNameError) as error:
            log.warning("The snapshot that this job began with is gone, so it reads the newest. %s", error)
            return None
        log.info("Going on with the snapshot of %s that this job began with.", plan.snapshot.table)
        return listing
    return None


def _was_cut_short(partition: PartitionStatus, plan: Plan) -> bool:
    """A finished trial was not, nor a held result, nor a run with too many failed rows to publish."""
    progress = partition.progress
    if partition.status == "running" or progress.shards_done < progress.shards_total:
        return True
    if partition.review and partition.state and partition.state.stale_files:
        return False
    allowed = allowed_failures(plan.spec.max_failed_rows, plan.rows)
    return not progress.is_a_trial and progress.totals.failed <= allowed


def _dropped(
    storage: Store, job: Job, stored: list[PartitionStatus], present: set[str], snapshot: Snapshot
) -> list[InputPartition]:
    """As partitions without files, so that their answers go as those to any deleted row do."""
    others = [one for one in stored if one.name not in present]
    plans = map_calls(lambda one: load_plan(storage, one), others)
    tables = [snapshot]
    if any(plan and plan.snapshot and not snapshot.is_of_the_table_of(plan.snapshot) for plan in plans):
        # Another table may feed partitions of its own. One whose partitions this table takes over does not.
        tables += _snapshots_of(storage, [one for one in stored if one.name in present])
    return [
        InputPartition(one.name, plan.partition_values, [], snapshot)
        for one, plan in zip(others, plans, strict=True)
        if plan and plan.snapshot and any(map(plan.snapshot.is_of_the_table_of, tables))
        # An emptied one may still have answers to offer, and a rollback of the table can bring its rows back.
        if one.status != "complete" or plan.rows or plan.set_aside or job.sink.output_table
    ]
