"""Finds rows of different shards that share a document, and an order of sending that brings them together."""

import asyncio
import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.runtime.inference.ordering import leading_text, shared_length
from airflow_provider_rayllm.runtime.scheduler import Account, Scheduler
from airflow_provider_rayllm.runtime.work import INTERLEAVED_BYTES, INTERLEAVED_SHARDS, LoadedShard, ShardRef

log = logging.getLogger(__name__)

_PIECE_CHARACTERS = 256
_MOST_ROWS = 100_000
# Of the text that the engine would otherwise read. Less does not pay for the many small leases.
_WORTH_SAVING = 0.1
_MOST_MISSES = 2
_HEAD_START_SECONDS = 2


@dataclass(frozen=True)
class Outline:
    """What the driver keeps of a shard."""

    starts: dict[int, str]
    """For each position that has rows, one character for each piece of its text."""
    bytes: int

    @classmethod
    def of(cls, shard: LoadedShard) -> "Outline":
        starts, size = {}, shard.table.get_total_buffer_size()
        for position in range(len(shard.requests)):
            if rows := shard.order.rows_at(position):
                request = shard.requests[rows[0]]
                text = leading_text(request) if isinstance(request, Request) else ""
                starts[position], size = _pieces(text), size + len(text) * len(rows)
        return cls(starts, size)


def _pieces(text: str) -> str:
    ends = range(_PIECE_CHARACTERS, len(text) + 1, _PIECE_CHARACTERS)
    pieces = (text[end - _PIECE_CHARACTERS : end].encode(errors="replace") for end in ends)
    return "".join(chr(zlib.crc32(piece) & 0xFFFFF) for piece in pieces)


def _unshared(starts: Iterable[str]) -> int:
    """How many pieces an engine must read, given the rows in the best order."""
    pairs = itertools.pairwise(["", *sorted(starts)])
    return sum(len(start) - shared_length(before, start) for before, start in pairs)


def merged_order(outlines: dict[str, Outline]) -> list[tuple[str, int]] | None:
    """Each shard's key with each of its positions. ``None`` if the shards share too little."""
    rows = [(start, key, position) for key, one in outlines.items() for position, start in one.starts.items()]
    starts = [start for start, _, _ in rows if start]
    # What all rows start with stays in the cache from shard to shard anyway.
    common = shared_length(min(starts, default=""), max(starts, default=""))
    apart = sum(_unshared(start[common:] for start in one.starts.values()) for one in outlines.values())
    if _unshared(start[common:] for start in starts) >= (1 - _WORTH_SAVING) * apart:
        return None
    return [(key, position) for _, key, position in sorted(rows)]


class Interleaver:
    """Reads a little ahead of the engines, for as long as that finds shards to send as one."""

    def __init__(self, scheduler: Scheduler, load: Callable[[ShardRef], LoadedShard]) -> None:
        self._scheduler, self._load = scheduler, load
        self._looked = asyncio.Event()

    async def head_start(self) -> None:
        """Engines wait for this. A longer look is at so many rows that the first few do not matter."""
        await self._looked.wait()

    async def run(self) -> None:
        asyncio.get_running_loop().call_later(_HEAD_START_SECONDS, self._looked.set)
        scheduler, misses, shards = self._scheduler, 0, self._scheduler.unopened()
        rows_ahead = scheduler.unleased_rows
        try:
            for _, of_one_partition in itertools.groupby(shards, lambda shard: id(shard.partition)):
                waiting = list(of_one_partition)
                while len(waiting) > 1 and misses < _MOST_MISSES:
                    outlines = await asyncio.to_thread(lambda some: dict(self._outlines(some)), waiting)
                    if not outlines:
                        return
                    order = await asyncio.to_thread(merged_order, outlines)
                    misses = 0 if order else misses + 1
                    if order:
                        scheduler.interleave(order)
                    self._looked.set()
                    rows = sum(shard.rows for shard in waiting[: len(outlines)])
                    waiting, rows_ahead = waiting[len(outlines) :], rows_ahead - rows
                    while scheduler.unleased_rows - rows_ahead > scheduler.engines * rows:
                        await asyncio.sleep(0.5)
                rows_ahead -= sum(shard.rows for shard in waiting)
        except Exception as error:  # the shard's lease will meet it too, and report it
            log.debug("No more shards are interleaved: %r", error)
        finally:
            self._looked.set()

    def _outlines(self, shards: Sequence[Account]) -> Iterator[tuple[str, Outline]]:
        """Of as many as a worker can hold at once. None if the first shows that prompts are short."""
        rows = size = 0
        for account in shards[:INTERLEAVED_SHARDS]:
            outline = Outline.of(self._load(account.shard))
            if not rows and sum(map(len, outline.starts.values())) < 2 * len(outline.starts):
                return
            size += outline.bytes
            if rows and (size > INTERLEAVED_BYTES or rows + account.rows > _MOST_ROWS):
                return
            rows += account.rows
            yield account.shard.key, outline
