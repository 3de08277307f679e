"""Stored answers by their request, on the driver's disk, since there may be too many for its memory."""

import pickle
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import pyarrow as pa

from airflow_provider_rayllm.errors import StorageError

_ROWS_AT_ONCE = 512
_BYTES_AT_ONCE = 32 * 2**20
Cells = dict[str, Any]


class AnswerIndex:
    """Each answer is given out once, the earliest first, so rows that repeat keep separate samples."""

    def __init__(self) -> None:
        self._count, self._spans = 0, dict[int, tuple[int, int]]()  # each offer's first and last rowid
        self._database = sqlite3.connect("")  # a private file that goes with the connection
        self._database.executescript(
            """
            PRAGMA journal_mode = OFF;
            PRAGMA cache_size = -65536; -- 64 MiB
            CREATE TABLE answers (request BLOB, offer INTEGER, cells BLOB);
            CREATE TABLE unused (request BLOB, answer INTEGER, PRIMARY KEY (request, answer)) WITHOUT ROWID;
            """
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._database.close()
        if isinstance(error, sqlite3.OperationalError):
            raise StorageError(
                f"The driver cannot keep the earlier answers on its disk: {error}. Give the head node a "
                "TMPDIR with room for them, or run fewer partitions at once."
            )

    def add(self, offer: int, requests: Sequence[bytes], answers: pa.Table) -> None:
        cells = (
            pickle.dumps(row) for batch in answers.to_batches(_ROWS_AT_ONCE) for row in batch.to_pylist()
        )
        rows = ((request, offer, one) for request, one in zip(requests, cells, strict=True))
        self._database.executemany("INSERT INTO answers VALUES (?, ?, ?)", rows)
        first, self._count = self._spans.get(offer, (self._count + 1,))[0], self._count + len(requests)
        self._spans[offer] = first, self._count

    def seal(self) -> None:
        """After the last `add`. One sort is far quicker than keeping an order all along."""
        self._database.execute("INSERT INTO unused SELECT request, rowid FROM answers ORDER BY 1, 2")

    def take(self, request: bytes, adopted: Callable[[int, Cells], Cells | None]) -> Cells | None:
        """``adopted`` makes the new cells from an offer's, or turns the answer down."""
        found = self._database.execute(
            "SELECT answer, offer, cells FROM unused JOIN answers ON answers.rowid = answer "
            "WHERE unused.request = ? ORDER BY answer LIMIT 1",
            (request,),
        ).fetchone()
        if found is None or (cells := adopted(found[1], pickle.loads(found[2]))) is None:
            return None
        self._database.execute("DELETE FROM unused WHERE request = ? AND answer = ?", (request, found[0]))
        return cells

    def unused(self, offer: int, schema: pa.Schema) -> Iterator[tuple[list[bytes], pa.Table]]:
        rows = self._database.execute(
            "SELECT request, cells FROM answers WHERE rowid BETWEEN ? AND ? AND EXISTS (SELECT 1 FROM unused "
            "WHERE unused.request = answers.request AND answer = answers.rowid)",
            self._spans.get(offer, (0, -1)),
        )
        while True:
            batch, size = [], 0
            while size < _BYTES_AT_ONCE and (row := rows.fetchone()):
                batch.append(row)
                size += len(row[1])
            if not batch:
                return
            yield (
                [row[0] for row in batch],
                pa.Table.from_pylist([pickle.loads(row[1]) for row in batch], schema),
            )
