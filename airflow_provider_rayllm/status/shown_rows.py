"""A few rows of an output file, cut short, for an error or for whoever approves."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.review import ShownRow
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.answers.cells import cells_at, shown
from airflow_provider_rayllm.status.answers.rows import taken
from airflow_provider_rayllm.status.plans import telling_column

_MOST_CHARACTERS = 160


def shown_rows(
    storage: Store, files: PartitionFiles, shard: int, rows: Collection[int], paths: Sequence[Sequence[str]]
) -> list[ShownRow]:
    """What was asked, the columns or fields at ``paths``, and any error."""
    errors = [f"{name}_error" for name in files.plan.answer_names]
    paths = [path for path in [(telling_column(files.plan),), *paths, *zip(errors)] if path[0]]
    tables = files.rows.tables(storage, files.done[shard], [path[0] for path in paths])
    found = list[dict[str, str | None]]()
    with suppress(StorageError):  # they only illustrate
        for table in taken(tables, sorted(rows)):
            found += pa.table({".".join(path): shown(cells_at(table, path)) for path in paths}).to_pylist()
    cut = (
        {name: _cut(text) for name, text in cells.items() if text or name not in errors} for cells in found
    )
    return [
        ShownRow(shard=shard, row=row, cells=cells) for row, cells in zip(sorted(rows), cut, strict=False)
    ]


def _cut(text: str | None) -> str | None:
    return text and text[:_MOST_CHARACTERS] + "..." * (len(text) > _MOST_CHARACTERS)
