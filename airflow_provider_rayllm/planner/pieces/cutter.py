"""Cuts the texts of rows for ``chunk``, so that every step's model has room for each piece."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.pieces import Piece
from airflow_provider_rayllm.errors import ConfigError, RayLLMError
from airflow_provider_rayllm.io.columns import match_columns
from airflow_provider_rayllm.io.storage.values import is_text
from airflow_provider_rayllm.planner.model import ResolvedModel
from airflow_provider_rayllm.planner.pieces.room import FEWEST_TOKENS, Model, Room
from airflow_provider_rayllm.planner.shard_rows import ShardRows
from airflow_provider_rayllm.spec.columns import about
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.tasks.splitting_pool import SplittingPool, Text

log = logging.getLogger(__name__)


class Cutter:
    """Threads may share it."""

    def __init__(self, job: Job, resolve: Callable[[], Sequence[ResolvedModel | None]]) -> None:
        """``resolve`` gives each step's model, and is called only if there is something to cut."""
        self._job, self._resolve, self._lock = job, resolve, threading.RLock()
        self._loading: Future[dict[int, Model]] | None = None
        self._rooms: dict[pa.Schema, list[Room]] = {}
        self._pool: SplittingPool | None = None

    def prepare(self) -> Future[dict[int, Model]]:
        """Loading a tokenizer takes seconds, in which the input can be scanned."""
        with self._lock:
            if self._loading is None:
                self._loading = (thread := ThreadPoolExecutor(1, "tokenizers")).submit(self._load)
                thread.shutdown(wait=False)
            return self._loading

    def _load(self) -> dict[int, Model]:
        resolved, models = self._resolve(), {}
        for number, step in self._job.steps_with_pieces.items():
            with about(step):
                models[number] = Model(resolved[number])
        if models[0].tokenizer is None:
            log.info(
                "There is no tokenizer for %s, so chunk counts 3 bytes as a token.", self._job.step.model
            )
        return models

    def columns(self, known: pa.Schema) -> list[str]:
        """What `cut` needs of a row."""
        return [
            self._job.step.input_column,
            *(name for room in self._rooms_for(known) for name in room.columns),
        ]

    def _rooms_for(self, known: pa.Schema) -> list[Room]:
        job = self._job
        assert job.source.chunk
        with self._lock:
            if known not in self._rooms:
                rooms = []
                for number, model in self.prepare().result().items():
                    with about(job.steps[number]):
                        rooms.append(Room(model, job.steps, number, known, job.source.chunk))
                self._rooms[known] = rooms
            return self._rooms[known]

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Processes that `cut` starts meanwhile serve its later calls too."""
        with self._lock:
            try:
                yield
            except BrokenExecutor:
                raise RayLLMError(
                    "A process that cuts texts for chunk was killed, perhaps for lack of memory on the head "
                    "node. No row was asked, so run the job again."
                ) from None
            finally:
                if self._pool:
                    self._pool.close()

    def cut(self, known: pa.Schema, rows: ShardRows, first_row: int) -> Callable[[], list[Piece]]:
        """Begins with these rows of a split, within `at_work`. What is not text stays one piece."""
        chunk, column, rooms = self._job.source.chunk, self._job.step.input_column, self._rooms_for(known)
        assert chunk
        texts, whole, crowded = dict[int, Text](), dict[int, Piece](), set[int]()
        for at, cells in enumerate(rows.cells):
            row, text = rows.places[at][0] - 1 - first_row, cells[column]
            whole[row] = Piece(row, 0, 0, len(text) if isinstance(text, str) else 0)
            if isinstance(text, str) and at not in rows.errors:
                tokens = [room.of(cells, text) for room in rooms]
                if min(tokens) < min(FEWEST_TOKENS, chunk.tokens or FEWEST_TOKENS):
                    crowded.add(row)
                if min(tokens) > 0:
                    has_shrunk = min(tokens) < (chunk.tokens or 2 * chunk.overlap)
                    overlap = min(chunk.overlap, min(tokens) // 2) if has_shrunk else chunk.overlap
                    texts[row] = Text(text, tokens, overlap)
        self._pool = self._pool or SplittingPool([room.ruler for room in rooms])
        spans = self._pool.spans(list(texts.values()))

        def pieces() -> list[Piece]:
            of_row, found = dict(zip(texts, spans, strict=True)), list[Piece]()
            for row, piece in whole.items():
                if row in crowded and len(of_row.get(row, ())) != 1:
                    found.append(piece._replace(has_no_room=True))
                elif row in of_row:
                    found += (Piece(row, number, *span) for number, span in enumerate(of_row[row]))
                else:
                    found.append(piece)
            return found

        return pieces


def require_text(column: str, known: pa.Schema) -> None:
    kind = known.field(match_columns([column], known.names)[column]).type
    if not (is_text(kind.value_type if pa.types.is_dictionary(kind) else kind) or pa.types.is_null(kind)):
        raise ConfigError(
            f"chunk cuts text, and the column {column!r} holds {kind}. Choose another input_column, or "
            "remove chunk."
        )
