"""Keeps the place in files that cannot seek, so that reading all slices takes one pass."""

import atexit
import threading
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

_MAX_IDLE = 8


class Piece(NamedTuple):
    """Bytes or rows. To get to ``next_entry`` or beyond, it is quicker to open the file again."""

    start: int
    data: Any
    next_entry: float = float("inf")


# A cursor is the next piece and those after it. Dropping it closes its file.
_idle: list[tuple[Hashable, Piece, Iterator[Piece]]] = []
_lock = threading.Lock()
atexit.register(_idle.clear)


def read_range(key: Hashable, start: int, size: int, fresh: Iterator[Piece]) -> list[Any]:
    """Goes on from the nearest earlier read of ``key``, or else reads ``fresh``. Threads may overlap."""
    with _lock:
        usable = [
            (piece.start, index)
            for index, (own_key, piece, _) in enumerate(_idle)
            if own_key == key and piece.start <= start < piece.next_entry
        ]
        cursor = _idle.pop(max(usable)[1]) if usable else None
    piece, pieces = cursor[1:] if cursor else (next(fresh, None), fresh)
    parts, end = [], start + size
    while piece and piece.start < end:
        if part := piece.data[max(start - piece.start, 0) : end - piece.start]:
            parts.append(part)
        rest = piece.data[end - piece.start :]
        piece = piece._replace(start=end, data=rest) if rest else next(pieces, None)
    if piece:
        with _lock:
            _idle.append((key, piece, pieces))
            del _idle[:-_MAX_IDLE]
    return parts
