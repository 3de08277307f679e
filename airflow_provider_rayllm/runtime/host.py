"""A worker's process, which can outlive its job. Each job gets a new `Worker`, and only the engine stays."""

import asyncio
import gc
import logging
from typing import Any

from airflow_provider_rayllm.engines.protocol import Engine
from airflow_provider_rayllm.runtime.logs import log_to_standard_output
from airflow_provider_rayllm.runtime.work import Work
from airflow_provider_rayllm.runtime.worker import Worker
from airflow_provider_rayllm.spec.access import Secrets

log = logging.getLogger(__name__)


def collect_garbage_rarely() -> None:
    """At Python's default, a shard's rows and all that vLLM imports are scanned over and over."""
    gc.set_threshold(50_000)


class EngineWorker:
    def __init__(self) -> None:
        collect_garbage_rarely()
        self._worker: Worker | None = None
        self._kept: Engine | None = None
        self._calls: set[asyncio.Task[Any]] = set()

    async def call(self, method: str, *arguments: Any) -> Any:
        """A method of this class, or else of the job's worker."""
        if hasattr(self, method):
            return await getattr(self, method)(*arguments)
        task = asyncio.create_task(getattr(self._worker, method)(*arguments))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        return await task

    async def assign(self, work: Work) -> None:
        log_to_standard_output(work.access.secrets)
        self._worker = Worker(self._kept)
        await self._worker.assign(work)

    async def leave(self) -> bool:
        """Ends all that the job has here. Returns whether the engine can serve another."""
        for task in self._calls:
            task.cancel()
        if self._worker:
            self._kept = await self._worker.leave()
        self._worker = None
        log_to_standard_output(Secrets())
        is_well = await self.check()
        asyncio.get_running_loop().call_later(0.1, _collect_garbage)
        return is_well

    async def check(self) -> bool:
        """Whether the idle engine is well. A stalled one does not answer."""
        if self._kept is None or self._worker:
            return False
        try:
            await self._kept.reset()
        except Exception as error:
            log.warning("The warm engine is dead: %r", error)
            return False
        return True

    async def close(self) -> None:
        if self._worker:
            await self._worker.close()
        if self._kept:
            await self._kept.close()


def _collect_garbage() -> None:
    """A worker's rows and secrets hang in cycles, which an engine may have frozen with its own objects."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
