"""Rows that take several calls: each is a `Task.run`, whose calls go through the pipeline's usual stages."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from airflow_provider_rayllm.engines.protocol import Completion, Request
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.runtime.inference.step_stages import StepStages
from airflow_provider_rayllm.runtime.inference.window import lease_rows
from airflow_provider_rayllm.tasks.answers import Outcome
from airflow_provider_rayllm.tasks.contract import Row

if TYPE_CHECKING:
    from airflow_provider_rayllm.runtime.inference.pipeline import Batch, Deliver, Pipeline

# Rows that wait for a tool leave room in the engine, which more rows fill.
_MOST_ROWS_PER_SLOT = 4

_Call = tuple[Row, Request, asyncio.Future[Completion]]


class RowRuns:
    def __init__(self, pipeline: Pipeline, steps: Mapping[int, StepStages]) -> None:
        self._pipeline, self._steps = pipeline, steps
        self._lease_rows = lease_rows(pipeline.engine.limits)
        self.capacity = pipeline.window.size + self._lease_rows
        """How many calls may be open."""
        self._rows = self._unstarted = 0
        self._waiting, self._called = deque[_Call](), asyncio.Event()
        self._tokenizing: asyncio.Queue[tuple[list[_Call], list[Batch]]] = asyncio.Queue(maxsize=2)
        self._sent: dict[int, _Call] = {}
        """By the ``id`` of each call's request, until it is answered."""
        pipeline.spawn(self._tokenize_calls())
        pipeline.spawn(self._send_calls())

    @property
    def _open_calls(self) -> int:
        return len(self._waiting) + len(self._sent)

    @property
    def backlog(self) -> float:
        return sum(step.task.backlog for step in self._steps.values())

    def _has_room(self) -> bool:
        calls = self._open_calls + self._unstarted + self.backlog
        return max(calls, self._rows // _MOST_ROWS_PER_SLOT) < self.capacity

    async def start(self, row: Row, deliver: Deliver) -> None:
        """Waits for room."""
        pipeline = self._pipeline
        if pipeline.failure or not self._has_room():
            room = pipeline.until(self._has_room)
            has_few_calls = self._open_calls < pipeline.engine.limits.max_sequences
            cause = "the recordings" if self._steps[row.step].task.hears else "the row function"
            await (pipeline.starved_by(cause, room) if has_few_calls else room)
        self._rows, self._unstarted = self._rows + 1, self._unstarted + 1
        pipeline.spawn(self._run(row, deliver))

    async def _run(self, row: Row, deliver: Deliver) -> None:
        self._unstarted -= 1
        answers, is_cut = set[asyncio.Future[Completion]](), False

        def note(request: Request, answer: asyncio.Future[Completion]) -> None:
            nonlocal is_cut
            is_cut |= request.is_cut
            answers.discard(answer)

        def llm(request: Request) -> asyncio.Future[Completion]:
            request.step = row.step
            answers.add(answer := asyncio.Future[Completion]())
            answer.add_done_callback(partial(note, request))
            self._waiting.append((row, request, answer))
            self._called.set()
            return answer

        try:
            outcome = Outcome(await self._steps[row.step].run(row, llm))
        except RowError as error:
            outcome = Outcome(error)
        for answer in answers:
            answer.cancel()
        self._rows, outcome.is_cut = self._rows - 1, is_cut
        outcome.fits_its_key = not (row.expected and row.expected.is_unmet)
        deliver(outcome)

    async def _tokenize_calls(self) -> None:
        """Only a little ahead of the engine, since token ids take far more memory than their text."""
        while True:
            while not self._waiting:
                self._called.clear()
                await self._called.wait()
            calls = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._lease_rows))]
            calls = [call for call in calls if not call[2].cancelled()]
            self._sent.update((id(call[1]), call) for call in calls)
            self._pipeline.changed.set()
            await self._tokenizing.put((calls, self._pipeline.prepare([call[1] for call in calls])))

    async def _send_calls(self) -> None:
        while True:
            calls, batches = await self._tokenizing.get()
            await self._pipeline.send(batches, partial(self._answer, calls))

    def _answer(self, calls: list[_Call], index: int, outcome: Outcome) -> None:
        (_, request, answer), result = calls[index], outcome.result
        del self._sent[id(request)]
        if not answer.cancelled():
            if isinstance(result, RowError):
                answer.set_exception(result)
            else:
                answer.set_result(replace(result, cached_tokens=0) if outcome.deduplicated else result)
        self._pipeline.changed.set()

    def row_of(self, request: Request) -> Row | Request | None:
        """The row that ``request`` is a call of, or else itself. ``None`` if that row has ended."""
        if call := self._sent.get(id(request)):
            return None if call[2].cancelled() else call[0]
        return request
