"""A few rows of an output file, cut short, for an error or for whoever approves."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.review import ShownRow
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.report.files import UNREADABLE, as_text, rows_of, telling_column

_MOST_CHARACTERS, _ROWS_AT_ONCE = 160, 256


def shown_rows(
    storage: Store, files: PartitionFiles, shard: int, rows: Collection[int], paths: Sequence[Sequence[str]]
) -> list[ShownRow]:
    """What was asked, the columns or fields at ``paths``, and any error."""
    plan, shown = files.plan, []
    error = f"{plan.spec.output_column}_error"
    paths = [(telling_column(plan),), *paths, (error,)]
    names = list(dict.fromkeys(path[0] for path in paths))
    with suppress(*UNREADABLE):  # they only illustrate
        found = rows_of(storage, plan, files.path(shard), names, _ROWS_AT_ONCE)
        for number, row in enumerate(islice(found, max(rows, default=-1) + 1)):
            if number in rows:
                cells = {".".join(path): _cell(row, path) for path in paths if path[0] in row}
                cells = {name: cell for name, cell in cells.items() if cell or name != error}
                shown.append(ShownRow(shard=shard, row=number, cells=cells))
    return shown


def _cell(value: Any, path: Sequence[str]) -> str | None:
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    text = as_text(value)
    return None if value is None else text[:_MOST_CHARACTERS] + "..." * (len(text) > _MOST_CHARACTERS)
