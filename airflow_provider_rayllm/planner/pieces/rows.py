"""A split's records as the rows that ``chunk`` makes of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.checkpoint.pieces import PIECE_COLUMNS, Piece
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.sources.contract import Records
from airflow_provider_rayllm.io.storage.values import repeated_rows

_NO_ROOM = (
    "The row's other cells leave no room in the model's context for a piece of its text. Shorten them, take "
    "them out of the template, or lower max_tokens."
)


def in_pieces(
    records: Records, pieces: Sequence[Piece], column: str, known: pa.Schema
) -> tuple[Records, set[int]]:
    """With the pieces that hold only white space from between words, which are not asked.

    The cells have ``column``, and may spell it and the other ``known`` columns in several ways.
    """
    real, cells = find_column(column, known.names), records.rows[0] if records.rows else {}
    spelled = {name: find_column(name, known.names) for name in cells}
    of_the_text = [name for name in cells if spelled[name] == real]
    places = {
        name: PIECE_COLUMNS.names.index(one) + 1
        for name, one in spelled.items()
        if one in PIECE_COLUMNS.names
    }
    rows, errors, blank, texts = [], {}, set(), list[str | None]()
    for at, piece in enumerate(pieces):
        row = records.rows[piece.row] | {name: piece[field] for name, field in places.items()}
        whole = records.rows[piece.row][column]
        is_cut = isinstance(whole, str) and piece.end - piece.start < len(whole)
        texts.append(text := whole[piece.start : piece.end] if is_cut else None)
        if text:
            row.update(dict.fromkeys(of_the_text, text))
            if text.isspace() and (piece.number or not whole.isspace()):
                blank.add(at)
        if error := records.errors.get(piece.row) or (piece.has_no_room and _NO_ROOM):
            errors[at] = error
        rows.append(row)
    lines = records.lines and [records.lines[piece.row] for piece in pieces]
    table = _table_of(records.table, pieces, real, texts)
    return replace(records, table=table, rows=rows, errors=errors, lines=lines), blank


def _table_of(
    table: pa.Table, pieces: Sequence[Piece], column: str | None, texts: list[str | None]
) -> pa.Table:
    """``texts`` has ``None`` for a cell that stays as it is."""
    fields = np.array(pieces, np.int64).reshape(-1, len(Piece._fields)).T
    others = repeated_rows(table.select([name for name in table.column_names if name != column]), fields[0])
    columns = dict(zip(others.column_names, others.columns, strict=True))
    if column in table.column_names:
        first = int(fields[0, 0]) if len(pieces) else 0
        whole = table[column][first : fields[0].max(initial=0) + 1].to_pylist() if None in texts else []
        cells = [text or whole[piece.row - first] for piece, text in zip(pieces, texts, strict=True)]
        columns[column] = pa.array(cells, pa.string())
    added = {field.name: pa.array(fields[at + 1], field.type) for at, field in enumerate(PIECE_COLUMNS)}
    return pa.table({name: columns[name] for name in table.column_names} | added)
