"""The stages from a request to its outcome, around one engine. The file job and ``transform`` share it."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from airflow_provider_rayllm.engines.factory import create_engine
from airflow_provider_rayllm.engines.protocol import Completion, Engine, EngineSetup, Request
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.runtime.inference.deduplicate import Key, RecentAnswers
from airflow_provider_rayllm.runtime.inference.row_runs import RowRuns
from airflow_provider_rayllm.runtime.inference.step_stages import StepStages
from airflow_provider_rayllm.runtime.inference.watchdog import StalledError, Watchdog
from airflow_provider_rayllm.runtime.inference.window import Window
from airflow_provider_rayllm.spec.columns import about
from airflow_provider_rayllm.spec.pool import Timeouts
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.answers import Outcome
from airflow_provider_rayllm.tasks.contract import Asked, Host, Row
from airflow_provider_rayllm.tasks.prompt import PromptBuilder

_TOKENIZE_BATCH = 16
_SHOWN_AT_EACH_END = 300

Result = TypeVar("Result")
Deliver = Callable[[Outcome], None]
Batch = asyncio.Future[list[Asked | RowError]]
_Admitted = tuple[Request, Key | None, Deliver]
"""A request for the engine, with its key among equal ones."""


@dataclass
class Usage:
    """What one engine has done so far. Times are ``time.monotonic()``."""

    rows: int = 0
    generated_tokens: int = 0
    first_request: float | None = None
    last_result: float | None = None
    starved_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """How long the engine had room, by what it was waiting for."""


class Pipeline:
    """Rows stream in across every border, so the engine never drains. Use it from one event loop."""

    def __init__(
        self,
        setup: EngineSetup,
        steps: Mapping[int, Step],
        timeouts: Timeouts,
        media_folders: Sequence[str] = (),
        engine: Engine | None = None,
    ) -> None:
        """An ``engine`` that is given is already started, and is not closed here."""
        self._setup, self._timeouts = setup, timeouts
        self.engine, self._owns_engine = engine or create_engine(setup), engine is None
        self.usage, self.watchdog = Usage(), Watchdog(self.engine, timeouts.stall)
        self.failure: BaseException | None = None
        """Once set, no more requests are taken."""
        self.changed = asyncio.Event()
        """Set by every outcome, and by a failure."""
        self.first_prompt: str | None = None
        """Its ends, after the chat template, unless the engine applies that itself."""
        self.warnings: set[str] = set()
        self._steps = {
            number: StepStages(setup, step, timeouts, media_folders, self.warnings)
            for number, step in steps.items()
        }
        asked = {number: dict(step) | {"output_column": "", "when": None} for number, step in steps.items()}
        self._first_alike = {own: min(one for one in asked if asked[one] == asked[own]) for own in asked}
        """Steps that ask the same share their keys."""
        self._recent = RecentAnswers()
        self._waiting_for: dict[Key, list[Deliver]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._serving: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        capacity = asyncio.Future[int]()
        for step in self._steps.values():
            with about(step.task.settings):
                await step.open(tokenizes=not self.engine.limits.tokenizes_itself)
            save_tokenizer = step.tokenizers.original.save if step.tokenizers else None
            secrets, seconds = self._setup.access.secrets, self._timeouts.row
            host = Host(
                capacity, seconds, save_tokenizer, secrets, self.warnings, self.changed, step.recordings
            )
            self._serving.append(self.spawn(step.task.serve(host)))
        for task in (step.task for step in self._steps.values()):
            with about(task.settings):
                await self.engine.start(PromptBuilder(task.step_of_calls).warm_up())
        self.window = Window(self.engine.limits)
        self.warnings.update(self.engine.limits.warnings)
        self._runs = RowRuns(self, self._steps)
        capacity.set_result(self._runs.capacity)
        await self.until(lambda: not self._runs.backlog)

    def prepare(self, requests: Sequence[Asked | RowError]) -> list[Batch]:
        """Start tokenizing at once, so that it overlaps the feeding of earlier rows."""
        size = self.engine.limits.batch_rows or _TOKENIZE_BATCH * len(self._steps)
        starts = range(0, len(requests), size)
        return [asyncio.ensure_future(self._tokenize(requests[at : at + size])) for at in starts]

    async def _tokenize(self, batch: Sequence[Asked | RowError]) -> list[Asked | RowError]:
        results = list(batch)
        for number, step in self._steps.items():
            if own := {
                at: one for at, one in enumerate(batch) if isinstance(one, Request) and one.step == number
            }:
                done = await step.tokenize(list(own.values()), self.engine.limits.max_model_len)
                for at, result in zip(own, done, strict=True):
                    results[at] = result
        return results

    async def _note_the_first_prompt(self, batch: list[Asked | RowError]) -> None:
        if request := next((one for one in batch if isinstance(one, Request)), None):
            self.first_prompt = _ends(await self._steps[request.step].text_of(request))

    async def feed(
        self, batches: list[Batch], deliver: Callable[[int, Outcome], None], must_wait: Callable[[], bool]
    ) -> None:
        """Returns once every row has started. ``deliver`` gets each outcome with its index."""

        def count(index: int, outcome: Outcome) -> None:
            self.usage.rows += 1
            self.usage.last_result = time.monotonic()
            deliver(index, outcome)
            self.changed.set()

        await self.send(batches, count, must_wait)

    async def send(
        self,
        batches: list[Batch],
        deliver: Callable[[int, Outcome], None],
        must_wait: Callable[[], bool] = lambda: False,
    ) -> None:
        """As `feed`, but the outcomes do not count as rows."""
        index, takes_batches = 0, self.engine.limits.batch_rows
        for batch in batches:
            rows, together = await self.starved_by("tokenizing", batch), list[_Admitted]()
            self.usage.first_request = self.usage.first_request or time.monotonic()
            if self.first_prompt is None:
                await self._note_the_first_prompt(rows)
            for at, one in enumerate(rows, index):
                if at == index or not takes_batches:
                    await self._wait_for_room(must_wait, in_the_window=not isinstance(one, Row))
                if isinstance(one, Row):
                    await self._runs.start(one, partial(deliver, at))
                elif admitted := self._admit(one, partial(deliver, at)):
                    if takes_batches:
                        together.append(admitted)
                    else:
                        self.spawn(self._generate(*admitted, self.window.enter(admitted[0])))
            if together:
                self.window.rows += len(together)
                self.spawn(self._answer_batch(together))
            index += len(rows)

    async def _wait_for_room(self, must_wait: Callable[[], bool], in_the_window: bool) -> None:
        if (in_the_window and self.window.is_full) or self.failure:
            await self.until(lambda: not self.window.is_full)
        if must_wait():
            await self.starved_by("saving", self.until(lambda: not must_wait()))

    async def starved_by(self, cause: str, awaitable: Awaitable[Result]) -> Result:
        """Await, and book the time if the engine could have taken more."""
        since = time.monotonic()
        result = await awaitable
        if self.usage.first_request is not None and self.window.engine_has_room:
            self.usage.starved_seconds[cause] += time.monotonic() - since
        return result

    def _admit(self, request: Request | RowError, deliver: Deliver) -> _Admitted | None:
        """``None`` for a row that the engine need not see."""
        if isinstance(request, RowError):
            deliver(Outcome(request))
            return None
        if request.key is None or not self._steps[request.step].task.is_repeatable(request):
            return request, None, deliver  # a sample deserves its own answer
        key = self._first_alike[request.step], request.key, request.sampling.max_tokens
        if known := self._recent.get(key):
            deliver(Outcome(known, request.sampling, deduplicated=True, is_cut=request.is_cut))
        elif key in self._waiting_for:
            self._waiting_for[key].append(deliver)
        else:
            self._waiting_for[key] = []
            return request, key, deliver
        request.token_ids = None
        return None

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Its error fails the pipeline, and `close` ends it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    async def _answer_batch(self, batch: list[_Admitted]) -> None:
        try:
            results = await self.watchdog.answer_batch([request for request, _, _ in batch])
        except Exception as error:
            return self.fail(error)
        finally:
            self.window.rows -= len(batch)
        for (request, key, deliver), result in zip(batch, results, strict=True):
            request.token_ids = None
            self._finish(request, key, deliver, result)

    async def _generate(self, request: Request, key: Key | None, deliver: Deliver, tokens: int) -> None:
        result: Completion | RowError
        step = self._steps[request.step]
        try:
            if request.adapter_name is not None or request.image_sources:
                await step.fetch_what_it_names(request, self.engine.limits.max_model_len)
            if request.sampling.uses_dry and not self._setup.needs.dry:
                raise RowError(
                    "The row uses DRY, which is not loaded. Set dry_multiplier in sampling_params."
                )
            result = await self.watchdog.answer(request)
            self.usage.generated_tokens += sum(choice.generated_tokens for choice in result.choices)
            self.warnings.update(step.task.warnings(result))
        except RowError as error:
            result = RowError(self._setup.access.secrets.redact(str(error)))
        except Exception as error:
            return self.fail(error)
        finally:
            self.window.leave(request, tokens)
            request.token_ids, request.images = None, []
        self._finish(request, key, deliver, result)

    def _finish(
        self, request: Request, key: Key | None, deliver: Deliver, result: Completion | RowError
    ) -> None:
        fits = not (request.expected and request.expected.is_unmet)
        outcome = partial(Outcome, result, request.sampling, is_cut=request.is_cut, fits_its_key=fits)
        deliver(outcome())
        if key is not None:
            if fits and isinstance(result, Completion):
                self._recent.add(key, result)
            for other in self._waiting_for.pop(key):
                other(outcome(deduplicated=True))

    def rows_in_flight(self) -> list[Asked]:
        """In the order of sending. Those that met the engine's death stay."""
        return list(filter(None, map(self._runs.row_of, self.watchdog.in_flight())))

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.changed.set()

    def check_for_a_stall(self) -> None:
        try:
            if not self.failure:
                self.watchdog.check()
        except StalledError as error:
            self.fail(error)

    async def until(self, condition: Callable[[], bool]) -> None:
        while True:
            if self.failure:
                raise self.failure
            if condition():
                return
            self.changed.clear()
            await self.changed.wait()

    def hand_over_the_engine(self) -> Engine:
        """`close` then leaves it running."""
        self._owns_engine = False
        return self.engine

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        async with AsyncExitStack() as closing:  # a pool that ends cancels this, whenever it has no rows left
            if self._owns_engine:
                closing.push_async_callback(self.engine.close)
            for step in self._steps.values():
                closing.push_async_callback(step.close)
            if self._serving:
                await asyncio.wait(self._serving)


def _ends(text: str) -> str:
    """On one line, so that a row cannot pass for a line of the log."""
    if (cut := len(text) - 2 * _SHOWN_AT_EACH_END) <= 0:
        return repr(text)
    return f"{text[:_SHOWN_AT_EACH_END]!r} ... ({cut:,} more characters) ... {text[-_SHOWN_AT_EACH_END:]!r}"
