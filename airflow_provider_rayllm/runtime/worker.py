"""One job's work around one engine."""

import asyncio
import logging
import traceback
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

from airflow_provider_rayllm.checkpoint.fence import SupersededError
from airflow_provider_rayllm.engines.protocol import (
    Engine,
    EngineDiedError,
    EngineLimits,
    EngineSetup,
)
from airflow_provider_rayllm.errors import RayLLMError, RowError, StorageError, code_of, describe
from airflow_provider_rayllm.io.storage.store import RefusedError
from airflow_provider_rayllm.runtime.compatibility import installed_versions
from airflow_provider_rayllm.runtime.inference.pipeline import Batch, Pipeline
from airflow_provider_rayllm.runtime.inference.watchdog import StalledError
from airflow_provider_rayllm.runtime.inference.window import lease_rows
from airflow_provider_rayllm.runtime.messages import Lease, Orders, Report, ShardFailure
from airflow_provider_rayllm.runtime.poison_rows import Row
from airflow_provider_rayllm.runtime.pool.failure import EngineFailure
from airflow_provider_rayllm.runtime.pool.meter import Gauges
from airflow_provider_rayllm.runtime.saver import Saver
from airflow_provider_rayllm.runtime.threads import StorageThreads
from airflow_provider_rayllm.runtime.work import (
    INTERLEAVED_BYTES,
    INTERLEAVED_SHARDS,
    LoadedShard,
    RowsMissingError,
    Saved,
    ShardRef,
    Work,
)
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.tasks.answers import Outcome
from airflow_provider_rayllm.tasks.contract import Asked
from airflow_provider_rayllm.waiting import wait_at_most

log = logging.getLogger(__name__)

_REPORT_SECONDS = 1.0
_LAST_SAVE_SECONDS = 5
_MOST_IDLE_BYTES = 16 * 2**20


@dataclass
class _OpenShard:
    loading: asyncio.Future[LoadedShard]
    leases: int = 0
    revision: int = 0
    saved: asyncio.Future[set[int]] | None = None

    @property
    def loaded(self) -> LoadedShard | None:
        return self.loading.result() if self.loading.done() and not self.loading.exception() else None


@dataclass
class _Running:
    lease: Lease
    rows: list[tuple[int, int, Asked | RowError]] = field(default_factory=list)
    """Position, row number and request."""
    unfinished: int = 0
    loaded: LoadedShard | None = None


class Worker:
    def __init__(self, warm_engine: Engine | None = None) -> None:
        self._warm_engine = warm_engine
        self._started_with: EngineSetup | None = None
        self._shards: dict[str, _OpenShard] = {}
        self._running: dict[int, _Running] = {}
        self._queue: asyncio.Queue[tuple[_Running, asyncio.Task[list[Batch] | None]]] = asyncio.Queue()
        self._backlog, self._interleaves = 0, False
        self._report, self._news = Report(), asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing = AsyncExitStack()

    async def assign(self, work: Work) -> None:
        self._work, self._threads = work, StorageThreads(work.access, work.pool.timeouts)
        self._closing.callback(self._threads.close)
        self._saver = Saver(work.checkpoints, partial(self._threads.run, work.save), self._on_saved)

    async def start(self, setup: EngineSetup) -> EngineLimits | EngineFailure:
        work = self._work
        try:
            self._pipeline = Pipeline(
                setup, work.steps, work.pool.timeouts, work.media_folders, self._warm_engine
            )
            self._closing.push_async_callback(self._pipeline.close)
            await self._pipeline.start()
        except Exception as error:
            retryable = getattr(error, "retryable", True)
            cause, versions = self._describe(error), installed_versions()
            may_start_next_time = retryable and not setup.settings.endpoint  # whose client has tried again
            return EngineFailure(
                "died" if may_start_next_time else "fatal", cause, retryable, versions, code_of(error)
            )
        self._started_with = setup
        self._feeder = self._spawn(self._feed())
        self._spawn(self._saver.run())
        return self._pipeline.engine.limits

    async def preload(self, shard: ShardRef) -> None:
        """Read a shard while the engine starts."""
        with suppress(Exception):  # its lease will meet the same error, and report it
            await asyncio.shield(self._open(shard).loading)

    async def wake(self) -> None:
        if self._wanted_rows():
            self._news.set()

    async def exchange(self, orders: Orders) -> Report:
        """Take the orders, and report once there is news or a second has passed."""
        for lease in orders.leases:
            self._running[lease.id] = running = _Running(lease)
            self._open(lease.shard).leases += 1
            self._backlog += len(lease.positions)
            self._interleaves = lease.is_interleaved
            self._queue.put_nowait((running, self._spawn(self._prepare(running))))
        for shard in orders.publish:
            self._spawn(self._publish(shard, self._shards.pop(shard.key, None)))
        self._close_idle_shards()
        if not self._pipeline.failure:
            await wait_at_most(self._news, _REPORT_SECONDS)
        self._pipeline.check_for_a_stall()
        return await self.stop() if self._pipeline.failure else self._take_report()

    async def stop(self) -> Report:
        """Save every finished row."""
        self._feeder.cancel()
        failure, in_flight = self._pipeline.failure, self._rows_in_flight()
        with suppress(Exception):  # whatever is not saved is redone
            async with asyncio.timeout(_LAST_SAVE_SECONDS):
                await self._saver.save()
        report = self._take_report()
        report.failure, report.in_flight = self._classify(failure) if failure else None, in_flight
        return report

    async def leave(self) -> Engine | None:
        """Like `close`, but an engine that has started goes on."""
        engine = self._warm_engine
        if self._started_with:
            engine = self._pipeline.hand_over_the_engine()
        await self.close()
        if self._started_with:
            vars(self._started_with.access).update(Access())  # the engine holds this setup
        return engine

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._closing.aclose()

    def _open(self, ref: ShardRef) -> _OpenShard:
        shard = self._shards.pop(ref.key, None)
        if shard is None or (shard.loading.done() and not shard.loaded and not shard.leases):
            shard = _OpenShard(asyncio.ensure_future(self._threads.run(self._work.load, ref)))
        self._shards[ref.key] = shard
        return shard

    def _close_idle_shards(self) -> None:
        # The latest stay, since their next lease or their publishing usually follows.
        idle, size = [(key, shard) for key, shard in self._shards.items() if not shard.leases], 0
        most_bytes = INTERLEAVED_BYTES if self._interleaves else _MOST_IDLE_BYTES
        for age, (key, shard) in enumerate(reversed(idle)):
            size += shard.loaded.table.get_total_buffer_size() if shard.loaded else 0
            if age and (age >= INTERLEAVED_SHARDS or size > most_bytes):
                del self._shards[key]

    async def _prepare(self, running: _Running) -> list[Batch] | None:
        lease = running.lease
        shard = self._shards[lease.shard.key]
        try:
            loaded = await shard.loading
            if lease.revision > shard.revision:
                shard.revision, shard.saved = lease.revision, None
            if shard.revision and shard.saved is None:
                shard.saved = asyncio.ensure_future(self._threads.run(self._work.saved_rows, lease.shard))
            saved = await shard.saved if shard.saved else set()
        except Exception as error:
            shard.leases, shard.saved = shard.leases - 1, None
            del self._running[lease.id]
            self._report_failure(lease.shard, lease.id, error)
            return None
        running.rows = [
            (position, row, RowError(lease.give_up) if lease.give_up else loaded.requests[row])
            for position in lease.positions
            for row in loaded.order.rows_at(position)
            if row not in saved
        ]
        self._pipeline.warnings.update(loaded.warnings)
        for _, row, _ in running.rows[:1] if lease.give_up else ():  # any others make the same request
            self._pipeline.warnings.add(
                f"{loaded.name_of(row)} keeps killing the engine, and becomes an error row."
            )
        running.unfinished, running.loaded = len(running.rows), loaded
        return self._pipeline.prepare([request for _, _, request in running.rows])

    async def _feed(self) -> None:
        pipeline = self._pipeline
        # This bounds what a crash can cost: the rows in flight, and one checkpoint's worth.
        at_risk = pipeline.window.size + self._work.checkpoints.checkpoint_frequency

        def must_wait() -> bool:
            return self._saver.rows + pipeline.window.rows >= at_risk

        while True:
            running, preparing = await self._queue.get()
            batches = await pipeline.starved_by("reading", preparing)
            if batches:
                await pipeline.feed(batches, partial(self._on_outcome, running), must_wait)
            elif batches is not None:
                self._on_finished(running)
            self._backlog -= len(running.lease.positions)
            await self.wake()

    def _on_outcome(self, running: _Running, index: int, outcome: Outcome) -> None:
        assert running.loaded
        outcome.basis = running.loaded.basis_of(row := running.rows[index][1])
        self._saver.add(running.lease.shard, row, outcome)
        running.unfinished -= 1
        if not running.unfinished:
            self._on_finished(running)

    def _on_finished(self, running: _Running) -> None:
        del self._running[running.lease.id]
        shard = self._shards[running.lease.shard.key]
        shard.leases -= 1
        may_be_the_last = not (self._running if running.lease.is_interleaved else shard.leases)
        self._saver.settle(running.lease.id, at_once=may_be_the_last)

    def _on_saved(self, saved: list[Saved], leases: list[int]) -> None:
        self._report.saved += saved
        self._report.settled += leases
        self._pipeline.changed.set()
        self._news.set()

    async def _publish(self, ref: ShardRef, shard: _OpenShard | None) -> None:
        loaded, limits = shard.loaded if shard else None, self._pipeline.engine.limits
        try:
            published = await self._threads.run(self._work.publish, ref, loaded, limits)
        except Exception as error:
            return self._report_failure(ref, None, error)
        self._report.published[ref.key] = published
        self._news.set()

    def _report_failure(self, shard: ShardRef, lease: int | None, error: Exception) -> None:
        if isinstance(error, StorageError) and not isinstance(error, RefusedError):
            return self._fail(error)  # the outage has outlasted its timeout, and would meet every shard
        if not isinstance(error, RayLLMError):
            log.error("A shard met an unexpected error.", exc_info=error)
        kinds: dict[type, Any] = {SupersededError: "superseded", RowsMissingError: "rows_missing"}
        kind = kinds.get(type(error), "retryable" if getattr(error, "retryable", True) else "final")
        failure = ShardFailure(shard.key, lease, kind, self._describe(error), code_of(error))
        self._report.shard_failures.append(failure)
        self._news.set()

    def _rows_in_flight(self) -> list[Row]:
        row_of = {
            id(request): Row(running.lease.shard.key, position)
            for running in self._running.values()
            for position, _, request in running.rows
        }
        return list(dict.fromkeys(row_of[id(request)] for request in self._pipeline.rows_in_flight()))

    def _classify(self, error: BaseException) -> EngineFailure:
        cause = self._describe(error)
        if isinstance(error, EngineDiedError | StalledError):
            is_stalled = isinstance(error, StalledError)
            return EngineFailure("stalled" if is_stalled else "died", cause, versions=installed_versions())
        if not isinstance(error, RayLLMError):
            frames = self._work.access.secrets.redact("".join(traceback.format_tb(error.__traceback__)))
            cause = f"The worker met an unexpected error. {cause[:400]}\nIt has {installed_versions()}."
            cause += f"\nTraceback:\n{frames[-1500:]}"
        return EngineFailure("fatal", cause, getattr(error, "retryable", True), code=code_of(error))

    def _describe(self, error: BaseException) -> str:
        return self._work.access.secrets.redact(describe(error))  # causes are stored with the output

    def _wanted_rows(self) -> int:
        return max(0, 2 * lease_rows(self._pipeline.engine.limits) - self._backlog)

    def _take_report(self) -> Report:
        report, self._report = self._report, Report()
        self._news.clear()
        usage, load, now = self._pipeline.usage, self._pipeline.engine.load, monotonic()
        report.wanted_rows = self._wanted_rows()
        report.warnings, report.first_prompt = sorted(self._pipeline.warnings), self._pipeline.first_prompt
        report.oldest_request_seconds = self._pipeline.watchdog.oldest_request_seconds
        report.gauges = Gauges(
            rows=usage.rows,
            unsaved_rows=self._saver.rows,
            generated_tokens=usage.generated_tokens,
            since_first_request=usage.first_request and now - usage.first_request,
            since_last_result=usage.last_result and now - usage.last_result,
            starved_seconds=dict(usage.starved_seconds),
            cache_usage=load.cache_usage,
            requests_throttled=load.requests_throttled,
            paced_seconds=load.paced_seconds,
            cost=load.cost,
        )
        return report

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._pipeline.fail(error)
        self._news.set()
