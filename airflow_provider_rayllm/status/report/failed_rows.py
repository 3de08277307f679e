"""The rows that have an error, each with its place in the input. The input itself is not read."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from airflow_provider_rayllm.checkpoint.documents import Marker, cause_of
from airflow_provider_rayllm.checkpoint.explosion import are_first
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.answers.cells import as_mask, shown
from airflow_provider_rayllm.status.answers.files import ShardFile
from airflow_provider_rayllm.status.answers.run_answers import open_partition
from airflow_provider_rayllm.status.overview import Overview
from airflow_provider_rayllm.status.plans import telling_column

_ROWS_AT_ONCE = 1000
_FILES_AT_A_GLANCE, _BYTES_AT_A_GLANCE = 256, 16 * 2**20
# A spreadsheet would run such a cell, whether it is quoted or not.
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")


class FailedRow(NamedTuple):
    file: str
    line: int | None
    """In a text file."""
    row: int | None
    """Or the page of a document."""
    error: str
    input: str


def read_failed_rows(storage: Store, overview: Overview, is_a_glance: bool = False) -> Iterator[FailedRow]:
    """Those in the output's files, the failed partitions first. A glance reads only the first files."""
    partitions = [one for one in overview.partitions if one.progress.totals.failed]
    partitions.sort(key=lambda one: one.status != "failed")
    outputs = filter(None, (open_partition(storage, one) for one in partitions))
    written, bytes_read = (pair for output in outputs for pair in output.written()), 0
    for file, marker in islice(written, _FILES_AT_A_GLANCE if is_a_glance else None):
        if is_a_glance and bytes_read > _BYTES_AT_A_GLANCE:
            return
        bytes_read += marker.size if marker.totals.failed else 0
        try:
            yield from islice(_failed_rows_of(file, marker), marker.totals.failed)
        except StorageError as error:
            text = f"Some of this file's failed rows are in an output file which cannot be read. {error}"
            yield FailedRow(file.source.path, None, None, text, "")


def examples_among(rows: Iterable[FailedRow]) -> dict[str, str]:
    """For each cause, its first error in full. A cause has its numbers and paths blanked."""
    return {cause_of(row.error): row.error for row in reversed(list(rows))}


def _failed_rows_of(file: ShardFile, marker: Marker) -> Iterator[FailedRow]:
    plan, shard, start = file.output.plan, file.shard, 1
    errors, text = [f"{name}_error" for name in plan.answer_names], telling_column(plan)
    places, is_whole = iter(marker.failed_rows), shard.rows == shard.slice.rows
    index = [plan.explosion.index] if plan.explosion else []
    written = plan.written_columns(file.output.layout).names if file.source.is_a_bundle else []
    has_paths, has_pages = "path" in written, "page" in written and "page" not in plan.partition_values
    of_documents = ["path"] * has_paths + ["page"] * has_pages
    for table in file.tables_by(marker, list(dict.fromkeys([text, *errors, *index, *of_documents]))):
        table = table.filter(are_first(table[index[0]])) if index else table
        rows = np.flatnonzero(reduce(np.logical_or, (as_mask(table[one].is_valid()) for one in errors)))
        failed = table.take(rows)
        for at, found, asked in zip(
            rows.tolist(), failed.select(errors).to_pylist(), shown(failed[text]), strict=True
        ):
            named = (f"{one.removesuffix('_error')}: {why}" for one, why in found.items() if why is not None)
            cause = "\n".join(named) if plan.columns else found[errors[0]]
            # An earlier release stored no places. The rows can be counted if none was left out.
            row, line = next(places, (shard.slice.first_row + start + at if is_whole else None, None))
            name = file.source.path
            if has_paths:
                name, row = table["path"][at].as_py(), table["page"][at].as_py() if has_pages else None
            yield FailedRow(name, line, row, cause, asked or "")
        start += len(table)


def as_csv(rows: Iterable[FailedRow]) -> Iterator[bytes]:
    yield "\ufeff".encode()  # without it, Excel does not read UTF-8
    records = chain([FailedRow._fields], rows)
    while batch := list(islice(records, _ROWS_AT_ONCE)):
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_defused, row) for row in batch)
        yield text.getvalue().encode(errors="replace")


def _defused(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
