"""Looks after engines that outlive their job: it hands them out, takes them back, and ends them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from airflow_provider_rayllm.runtime.pool.backend import Handover, WarmEngines
from airflow_provider_rayllm.runtime.pool.failure import WorkerLostError
from airflow_provider_rayllm.runtime.pool.matching import Listed
from airflow_provider_rayllm.runtime.pool.placement import total

_ANSWER_SECONDS = 8
_CHECK_EVERY_SECONDS = 5


@dataclass
class _Entry:
    engines: WarmEngines
    holder: Any = None
    """What tells whether the job that has them lives. ``None`` if no job has them."""
    idle_since: float | None = None
    """``None`` also while they are being taken back or ended."""
    checked_at: float = 0
    is_booked: bool = False


class WarmPool:
    """Reservations are known by their names. Use it from one event loop, which settles every race."""

    def __init__(
        self,
        remove: Callable[[str], None],
        is_alive: Callable[[Any], Awaitable[bool]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """``remove`` frees a reservation and kills what runs in it. ``is_alive`` is asked of holders."""
        self._remove, self._is_alive, self._clock = remove, is_alive, clock
        self._entries: dict[str, _Entry] = {}

    async def watch(self, name: str, engines: WarmEngines, holder: Any) -> None:
        self._entries[name] = _Entry(engines, holder)

    async def forget(self, name: str) -> None:
        self._entries.pop(name, None)

    async def listing(self) -> list[Listed]:
        return [self._describe(name, entry) for name, entry in self._entries.items()]

    def _describe(self, name: str, entry: _Entry) -> Listed:
        engines, idle = entry.engines, None if entry.idle_since is None else self._clock() - entry.idle_since
        return Listed(
            name=name,
            key=engines.key,
            needs=asdict(engines.needs),
            model=engines.model,
            engines=len(engines.workers),
            resources=total(engines.placement.bundles),
            nodes=engines.nodes,
            seconds_idle=idle or 0,
            seconds_left=None if idle is None else max(0, engines.keep_seconds - idle),
        )

    async def take(self, name: str, holder: Any, keep_seconds: float) -> Handover | None:
        """``None`` if another job was quicker, or if they are dead or stalled. That ends them."""
        entry = self._entries.get(name)
        if entry is None or entry.idle_since is None:
            return None
        booked = entry.engines.keep_seconds if entry.is_booked else 0
        handover = Handover(entry.engines, self._clock() - entry.idle_since, booked)
        entry.engines, entry.idle_since = replace(entry.engines, keep_seconds=keep_seconds), None
        if not await self._ask(entry, "check"):
            self._end(name)
            return None
        entry.holder = holder
        return handover

    async def put_back(self, name: str, is_booked: bool = True) -> bool:
        """Whether they now wait for the next job. If not, they have ended."""
        entry = self._entries.get(name)
        if entry is None or entry.holder is None:
            return False
        entry.holder = None
        if not (entry.engines.keep_seconds and await self._ask(entry, "leave")):
            self._end(name)
            return False
        entry.idle_since = entry.checked_at = self._clock()
        entry.is_booked = is_booked
        return True

    async def stop(self, name: str) -> bool:
        """Whether they were idle. Those that a job has are left alone."""
        entry = self._entries.get(name)
        if entry is None or entry.idle_since is None:
            return False
        entry.idle_since = None
        # The GPU's memory must be free by the time Ray gives the GPU away.
        await asyncio.gather(*(worker.close() for worker in entry.engines.workers))
        self._end(name)
        return True

    async def look(self) -> None:
        """Call it again and again."""
        await asyncio.gather(*(self._look_at(name, entry) for name, entry in self._entries.items()))

    async def _look_at(self, name: str, entry: _Entry) -> None:
        if (holder := entry.holder) is not None:
            if not await self._is_alive(holder) and entry.holder is holder:
                await self.put_back(name, is_booked=False)
        elif (since := entry.idle_since) is not None:
            is_over = self._clock() - since >= entry.engines.keep_seconds
            if not is_over and self._clock() - entry.checked_at >= _CHECK_EVERY_SECONDS:
                entry.checked_at = self._clock()
                is_over = not await self._ask(entry, "check")
            if is_over and entry.idle_since == since:
                await self.stop(name)

    async def _ask(self, entry: _Entry, method: str) -> bool:
        with suppress(WorkerLostError, TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                return all(await asyncio.gather(*(worker.call(method) for worker in entry.engines.workers)))
        return False

    def _end(self, name: str) -> None:
        self._remove(name)
        self._entries.pop(name, None)
