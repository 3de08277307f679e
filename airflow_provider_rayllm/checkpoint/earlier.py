"""What a step is given of a row's earlier answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ROW, are_skipped
from airflow_provider_rayllm.io.keys import content_key
from airflow_provider_rayllm.io.storage.values import python_values


@dataclass(slots=True)
class Earlier:
    cells: dict[str, Any] = field(default_factory=dict)
    failed: tuple[str, ...] = ()
    """Those of ``cells`` whose step has an error, but for the error itself."""
    skipped: tuple[str, ...] = ()
    """Those of ``cells`` whose step has left the row out."""

    @property
    def basis(self) -> bytes:
        """Chunks store it."""
        return content_key({"cells": self.cells, "failed": self.failed, "skipped": self.skipped})


def earlier_cells(
    uses: Mapping[str, int], answers: Mapping[int, pa.Table], rows: int
) -> list[Earlier | None]:
    """``answers`` has some rows of each step that is used. A row that any of them lacks gets ``None``."""
    found, counts = [Earlier() for _ in range(rows)], [0] * rows
    for step, table in answers.items():
        name, names = table.column_names[0], [column for column, owner in uses.items() if owner == step]
        needed = tuple(column for column in names if column != f"{name}_error")
        states = table[ROW], table[f"{name}_error"].is_valid(), are_skipped(table)
        columns = map(python_values, (*states, *(table[column] for column in names)))
        for row, has_failed, is_skipped, *cells in zip(*columns, strict=True):
            one, counts[row] = found[row], counts[row] + 1
            one.cells.update(zip(names, cells, strict=True))
            one.failed += needed if has_failed else ()
            one.skipped += needed if is_skipped else ()
    return [one if count == len(answers) else None for one, count in zip(found, counts, strict=True)]
