"""Counts the rows that ``filters``, ``sample`` and ``limit`` leave in each new shard."""

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.decide import Decision
from airflow_provider_rayllm.planner.file_shard import FileShard, a_few_at_a_time, shards_of
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.source import SourceSettings


def fill_the_limit(source: SourceSettings, decisions: list[Decision]) -> None:
    """An earlier trial may have spent the limit on partitions that this one leaves out."""
    if source.limit is not None and sum(one.rows_kept for one in decisions) < source.limit:
        for decision in decisions:
            if any(file.rows_untried for file in decision.kept):
                decision.start_over(["the limit has room for more of its rows"])


def select_rows(storage: Store, job: Job, plans: list[tuple[Decision, Plan]], rows_elsewhere: int) -> None:
    """Drops the shards that are left with none. ``rows_elsewhere`` count against the limit."""
    source = job.source
    room = float("inf") if source.limit is None else source.limit - rows_elsewhere
    files = {(one.layout, file.name): file for one, plan in plans for file in one.new_files_of(plan)}
    shards = [new for one, plan in plans for new in shards_of(plan, one.layout, one.new_files_of(plan))]

    def count(shard: FileShard) -> tuple[int, int]:
        if not source.filters and (room <= 0 or source.sample is None):
            return shard.planned.rows, shard.planned.rows
        found = shard.read(storage, job.step)
        return found.passing, len(found.cells)

    for batch in a_few_at_a_time(shards):
        for shard, (passing, sampled) in zip(batch, map_calls(count, batch), strict=True):
            file, planned = files[shard.layout, shard.file.name], shard.planned
            planned.selected = int(max(0, min(sampled, room)))
            room -= planned.rows
            if source.limit is not None:  # a killed run may have left chunks of another number of rows
                planned.key = digest(planned.key, planned.selected)
            file.rows_skipped += planned.slice.rows - passing
            file.rows_untried += passing - planned.rows
    for file in files.values():
        file.shards = [shard for shard in file.shards if shard.rows]
