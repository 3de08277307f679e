"""Counts the rows that ``filters``, ``sample`` and ``limit`` leave in each new shard."""

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.planning.diff import PlanDiff
from airflow_provider_rayllm.planning.shard_job import ShardJob, in_batches, jobs_of
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.storage.router import map_calls
from airflow_provider_rayllm.storage.store import Store


def fill_the_limit(spec: JobSpec, diffs: list[PlanDiff]) -> None:
    """An earlier trial may have spent the limit on partitions that this one leaves out."""
    if spec.limit is not None and sum(diff.rows_kept for diff in diffs) < spec.limit:
        for diff in diffs:
            if any(file.rows_untried for file in diff.kept):
                diff.start_over(["the limit has room for more of its rows"])


def select_rows(
    storage: Store, spec: JobSpec, plans: list[tuple[PlanDiff, Plan]], rows_elsewhere: int
) -> None:
    """Drops the shards that are left with none. ``rows_elsewhere`` count against the limit."""
    room = float("inf") if spec.limit is None else spec.limit - rows_elsewhere
    files = {(diff.found.layout, file.name): file for diff, plan in plans for file in diff.new_files_of(plan)}
    jobs = [job for diff, plan in plans for job in jobs_of(plan, diff.found.layout, diff.new_files_of(plan))]

    def count(job: ShardJob) -> tuple[int, int]:
        if not spec.filters and (room <= 0 or spec.sample is None):
            return job.shard.rows, job.shard.rows
        found = job.read(storage, spec)
        return found.passing, len(found.rows)

    for batch in in_batches(jobs):
        for job, (passing, sampled) in zip(batch, map_calls(count, batch), strict=True):
            file, job.shard.selected = files[job.layout, job.file.name], int(max(0, min(sampled, room)))
            room -= job.shard.rows
            if spec.limit is not None:  # a killed run may have left chunks of another number of rows
                job.shard.key = digest(job.shard.key, job.shard.selected)
            file.rows_skipped += job.shard.slice.rows - passing
            file.rows_untried += passing - job.shard.rows
    for file in files.values():
        file.shards = [shard for shard in file.shards if shard.rows]
