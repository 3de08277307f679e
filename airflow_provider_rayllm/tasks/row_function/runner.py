"""Runs rows in the row function's process, answers their calls, and replaces the process if it dies."""

import asyncio
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from airflow_provider_rayllm.engines.protocol import Choice, Completion, Request
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.contract import Ask, Host, Row
from airflow_provider_rayllm.tasks.row_function.calls import CallBuilder
from airflow_provider_rayllm.tasks.row_function.llm import Prompt
from airflow_provider_rayllm.tasks.row_function.process import Death, FunctionProcess
from airflow_provider_rayllm.tasks.structured import checked, is_cut_off_unasked

_MOST_STRIKES = 3
_LARGEST_COUNT = 2**31 - 1


@dataclass(slots=True)
class RowResult(Completion):
    """Its counts, and those of its one choice, are the sums over the row's calls."""

    value: Any = None
    error: str | None = None
    cut_off_unasked: set[Any] = field(default_factory=set)


@dataclass(slots=True)
class _Running:
    row: Row
    llm: Ask
    ended: asyncio.Future[RowResult]
    strikes: int = 0
    """For deaths of the function's process."""
    result: RowResult = field(default_factory=lambda: RowResult(0, [Choice("", "stop", 0)]))
    seen: Counter[str] = field(default_factory=Counter)
    calls: set[asyncio.Future[Completion]] = field(default_factory=set)


class FunctionRunner:
    def __init__(self, step: Step) -> None:
        assert step.row_function
        self._function, self._builder = step.row_function, CallBuilder(step)
        self._rows, self._numbers = dict[int, _Running](), itertools.count(1)
        self.backlog = math.inf
        """Rows and answers that the function has yet to get. Infinite while there is no process."""

    def run(self, row: Row, llm: Ask) -> asyncio.Future[RowResult]:
        self._start(running := _Running(row, llm, asyncio.Future()))
        return running.ended

    async def serve(self, host: Host) -> None:
        """The engine outlives each process. The rows that were not to blame start again."""
        self._host = host
        while True:
            self._process = FunctionProcess(self._function, self._receive)  # imports while the engine starts
            try:
                await self._process.begin(await host.capacity, host.row_seconds, host.save_tokenizer)
                rows, self._rows, self.backlog = self._rows, {}, 0
                for one in rows.values():
                    self._start(_Running(one.row, one.llm, one.ended, one.strikes))
                host.changed.set()
                self._blame(await self._process.death())
            finally:
                self.backlog = math.inf
                await self._process.close()

    def _start(self, running: _Running) -> None:
        self._rows[number := next(self._numbers)] = running
        self._send("row", number, running.row.cells)

    def _send(self, *message: Any) -> None:
        if self.backlog < math.inf:
            self.backlog += 1
            self._process.send(*message)

    def _receive(self, kind: str, *details: Any) -> None:
        if kind == "taken":
            self.backlog -= details[0]
        elif kind == "warning":
            self._host.warnings.add(details[0])
        elif kind == "call":
            self._call(self._rows[details[0]], *details[1:])
        else:
            self._end(*details)
        self._host.changed.set()

    def _call(self, running: _Running, number: int, prompt: Prompt, overrides: dict[str, Any]) -> None:
        try:
            request = self._builder.build(running.row, prompt, overrides, running.seen)
        except RowError as error:
            return self._send("answer", number, str(error))
        running.calls.add(answer := running.llm(request))
        answer.add_done_callback(partial(self._answer, running, number, request))

    def _answer(self, running: _Running, number: int, request: Request, call: asyncio.Future[Any]) -> None:
        if call.cancelled() or call not in running.calls:
            return
        running.calls.remove(call)
        try:
            completion, total = call.result(), running.result
            choice = completion.choices[0] if completion.choices else Choice("", "stop", 0)
            total.prompt_tokens = min(total.prompt_tokens + completion.prompt_tokens, _LARGEST_COUNT)
            total.cached_tokens = min(total.cached_tokens + completion.cached_tokens, _LARGEST_COUNT)
            total.choices[0].generated_tokens += choice.generated_tokens
            if request.options.labels:
                label, probabilities = self._builder.label_of(request, completion)
                return self._send("answer", number, (label, None, [], "stop", probabilities))
            if choice.finish_reason == "length":
                total.choices[0].finish_reason = "length"
            prompt = (
                (request.text, repr(request.messages)) if total.choices[0].finish_reason == "length" else None
            )
            if is_cut_off_unasked(choice, request.sampling):
                total.cut_off_unasked.add(prompt)
            else:  # the function may have asked again, with a limit
                total.cut_off_unasked.discard(prompt)
            checked(choice, request.sampling)
        except RowError as error:
            return self._send("answer", number, str(error))
        self._send("answer", number, (choice.text, choice.reasoning, choice.tool_calls, choice.finish_reason))

    def _end(self, number: int, value: Any, error: str | None) -> None:
        running = self._rows.pop(number)
        _drop_the_calls(running)
        running.result.value, running.result.error = value, error and self._host.secrets.redact(error)
        if not running.ended.cancelled():
            running.ended.set_result(running.result)

    def _blame(self, death: Death) -> None:
        self._host.warnings.add(f"The row function was started anew. {death.cause}")
        is_known = death.row in self._rows
        for number, running in list(self._rows.items()):
            _drop_the_calls(running)
            if number == death.row or not is_known:
                running.strikes += _MOST_STRIKES if is_known and not death.was_killed else 1
            if running.strikes >= _MOST_STRIKES:
                self._end(number, None, death.cause)


def _drop_the_calls(running: _Running) -> None:
    while running.calls:
        running.calls.pop().cancel()
