"""How a pool gets each reservation, with warm engines in it if there are any, and how it leaves it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import asdict

from airflow_provider_rayllm.engines.models.fetch import can_read
from airflow_provider_rayllm.engines.protocol import EngineLimits, EngineNeeds, EngineSetup
from airflow_provider_rayllm.runtime.pool.backend import (
    Backend,
    Reservation,
    WarmCluster,
    WarmEngines,
    WorkerHandle,
)
from airflow_provider_rayllm.runtime.pool.matching import (
    Listed,
    engine_key,
    in_the_way,
    meets,
    needs_met_by,
    suitable,
)
from airflow_provider_rayllm.runtime.pool.meter import Meter
from airflow_provider_rayllm.runtime.pool.placement import Placement
from airflow_provider_rayllm.spec.pool import PoolSettings

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0


class WarmLease:
    """One pool's time in one reservation."""

    def __init__(self, backend: Backend, settings: PoolSettings, placement: Placement, meter: Meter) -> None:
        self._backend, self._settings, self._placement, self._meter = backend, settings, placement, meter
        self._keep_seconds = settings.keep_warm if backend.warm and not settings.endpoint else 0
        self._reservation: Reservation | None = None
        self._started: dict[WorkerHandle, EngineNeeds] = {}
        self._key, self._is_offered = "", False
        self.warm_workers: list[WorkerHandle] = []

    @property
    def may_stay(self) -> bool:
        return self._keep_seconds > 0

    async def begin(self, setup: EngineSetup, is_wanted: Callable[[], bool]) -> Reservation:
        """Waits for the resources. While ``is_wanted``, it takes or stops idle engines to get them."""
        cluster = self._backend.warm
        if cluster:
            self._key = engine_key(setup, self._settings, self._placement, cluster.runtime_env)
            if taken := await self._take(cluster, await cluster.listing(), setup):
                return taken
        self._reservation = fresh = self._backend.reserve(self._placement, self.may_stay)
        ready = asyncio.ensure_future(fresh.ready())
        try:
            while cluster and not (await asyncio.wait([ready], timeout=_LOOK_SECONDS))[0]:
                listed = await cluster.listing() if is_wanted() else []
                if taken := await self._take(cluster, listed, setup):
                    fresh.release()
                    return taken
                other = listed and in_the_way(listed, self._placement, self._backend.free_resources())
                if other and not ready.done() and await cluster.stop(other["name"]):
                    log.info("Stopped an idle engine of %s to make room.", other["model"])
            await ready
        finally:
            ready.cancel()
        return fresh

    async def _take(
        self, cluster: WarmCluster, listed: list[Listed], setup: EngineSetup
    ) -> Reservation | None:
        candidates = [] if self._settings.endpoint else suitable(listed, self._key, setup.needs)
        if candidates and not await asyncio.to_thread(can_read, self._settings.model, setup.access):
            return None
        for one in candidates:
            if taken := await cluster.take(one["name"], self._keep_seconds):
                self._reservation, handover = taken
                self.warm_workers, self._is_offered = list(handover.engines.workers), True
                self._started = dict.fromkeys(self.warm_workers, handover.engines.needs)
                self._meter.book_idle_time(
                    self._placement.gpus, handover.seconds_idle - handover.seconds_booked
                )
                log.info("Took %d warm engine(s), idle for %.0f s.", one["engines"], handover.seconds_idle)
                return self._reservation
        return None

    def falls_short(self, worker: WorkerHandle, setup: EngineSetup) -> bool:
        """A stream's rows can ask for more than was known when a warm engine was taken."""
        return worker in self._started and not meets(asdict(self._started[worker]), setup.needs)

    async def has_started(
        self, worker: WorkerHandle, setup: EngineSetup, limits: EngineLimits, of: int
    ) -> None:
        """``of`` is how many engines share the reservation."""
        if worker in self._started:
            self._meter.engines_reused += 1
            return
        self._started[worker] = needs = needs_met_by(setup, limits)
        self._is_offered = self.may_stay and len(self._started) == of
        if self._is_offered and self._reservation:
            workers, model = list(self._started), self._settings.model
            await self._reservation.offer(
                WarmEngines(self._key, needs, model, workers, self._keep_seconds, self._placement, nodes=[])
            )

    def keeps(self, worker: WorkerHandle) -> bool:
        return self.may_stay and worker in self._started

    def lose(self, worker: WorkerHandle) -> None:
        self._is_offered &= self._started.pop(worker, None) is None

    async def end(self) -> None:
        if self._reservation is None:
            return
        if not (self.may_stay and self._is_offered):
            await asyncio.gather(*(worker.close() for worker in self._started))
            self._reservation.release()
        elif await self._reservation.keep():
            self._meter.book_idle_time(self._placement.gpus, self._keep_seconds)
            log.info("Left %d engine(s) warm for %g s.", len(self._started), self._keep_seconds)
        else:
            log.warning("An engine did not come clear of this job's requests, so it is not kept warm.")
