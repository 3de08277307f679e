"""The process that runs a job's row function, for many rows at once.

It hears begin, row and answer. It says ready or refused, and then call, done, taken and warning.
"""

import asyncio
import gc
import heapq
import itertools
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.tasks.row_function.channel import Channel
from airflow_provider_rayllm.tasks.row_function.function import Function
from airflow_provider_rayllm.tasks.row_function.guard import ROW, GuardedLoop
from airflow_provider_rayllm.tasks.row_function.llm import LLM, Answer, Prompt

CODE_FOLDER = "code"

_TICK_SECONDS, _STUCK_SECONDS = 0.1, 10
# Any row that is woken may fan out, which shows only a turn or two later.
_WAKES_PER_TURN = 4
_LEAST_BACKLOG = 4096


@dataclass(slots=True)
class _Row:
    task: asyncio.Task[None]
    deadline: float
    calls: set[int] = field(default_factory=set)


class Host:
    def __init__(self, loop: GuardedLoop) -> None:
        self._loop, self.channel = loop, Channel(self._receive, loop.leave)
        self._rows: dict[int, _Row] = {}
        self._unanswered: dict[int, tuple[int, asyncio.Future[Answer]]] = {}
        """By the call's number, with its row's."""
        self._new_rows = deque[tuple[int, dict[str, Any]]]()
        self._answers: list[tuple[int, int, asyncio.Future[Answer], Any]] = []
        """A heap, so that a row which has fanned out ends before a later one can."""
        self._call_numbers, self._warned, self._is_waking = itertools.count(), set[tuple[str, bool]](), False
        self._clock = 0.0
        """It stands still while rows wait for their turn, or for a row that blocks."""

    def load(self, name: str, folder: Path) -> None:
        try:
            self._function = Function(name, str(folder / CODE_FOLDER))
        except ConfigError as error:
            return self.channel.send("refused", str(error))
        self.channel.send("ready", self._function.returns)

    def _receive(self, kind: str, *details: Any) -> None:
        if kind == "row":
            self._new_rows.append(details)
        elif kind == "answer":
            self._hold(*details)
        else:
            self._begin(*details)
        self._wake_soon()

    def _hold(self, call: int, answer: Any) -> None:
        if call not in self._unanswered:  # its row has ended
            return self.channel.send("taken", 1)
        row, future = self._unanswered.pop(call)
        heapq.heappush(self._answers, (row, call, future, answer))

    def _begin(self, capacity: int, limit: float, tokenizer: str | None) -> None:
        self._capacity, self._backlog, self._limit = capacity, max(2 * capacity, _LEAST_BACKLOG), limit
        self._tokenizer_file = tokenizer
        self._loop.watch(limit, self._warn_of_blocking, self._time_out)
        self._tick(time.monotonic())

    def _wake_soon(self) -> None:
        if not self._is_waking:
            self._is_waking = True
            self._loop.call_soon(self._wake)

    def _wake(self) -> None:
        """While many calls wait for the engine, no row gets the chance to make more. That bounds memory."""
        self._is_waking, woken = False, 0
        while woken < _WAKES_PER_TURN:
            if self._answers and len(self._unanswered) < self._backlog:
                _settle(*heapq.heappop(self._answers)[2:])
            elif self._new_rows and len(self._unanswered) < self._capacity:
                self._start(*self._new_rows.popleft())
            else:
                break
            woken += 1
        if woken:
            self.channel.send("taken", woken)
            self._wake_soon()

    def _start(self, number: int, cells: dict[str, Any]) -> None:
        context = Context()
        context.run(ROW.set, number)
        task = self._loop.create_task(self._run(number, cells), context=context)
        self._rows[number] = _Row(task, self._clock + self._limit)

    async def _run(self, number: int, cells: dict[str, Any]) -> None:
        try:
            running = self._function.call(cells, LLM(partial(self._ask, number), self._tokenizer_file))
            frame = getattr(running, "cr_frame", None)
            value = await running
        except BaseException as error:
            return self._end(number, error=self._function.explain(error))
        try:
            self._end(number, self._function.checked(value, frame))
        except RowError as error:
            self._end(number, error=str(error))

    async def _ask(self, number: int, prompt: Prompt, overrides: dict[str, Any]) -> Answer:
        answer: asyncio.Future[Answer] = self._loop.create_future()
        if (row := self._rows.get(number)) is None:  # a task that its row has left behind
            self._loop.call_later(_TICK_SECONDS, answer.cancel)
            return await answer
        self._unanswered[call := next(self._call_numbers)] = number, answer
        row.calls.add(call)
        self.channel.send("call", number, call, prompt, overrides)
        try:
            return await answer
        finally:
            if not answer.cancelled():
                row.calls.discard(call)

    def _end(self, number: int, value: Any = None, error: str | None = None) -> None:
        if row := self._rows.pop(number, None):
            for call in row.calls & self._unanswered.keys() if row.calls else ():
                self._unanswered.pop(call)[1].cancel()
            self.channel.send("done", number, value, error)

    def _tick(self, before: float) -> None:
        now = time.monotonic()
        if len(self._unanswered) < self._backlog:
            self._clock += min(now - before, 2 * _TICK_SECONDS)
        late = itertools.takewhile(lambda number: self._rows[number].deadline < self._clock, self._rows)
        for number in list(late):
            task = self._rows[number].task
            self._time_out(number, list(_awaiting(task.get_coro())))
            task.cancel()
        self._wake_soon()
        self._loop.call_later(_TICK_SECONDS, self._tick, now)

    def _time_out(self, number: int, frames: list[FrameType]) -> None:
        self._end(
            number,
            error=f"{self._function.place(frames)}: the row was still here after {self._limit:g} s. "
            "If it is only slow, raise timeouts.row.",
        )

    def _warn_of_blocking(self, frames: list[FrameType], seconds: float) -> None:
        place, is_stuck = self._function.place(frames), seconds > _STUCK_SECONDS
        if (place, is_stuck) in self._warned or any(frame.f_code is LLM.split.__code__ for frame in frames):
            return
        self._warned.add((place, is_stuck))
        text = (
            f"The row function blocks the event loop at {place}, and all other rows wait meanwhile. "
            "Use an async library there, or `await asyncio.to_thread(...)`."
        )
        if is_stuck:  # the channel has to wait for the loop
            print(f"WARNING: {text}", file=sys.stderr)
        else:
            self._loop.call_soon_threadsafe(self.channel.send, "warning", text)


def _settle(future: asyncio.Future[Answer], answer: tuple[Any, ...] | str) -> None:
    if future.done():
        return
    if isinstance(answer, str):
        future.set_exception(RowError(answer))
    else:
        future.set_result(Answer(*answer))


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def main(name: str, folder: str, descriptor: str) -> None:
    host = Host(loop := GuardedLoop(Path(folder)))
    asyncio.set_event_loop(loop)
    connection = socket.socket(fileno=int(descriptor))
    loop.run_until_complete(loop.create_connection(lambda: host.channel, sock=connection))
    host.load(name, Path(folder))
    gc.freeze()
    gc.set_threshold(50_000)  # at the default, thousands of waiting tasks are scanned over and over
    loop.run_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
