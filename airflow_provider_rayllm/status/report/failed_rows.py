"""The rows that have an error, each with its place in the input. The input itself is not read."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import describe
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

_ROWS_AT_ONCE = 1000
# A spreadsheet would run such a cell, whether it is quoted or not.
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")


class FailedRow(NamedTuple):
    file: str
    line: int | None
    """In a text file."""
    row: int | None
    error: str
    input: str


def read_failed_rows(
    storage: Store, overview: Overview, most_files: int | None = None
) -> Iterator[FailedRow]:
    """Those in the output's files, the failed partitions first."""
    partitions = [one for one in overview.partitions if one.progress.totals.failed]
    partitions.sort(key=lambda one: one.status != "failed")
    parts = (
        (plan, part)
        for partition in partitions
        if (plan := load_plan(storage, partition))
        for part in parts_of(storage, partition, plan)
    )
    for plan, part in islice(parts, most_files):
        try:
            yield from islice(_failed_rows_of(storage, plan, part), part.marker.totals.failed)
        except UNREADABLE as error:
            text = f"Some of this file's failed rows are in {part.path}, which cannot be read."
            yield FailedRow(part.source.path, None, None, f"{text} {describe(error)}", "")


def _failed_rows_of(storage: Store, plan: Plan, part: Part) -> Iterator[FailedRow]:
    error, text = f"{plan.spec.output_column}_error", telling_column(plan)
    places, is_whole = iter(part.marker.failed_rows), part.shard.rows == part.shard.slice.rows
    for number, cells in enumerate(rows_of(storage, plan, part.path, [text, error], _ROWS_AT_ONCE), 1):
        if cells.get(error) is not None:
            # An earlier release stored no places. The rows can be counted if none was left out.
            row, line = next(places, (part.shard.slice.first_row + number if is_whole else None, None))
            yield FailedRow(part.source.path, line, row, cells[error], as_text(cells.get(text)))


def as_csv(rows: Iterable[FailedRow]) -> Iterator[bytes]:
    yield "\ufeff".encode()  # without it, Excel does not read UTF-8
    records = chain([FailedRow._fields], rows)
    while batch := list(islice(records, _ROWS_AT_ONCE)):
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_defused, row) for row in batch)
        yield text.getvalue().encode(errors="replace")


def _defused(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
