"""What a planned job says about its prompts and its input, without stopping for it."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import date
from itertools import compress, pairwise, repeat
from typing import Any

from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.partitions import day_of
from airflow_provider_rayllm.io.sources.contract import InputPartition
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.file_shard import shards_of
from airflow_provider_rayllm.planner.preflight import columns_known_to_each_step
from airflow_provider_rayllm.planner.work import PartitionWork
from airflow_provider_rayllm.spec.inputs import DateRange
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.tasks.placeholders import Placeholders

log = logging.getLogger(__name__)

_SHOWN = 3


def warn_of_days_without_input(job: Job, partitions: list[InputPartition]) -> None:
    if not isinstance(dates := job.source.partitions, DateRange):
        return
    found = sorted({day for one in partitions if (day := day_of(one.values, dates.key))})
    # The days just outside the range, so that a gap at either end shows too.
    before = [dates.start.toordinal() - 1] if dates.start else []
    after = [dates.end.toordinal() + 1] if dates.end else []
    steps = pairwise([*before, *(day.toordinal() for day in found), *after]) if found else ()
    if gaps := [
        (date.fromordinal(one + 1), date.fromordinal(two - 1)) for one, two in steps if two > one + 1
    ]:
        log.warning(
            "%d day(s) of the range have no input, and get no output: %s.",
            sum((last - first).days + 1 for first, last in gaps),
            ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in gaps),
        )


def warn_of_templates(job: Job, plans: Iterable[Plan]) -> None:
    examples = {plan.input_schema: plan for plan in plans if plan.rows}.values()
    found = (
        f"{step.output_column}: {text}" if job.has_columns else text
        for plan in examples
        for step, known in columns_known_to_each_step(job, plan)
        for text in Placeholders(step, known.names).warnings()
    )
    for text in dict.fromkeys(found):
        log.warning("%s", text)


def id_column(output_format: str, columns: Collection[str]) -> str | None:
    """The column by which the results of an OpenAI batch are told apart."""
    names = ("custom_id", "id") if output_format == "openai" else ("custom_id",)
    return next((name for name in names if name in columns), None)


async def warn_of_repeated_ids(storage: Store, job: Job, partitions: list[PartitionWork]) -> None:
    """It reads the input once more, so it runs beside the engines' start."""
    for work in partitions:
        if not (work.claim and (column := id_column(job.sink.output_format, work.plan.input_columns))):
            continue
        ids: list[Any] = []
        for shard in shards_of(work.plan, work.claim.layout, work.plan.files):
            with suppress(RayLLMError):  # the shard's worker will meet the same error, and report it
                found = await asyncio.to_thread(shard.read, storage, job.step, [column])
                firsts = [not piece.number for piece in found.pieces] or repeat(True)
                ids += (cells[column] for cells in compress(found.cells, firsts))
        if text := describe_repeats(column, work.name, ids):
            log.warning("%s", text)


def describe_repeats(column: str, partition: str, ids: Iterable[Any]) -> str | None:
    counts = Counter(str(one) for one in ids if one is not None)
    repeated = [f"{name!r:.80} ({count} lines)" for name, count in counts.items() if count > 1]
    if not repeated:
        return None
    more = f" and {len(repeated) - _SHOWN:,} more" if len(repeated) > _SHOWN else ""
    return (
        f"The same {column} is repeated in {partition or 'the input'}: {', '.join(repeated[:_SHOWN])}{more}. "
        "Every line is answered, but a join on the id will mix up their results. Give each line its own."
    )
