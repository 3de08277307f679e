"""Notices an engine that makes no token, and a request that makes none while later ones are answered."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from airflow_provider_rayllm.engines.protocol import BatchEngine, Completion, Engine, Request
from airflow_provider_rayllm.errors import RayLLMError, RowError

_TRIES = 2


class StalledError(RayLLMError):
    pass


@dataclass(slots=True)
class _Flight:
    requests: Sequence[Request]
    timeout: asyncio.Timeout | None
    """Ends it, to be sent again. Batches are answered in order, so none is stuck by itself."""
    sent_at: float
    progress_at: float
    tokens: int = 0


class Watchdog:
    def __init__(self, engine: Engine, limit: float) -> None:
        self._engine, self._limit = engine, limit
        self._flights: dict[int, _Flight] = {}
        self._numbers, self._newest_answered = itertools.count(), -1
        self._last_progress = 0.0

    def in_flight(self) -> list[Request]:
        """In the order of sending. Requests that met the engine's death stay."""
        return [request for flight in self._flights.values() for request in flight.requests]

    @property
    def oldest_request_seconds(self) -> float:
        return next((time.monotonic() - flight.sent_at for flight in self._flights.values()), 0.0)

    async def answer(self, request: Request) -> Completion:
        if not self._flights:
            self._last_progress = time.monotonic()
        for _ in range(_TRIES):
            number, now, timeout = next(self._numbers), time.monotonic(), asyncio.timeout(None)
            self._flights[number] = _Flight([request], timeout, now, now)
            try:
                async with timeout:
                    completion = await self._engine.answer(request)
            except (RowError, TimeoutError) as error:
                del self._flights[number]
                if isinstance(error, RowError) or not timeout.expired():
                    raise
            else:
                del self._flights[number]
                self._newest_answered, self._last_progress = (
                    max(self._newest_answered, number),
                    time.monotonic(),
                )
                return completion
        raise RowError(
            f"The request made no token for {self._limit:g} s, {_TRIES} times, while others were answered."
        )

    async def answer_batch(self, requests: Sequence[Request]) -> list[Completion | RowError]:
        number, now = next(self._numbers), time.monotonic()
        if not self._flights:
            self._last_progress = now
        self._flights[number] = _Flight(requests, None, now, now)
        results = await cast(BatchEngine, self._engine).answer_batch(requests)
        del self._flights[number]
        self._last_progress = time.monotonic()
        return results

    def check(self) -> None:
        """Sends each stuck request again. Raises if the whole engine is stuck."""
        now = time.monotonic()
        if not self._flights or self._engine.limits.times_out_itself:
            return
        if now - max(self._last_progress, self._engine.load.last_progress) > self._limit:
            raise StalledError(
                f"The engine stalled: it held {len(self._flights)} request(s) and made no token for "
                f"{self._limit:g} s. If it is only slow, raise timeouts.stall."
            )
        for number, flight in self._flights.items():
            # One that no later request has overtaken may only be waiting for its turn.
            if number > self._newest_answered or now - flight.sent_at < self._limit:
                return
            if (tokens := self._engine.tokens_so_far(flight.requests[0])) is None:
                return
            if tokens > flight.tokens:
                flight.tokens, flight.progress_at = tokens, now
            elif now - flight.progress_at > self._limit and flight.timeout and not flight.timeout.expired():
                flight.timeout.reschedule(0)
