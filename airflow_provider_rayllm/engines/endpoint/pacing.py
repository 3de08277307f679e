"""Finds the rate of calls that a service allows, from those that it throttles."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from airflow_provider_rayllm.engines.protocol import EngineLoad

_MARGIN = 0.95
# A busy service throttles some calls at any rate. So a few are forgiven, and each call earns a part of one.
_FORGIVEN, _FORGIVEN_WHILE_UNPACED = (3.0, 0.04), (10.0, 0.35)
_UNPACED_SECONDS = 120


@dataclass
class Round:
    """The calls from the end of one pause to the end of the next."""

    first_rate: float = math.inf
    is_a_guess: bool = False
    """Its rate was measured on very few calls."""
    seconds: float = 0
    accepted: int = 0
    """Those that are under way too."""
    throttled: int = 0

    @property
    def rate(self) -> float:
        """It grows little for some 30 calls and 8 s, and then steeply, to find a limit that has risen."""
        progress = min(self.seconds / 18, max(self.accepted / 70, self.seconds / 35))
        return self.first_rate * math.pow(2, min(self.seconds / 4 if self.is_a_guess else progress**3, 64))


class Pacer:
    """Calls go out at once until they are throttled. Then all pause, and go on at the rate that got through.

    Each worker has its own. They share a service's limit without a word, as each sees only its share pass.
    """

    def __init__(self, load: EngineLoad, backoff: Callable[[int], float]) -> None:
        self._load, self._backoff, self._clock = load, backoff, asyncio.get_running_loop().time
        self._round, self._in_line = Round(), asyncio.Lock()
        self._sent_at, self._unpaced_until = self._clock(), -math.inf
        self._paused_until: float | None = None
        self._forgiven, self._floor = _FORGIVEN[0], 0.0
        """A rate below the floor shows that slowing down does not help. It is 0 for a plain limit."""
        self._empty_rounds = self.pauses = 0

    async def turn(self) -> Round:
        """Waits until a call may go out."""
        async with self._in_line:
            interval = 1 / self._round.rate
            await self._wait_until(self._sent_at + interval)
            if self._paused_until is not None:
                await self._wait_until(self._paused_until)
                self._start_a_round()
            else:  # time without calls says nothing of the limit
                self._round.seconds += min(self._clock() - self._sent_at, max(interval, 0.1))
            # By the plan if it is only a little late, as timers are.
            self._sent_at = max(min(self._sent_at + interval, self._clock()), self._clock() - 0.01)
            self._round.accepted += 1
            most, earned = _FORGIVEN_WHILE_UNPACED if self._clock() < self._unpaced_until else _FORGIVEN
            self._forgiven = min(self._forgiven + earned, most)
            return self._round

    def throttled(self, sent_in: Round, wanted_pause: float) -> None:
        self._load.requests_throttled += 1
        sent_in.accepted, sent_in.throttled = sent_in.accepted - 1, sent_in.throttled + 1
        if sent_in is not self._round or self._paused_until is not None:
            return
        if self._forgiven >= 1:
            self._forgiven -= 1
        else:
            self.pauses += 1
            self._paused_until = self._clock() + max(wanted_pause, self._backoff(self._empty_rounds))

    def _start_a_round(self) -> None:
        last, self._paused_until, self._unpaced_until = self._round, None, -math.inf
        self._empty_rounds = 0 if last.accepted else self._empty_rounds + 1
        rate = _MARGIN * last.accepted / max(last.seconds + self._clock() - self._sent_at, 1e-3)
        if last.first_rate == math.inf:
            self._round = Round(rate or 1.0, is_a_guess=last.accepted < 5)
            self._floor = rate / 3 if last.throttled < last.accepted else 0
        elif not last.accepted:
            self._round = Round(last.first_rate, last.is_a_guess)
            self._floor *= self._empty_rounds < 4
        elif rate < self._floor:  # should the rate matter after all, most calls are throttled and show it
            self._round, self._unpaced_until = Round(), self._clock() + _UNPACED_SECONDS
            self._forgiven = _FORGIVEN_WHILE_UNPACED[0]
        else:  # a very short round may only have met another worker's try at a higher rate
            self._round = Round(max(rate, 0.7 * last.first_rate) if last.accepted < 10 else rate)

    async def _wait_until(self, moment: float) -> None:
        if (seconds := moment - self._clock()) > 0:
            await asyncio.sleep(seconds)
            self._load.paced_seconds += seconds
