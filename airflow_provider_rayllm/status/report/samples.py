"""A few rows of the output. Only the starts of a few files are read."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from airflow_provider_rayllm.checkpoint.documents import cause_of
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.overview import Overview
from airflow_provider_rayllm.status.report.files import (
    UNREADABLE,
    Part,
    as_text,
    load_plan,
    parts_of,
    rows_of,
    telling_column,
)

log = logging.getLogger(__name__)

_SAMPLES = 4
_FILES_SEARCHED = 32
_PARTITIONS_SEARCHED = 3
_ROWS_SEARCHED = 2000


@dataclass(frozen=True)
class Sample:
    input: str
    answer: str
    finish_reason: str | None
    generated_tokens: int | None


def read_samples(storage: Store, overview: Overview) -> list[Sample]:
    """From the partition that changed last."""
    published = [one for one in overview.partitions if one.progress.shards_done]
    partition = max(published, key=lambda one: one.updated_at, default=None)
    plan = load_plan(storage, partition) if partition else None
    if partition is None or plan is None:
        return []
    name, source = plan.spec.output_column, telling_column(plan)
    columns = [source, name, f"{name}_finish_reason", f"{name}_generated_tokens"]
    parts = islice(parts_of(storage, partition, plan), _FILES_SEARCHED)
    answered = [one for one in parts if one.marker.totals.failed < one.marker.totals.rows]
    rows = (row for one in answered[:_SAMPLES] for row in _first_rows(storage, plan, one, columns, 8))
    return [
        Sample(as_text(row.get(source)), _answer_as_text(row[name]), *map(row.get, columns[2:]))
        for row in islice((row for row in rows if row.get(name) is not None), _SAMPLES)
    ]


def read_error_examples(storage: Store, overview: Overview) -> dict[str, str]:
    """For each cause that is found, one row's error in full. A cause has its numbers and paths blanked."""
    with_errors = [one for one in overview.partitions if one.progress.totals.failed]
    with_errors.sort(key=lambda one: one.progress.totals.failed, reverse=True)
    examples: dict[str, str] = {}
    for partition in with_errors[:_PARTITIONS_SEARCHED]:
        if (plan := load_plan(storage, partition)) is None:
            continue
        column = f"{plan.spec.output_column}_error"
        parts = islice(parts_of(storage, partition, plan), _FILES_SEARCHED)
        for part in islice((one for one in parts if one.marker.totals.errors.keys() - examples.keys()), 2):
            for row in _first_rows(storage, plan, part, [column], _ROWS_SEARCHED):
                if error := row.get(column):
                    examples.setdefault(cause_of(error), error)
    return examples


def _first_rows(storage: Store, plan: Plan, part: Part, columns: list[str], at_once: int) -> Iterator[Any]:
    try:
        yield from islice(rows_of(storage, plan, part.path, columns, at_once), _ROWS_SEARCHED)
    except UNREADABLE as error:  # the page is useful without samples
        log.warning("The report shows no rows of %s: %s", part.path, error)


def _answer_as_text(answer: object) -> str:
    if isinstance(answer, list) and answer and all(isinstance(value, float) for value in answer):
        return f"[{', '.join(f'{value:.4f}' for value in answer[:6])}, …] ({len(answer):,} dimensions)"
    return as_text(answer)
