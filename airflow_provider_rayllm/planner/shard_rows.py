"""The rows that a job makes of a split's records. Planning, workers and the preview all get them here."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import Place
from airflow_provider_rayllm.checkpoint.pieces import Piece
from airflow_provider_rayllm.errors import NotAskedError, RowError
from airflow_provider_rayllm.io.media.expected import ListedFile
from airflow_provider_rayllm.io.sources.contract import Records
from airflow_provider_rayllm.io.sources.filters import Filters
from airflow_provider_rayllm.planner.pieces.rows import in_pieces
from airflow_provider_rayllm.tasks.prompt import PromptBuilder


@dataclass(frozen=True)
class ShardRows:
    """Those that the job takes."""

    table: pa.Table
    """The input's columns as they are written."""
    cells: list[dict[str, Any]]
    errors: dict[int, str]
    """Why a record could not be read."""
    places: list[Place]
    passing: int
    """How many of the split's rows pass the filters."""
    is_from_arrow: bool
    builder: PromptBuilder
    step: int = 0
    skipped: Collection[int] = ()
    """Rows that the step does not ask."""
    files: Sequence[ListedFile] = ()
    """As in `Records`."""
    waiting: Collection[int] = ()
    """Rows that lack an earlier answer which the step uses."""
    pieces: Sequence[Piece] = ()

    def number_in_the_file(self, row: int) -> int:
        """From 1. Unlike its place, it tells the pieces of a text apart."""
        return self.places[row][0] + (self.pieces[row].number << 36 if self.pieces else 0)

    def refusal(self, row: int) -> RowError | None:
        """Why no request is made for it."""
        if row in self.errors:
            return RowError(self.errors[row])
        return NotAskedError() if row in self.skipped else None

    def is_sampled(self, row: int, share: float) -> bool:
        unreadable_at = self.places[row][0] - 1 if row in self.errors else None
        return self.builder.keys.is_sampled(self.cells[row], unreadable_at, share)

    def only(self, rows: Sequence[int]) -> Self:
        """Of whole records, in their order."""
        if len(rows) == len(self.cells):
            return self
        return replace(
            self,
            table=self.table.take(pa.array(rows, pa.int64())),
            cells=[self.cells[row] for row in rows],
            errors={at: self.errors[row] for at, row in enumerate(rows) if row in self.errors},
            places=[self.places[row] for row in rows],
            files=[self.files[row] for row in rows] if self.files else (),
        )


def passing_rows(records: Records, first_row: int, builder: PromptBuilder, filters: Filters) -> ShardRows:
    rows = _rows_of(records, first_row, builder, range(len(records.rows)))
    if not filters.columns:
        return rows
    # Nobody can say that a record which cannot be read is not wanted.
    passing = [at for at, cells in enumerate(rows.cells) if at in rows.errors or filters.passes(cells)]
    return replace(rows.only(passing), passing=len(passing))


def rows_in_pieces(
    records: Records,
    first_row: int,
    builder: PromptBuilder,
    pieces: Sequence[Piece],
    column: str,
    known: pa.Schema,
) -> ShardRows:
    cut, blank = in_pieces(records, pieces, column, known)
    rows = _rows_of(cut, first_row, builder, [one.row for one in pieces])
    return replace(rows, skipped=blank, pieces=pieces, files=())


def _rows_of(records: Records, first_row: int, builder: PromptBuilder, numbers: Sequence[int]) -> ShardRows:
    """``numbers`` count the split's rows from 0, with one for each record."""
    lines = records.lines
    places = [(first_row + row + 1, lines[at] if lines else None) for at, row in enumerate(numbers)]
    return ShardRows(
        records.table,
        records.rows,
        records.errors,
        places,
        len(places),
        records.is_from_arrow,
        builder,
        files=records.files,
    )
