"""The driver's side of each engine: it carries the scheduler's orders there, and the reports back."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_rayllm.engines.protocol import EngineLimits, EngineSetup
from airflow_provider_rayllm.planner.passes import EngineGroup
from airflow_provider_rayllm.runtime.inference.window import lease_rows, smallest_lease, window_rows
from airflow_provider_rayllm.runtime.interleaving import Interleaver
from airflow_provider_rayllm.runtime.messages import Report
from airflow_provider_rayllm.runtime.pool.backend import WorkerHandle
from airflow_provider_rayllm.runtime.pool.failure import EngineFailure, Service, WorkerLostError
from airflow_provider_rayllm.runtime.pool.meter import Meter
from airflow_provider_rayllm.runtime.scheduler import Holder, Scheduler
from airflow_provider_rayllm.runtime.work import Work

log = logging.getLogger(__name__)

_RELEASE_IDLE_AFTER_SECONDS = 30
_STOP_SECONDS = 8


@dataclass(frozen=True)
class Demand:
    """What is known of the rows when the engines start, which can be before planning ends."""

    rows: int
    row_fields: Collection[str] = ()


class Dispatcher:
    """The pool's `Workload`. Engines start once ``demand`` is set, and get rows once ``planned`` is."""

    def __init__(self, group: EngineGroup, work: Work, scheduler: Scheduler, meter: Meter) -> None:
        self._group, self._work, self.scheduler, self._meter = group, work, scheduler, meter
        self.demand: asyncio.Future[Demand] = asyncio.get_running_loop().create_future()
        self.planned = asyncio.Event()
        self.interleaver: Interleaver | None = None
        self._serving: set[WorkerHandle] = set()
        self._preloads: dict[int, asyncio.Task[None]] = {}
        self._has_shown_a_prompt, self._warned = False, set[str]()

    @property
    def is_finished(self) -> bool:
        return self.planned.is_set() and self.scheduler.is_finished

    @property
    def rows_left(self) -> int | None:
        return self.scheduler.unleased_rows if self._meter.rows else self.demand.result().rows

    @property
    def rows_expected(self) -> int:
        return self.rows_left or 0

    @property
    def awaits_the_driver(self) -> bool:
        """Which is about to have more rows, so that no idle engine is released."""
        return False

    def is_served_elsewhere(self) -> bool:
        return False

    async def assign(self, worker: WorkerHandle, slot: int) -> None:
        await worker.call("assign", self._work)
        self._preloads[slot] = asyncio.create_task(self._preload(worker, slot))

    async def _preload(self, worker: WorkerHandle, slot: int) -> None:
        await self.planned.wait()
        if shard := self.scheduler.upcoming(slot):
            with suppress(WorkerLostError):
                await worker.call("preload", shard)

    def likely_setup(self, gpus: float, executor: str | None) -> EngineSetup:
        row_fields = self.demand.result().row_fields if self.demand.done() else ()
        return self._group.engine_setup(gpus, executor, row_fields)

    async def engine_setup(self, gpus: float, executor: str | None) -> EngineSetup:
        await asyncio.shield(self.demand)
        return self.likely_setup(gpus, executor)

    def give_up(self, slot: int) -> None:
        self.scheduler.quarantine.withdraw(slot)

    async def wake_the_engines(self) -> None:
        """There are new rows, which should not wait for the next report."""
        await asyncio.gather(*(worker.call("wake") for worker in self._serving), return_exceptions=True)

    async def serve(self, worker: WorkerHandle, limits: EngineLimits, slot: int) -> Service:
        await self.planned.wait()
        if self.interleaver:
            await self.interleaver.head_start()
        holder = Holder(slot, lease_rows(limits), window_rows(limits), smallest_lease(limits))
        began = time.monotonic()
        self._serving.add(worker)
        try:
            last = await self._exchange_until_the_end(worker, holder)
        finally:
            self._serving.discard(worker)
        self.scheduler.take_back(holder, last.failure, last.in_flight)
        if self.is_finished and self._meter.engines["serving"] <= len(self._serving) + 1:  # no other model's
            self._meter.enter_stage("finishing")
        windows = holder.rows_saved / holder.window_rows
        return Service(last.failure, time.monotonic() - began, windows, holder.found_a_poison_row)

    def _log_what_is_new(self, report: Report) -> None:
        if report.first_prompt and not self._has_shown_a_prompt:
            self._has_shown_a_prompt = True
            log.info("The first prompt: %s", report.first_prompt)
        for text in report.warnings:
            if text not in self._warned:
                self._warned.add(text)
                log.warning("%s", text)

    async def _exchange_until_the_end(self, worker: WorkerHandle, holder: Holder) -> Report:
        gauge, engines = self._meter.add_engine(), self._meter.engines
        reply_seconds = self._work.pool.timeouts.stall + 10
        report, busy_at = Report(wanted_rows=2 * holder.lease_rows), time.monotonic()
        exchange = None
        try:
            while not (report.failure or self.is_finished):
                self.scheduler.engines = engines["serving"] + engines["starting"]
                orders = self.scheduler.orders_for(holder, report.wanted_rows)
                if not holder.is_idle or self.awaits_the_driver:
                    busy_at = time.monotonic()
                elif time.monotonic() - busy_at > _RELEASE_IDLE_AFTER_SECONDS and len(self._serving) > 1:
                    break
                exchange = asyncio.ensure_future(worker.call("exchange", orders))
                async with asyncio.timeout(reply_seconds):
                    report = await asyncio.shield(exchange)
                exchange = None
                self._log_what_is_new(report)
                self.scheduler.record(holder, report)
                gauge(report.gauges)
            return report
        except WorkerLostError as error:
            return Report(failure=error.failure)
        except TimeoutError:
            return Report(
                failure=EngineFailure("killed", f"The worker did not answer for {reply_seconds:g} s.")
            )
        except asyncio.CancelledError:
            with suppress(WorkerLostError, TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS):
                    for report in await asyncio.gather(*filter(None, [exchange]), worker.call("stop")):
                        self.scheduler.record(holder, report)
                        gauge(report.gauges)
            raise
        finally:
            gauge(None)
