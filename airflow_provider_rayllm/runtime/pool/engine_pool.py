"""Keeps engines running for as long as there are rows, and bounds every wait and restart."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Protocol

from airflow_provider_rayllm.engines.protocol import EngineLimits, EngineSetup, state_of
from airflow_provider_rayllm.errors import ConfigError, RayLLMError
from airflow_provider_rayllm.runtime.pool.backend import Backend, Reservation, WorkerHandle
from airflow_provider_rayllm.runtime.pool.failure import (
    EngineFailure,
    IncurableError,
    RestartBudget,
    Service,
    WorkerLostError,
)
from airflow_provider_rayllm.runtime.pool.meter import Meter
from airflow_provider_rayllm.runtime.pool.packing import MOST_ENGINES, engines_per_gpu, may_pack
from airflow_provider_rayllm.runtime.pool.placement import TP_ACROSS_NODES, Placement, splits_a_tensor_group
from airflow_provider_rayllm.runtime.pool.warm_lease import WarmLease
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.waiting import wait_at_most

log = logging.getLogger(__name__)

_EXPLAIN_AFTER_SECONDS = 15


class NoRoomError(RayLLMError):
    """No worker got a place on the cluster."""

    code = "no_room"


class Workload(Protocol):
    """What the engines are for. A slot is a number that an engine passes on to its replacements."""

    @property
    def is_finished(self) -> bool: ...

    @property
    def rows_left(self) -> int | None:
        """That no engine has yet, or a guess. ``None`` for a stream."""

    @property
    def rows_expected(self) -> int:
        """For all pools together. A guess, also for a stream."""

    def is_served_elsewhere(self) -> bool:
        """Whether another pool of the job is at work, so that this one may wait without end."""

    async def assign(self, worker: WorkerHandle, slot: int) -> None:
        """Returns once the worker's process runs."""

    def likely_setup(self, gpus: float, executor: str | None) -> EngineSetup:
        """By what is known of the rows so far."""

    async def engine_setup(self, gpus: float, executor: str | None) -> EngineSetup:
        """Returns once an engine is needed."""

    async def serve(self, worker: WorkerHandle, limits: EngineLimits, slot: int) -> Service: ...

    def give_up(self, slot: int) -> None: ...


class EnginePool:
    def __init__(
        self, backend: Backend, settings: PoolSettings, placement: Placement, workload: Workload, meter: Meter
    ) -> None:
        self._backend, self._settings, self._placement = backend, settings, placement
        self._workload, self._meter = workload, meter
        meter.uses_an_endpoint = settings.endpoint is not None
        self._workers: list[asyncio.Task[None]] = []
        self._endings: list[asyncio.Task[None]] = []
        self._slots = self._processes = 0
        self._placed = set[WarmLease]()
        self._changed = asyncio.Event()
        self._gave_up: RayLLMError | None = None

    @property
    def is_placed(self) -> bool:
        """Whether some worker has its resources."""
        return bool(self._placed)

    async def run(self) -> None:
        """Returns once the workload is finished. Cancelling it saves the finished rows first."""
        if not (self._backend.can_grow or self._placement.could_fit(self._backend.nodes())):
            raise ConfigError(
                f"This machine cannot fit the job. {self._the_wait()} Ask for less, or use a cluster "
                "(ray_conn_id). To run on a CPU, install vLLM's CPU build."
            )
        if self._settings.keep_warm and (self._settings.endpoint or not self._backend.warm):
            why = (
                "an endpoint needs no engine"
                if self._settings.endpoint
                else "the private Ray ends with its task"
            )
            log.info("keep_warm has no effect, since %s.", why)
        try:
            self._add_workers(min(self._settings.min_workers, self._workload.rows_left or 1))
            await self._supervise()
        finally:
            for worker in self._workers:
                worker.cancel()
            await asyncio.gather(*self._workers, return_exceptions=True)
            await asyncio.gather(*self._endings)
            await self._backend.close()

    def _the_wait(self) -> str:
        return self._placement.explain_the_wait(self._backend.nodes(), self._backend.free_resources())

    async def _supervise(self) -> None:
        last_active, explained, limit = time.monotonic(), False, self._settings.timeouts.resources
        while not self._workload.is_finished:
            for worker in self._workers:
                if worker.done():
                    worker.result()
            if all(worker.done() for worker in self._workers):
                if self._gave_up:
                    raise self._gave_up
                self._add_workers(1)  # the idle ones left, and then rows came back
            if self._processes or self._workload.is_served_elsewhere():
                last_active, explained = time.monotonic(), False
                self._scale_up()
            elif (waited := time.monotonic() - last_active) > limit:
                cause = f"The cluster had no room for a worker in {limit:g} s. {self._the_wait()}"
                raise self._gave_up or NoRoomError(cause)
            elif waited > _EXPLAIN_AFTER_SECONDS and not explained:
                explained = True
                log.warning("Waiting for resources. %s", self._the_wait())
            self._changed.clear()
            await wait_at_most(self._changed, 0.5)

    def _scale_up(self) -> None:
        if self._meter.is_rate_limited or not (self._meter.rows and (rows := self._workload.rows_left)):
            return
        # Workers that left while idle come back, but those that failed must not start again without end.
        present = sum(bool(self._gave_up) or not worker.done() for worker in self._workers)
        rate = self._meter.rows_per_second / max(1, self._meter.engines["placed"])
        wanted = worthwhile_workers(rows, rate, self._meter.engine_start_seconds)
        if present < self._settings.min_workers:
            wanted = max(wanted, min(self._settings.min_workers, rows, self._workload.rows_expected))
        if (more := min(wanted, self._settings.max_workers) - present) > 0:
            log.info("Asking for %d more worker(s) for the rows that are left.", more)
            self._add_workers(more)

    def _add_workers(self, count: int) -> None:
        for _ in range(count):
            self._workers.append(asyncio.create_task(self._run_worker(is_first=not self._workers)))
            self._workers[-1].add_done_callback(lambda _: self._changed.set())

    async def _run_worker(self, is_first: bool) -> None:
        warm_lease = WarmLease(self._backend, self._settings, self._placement, self._meter)
        setup = self._workload.likely_setup(self._placement.gpus, self._placement.executor)
        try:
            reservation = await warm_lease.begin(setup, self._wants_another_worker)
            warm = warm_lease.warm_workers
            spans_nodes = self._placement.executor == "ray" and is_first and not warm
            if spans_nodes and splits_a_tensor_group(
                await reservation.ready(), self._settings.tensor_parallel_size
            ):
                log.warning(TP_ACROSS_NODES)
            self._placed.add(warm_lease)
            with self._meter.holding(self._placement.gpus), self._meter.counting("placed"):
                workers = warm or await self._launch(reservation, setup, explain=is_first)
                async with asyncio.TaskGroup() as group:
                    for worker in workers:
                        group.create_task(
                            self._keep_an_engine(warm_lease, reservation, worker, len(workers), self._slots)
                        )
                        self._slots += 1
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._placed.discard(warm_lease)
            self._endings.append(
                asyncio.create_task(warm_lease.end())
            )  # which the pool's end must not cancel

    def _wants_another_worker(self) -> bool:
        return not self._workload.is_finished and (not self._processes or self._workload.rows_left != 0)

    async def _launch(
        self, reservation: Reservation, setup: EngineSetup, explain: bool
    ) -> list[WorkerHandle]:
        if not may_pack(self._settings, self._placement):
            return [reservation.launch(1)]
        rows = self._workload.rows_expected // self._settings.min_workers
        # The first one measures the GPU. If it stays alone, the rest of the reservation is its own anyway.
        first = reservation.launch(MOST_ENGINES)
        engines, reason = engines_per_gpu(await first.gpu(), setup, rows)
        if explain:
            log.info("Running %d engine(s) on each GPU: %s. gpus_per_worker overrides this.", engines, reason)
        self._meter.accelerations["several_engines"] = state_of(None if engines > 1 else reason)
        return [first, *(reservation.launch(engines) for _ in range(engines - 1))]

    async def _keep_an_engine(
        self, warm_lease: WarmLease, reservation: Reservation, worker: WorkerHandle, engines: int, slot: int
    ) -> None:
        budget = RestartBudget(self._settings.max_engine_restarts)
        while True:
            failure = None
            try:
                ended = await self._run_an_engine(warm_lease, worker, engines, slot)
                failure = ended.failure if isinstance(ended, Service) else ended
                self._changed.set()
            finally:
                # What is fatal to the job, such as a wrong setting, need not have harmed the engine.
                if not warm_lease.keeps(worker) or (failure and failure.kind != "fatal"):
                    warm_lease.lose(worker)
                    await worker.close()
            if failure is None or self._workload.is_finished:
                return
            if failure.kind == "fatal":
                raise failure.error()
            if (
                error := budget.after(ended)
                if isinstance(ended, Service)
                else budget.after_a_failed_start(ended)
            ):
                if isinstance(error, IncurableError):
                    raise error
                log.error("%s", error)
                self._gave_up = error
                return self._workload.give_up(slot)
            log.warning("Replacing an engine. %s", failure.cause)
            self._meter.engine_restarts += 1
            worker = reservation.launch(engines)

    async def _run_an_engine(
        self, warm_lease: WarmLease, worker: WorkerHandle, engines: int, slot: int
    ) -> Service | EngineFailure:
        """A bare failure if it did not start."""
        try:
            await self._workload.assign(worker, slot)
        except WorkerLostError as error:
            return error.failure
        self._processes += 1
        try:
            setup = await self._workload.engine_setup(
                self._placement.gpus / engines, self._placement.executor
            )
            if warm_lease.falls_short(worker, setup):
                return EngineFailure(
                    "lost", "The warm engine was started without something that the rows need."
                )
            if isinstance(started := await self._start(worker, setup), EngineFailure):
                return started
            await warm_lease.has_started(worker, setup, started, of=engines)
            self._meter.could_use_fp8 = started.could_use_fp8
            self._note(started.accelerations)
            with self._meter.counting("serving"):
                return await self._workload.serve(worker, started, slot)
        finally:
            self._processes -= 1

    def _note(self, accelerations: Mapping[str, str]) -> None:
        for name, state in accelerations.items():
            if self._meter.accelerations.get(name) != state:
                self._meter.accelerations[name] = state
                log.info("The speed-up %s is %s.", name, state)

    async def _start(self, worker: WorkerHandle, setup: EngineSetup) -> EngineLimits | EngineFailure:
        limit = self._settings.timeouts.engine_start
        try:
            with self._meter.starting_an_engine():
                async with asyncio.timeout(limit):
                    started: EngineLimits | EngineFailure = await worker.call("start", setup)
        except WorkerLostError as error:
            return error.failure
        except TimeoutError:
            return EngineFailure("stalled", f"It was not ready after {limit:g} s. See timeouts.engine_start.")
        return started


def worthwhile_workers(rows: int, rows_per_second_of_one: float, start_seconds: float) -> int:
    """So many that each would still work for twice as long as it takes to start."""
    return int(rows / rows_per_second_of_one / (2 * max(start_seconds, 1))) if rows_per_second_of_one else 0
