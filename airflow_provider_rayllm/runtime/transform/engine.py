"""An engine pool of one worker, which the threads of a Ray Data actor share."""

import asyncio
import concurrent.futures
import sys
import threading
from typing import Any, TypeVar

import pyarrow as pa

from airflow_provider_rayllm.engines.protocol import EngineLimits
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.remedies import advice_line
from airflow_provider_rayllm.runtime.dispatcher import Demand, Dispatcher
from airflow_provider_rayllm.runtime.host import EngineWorker
from airflow_provider_rayllm.runtime.pool.backend import WorkerHandle
from airflow_provider_rayllm.runtime.pool.engine_pool import EnginePool, NoRoomError
from airflow_provider_rayllm.runtime.pool.meter import Meter
from airflow_provider_rayllm.runtime.pool.ray_backend import RayBackend
from airflow_provider_rayllm.runtime.scheduler import Scheduler
from airflow_provider_rayllm.runtime.transform.blocks import BlockAccount, BlockWork
from airflow_provider_rayllm.runtime.transform.plan import Plan

Result = TypeVar("Result")

_BLOCK_RETRIES = 2
_CLOSE_SECONDS = 20


class _BlockDispatcher(Dispatcher):
    """Blocks keep coming, and the other actors' pools share them."""

    def __init__(self, plan: Plan, meter: Meter, placed: concurrent.futures.Future[None]) -> None:
        super().__init__(plan.group, BlockWork(plan), Scheduler(_BLOCK_RETRIES), meter)
        self._plan, self._placed = plan, placed
        self.planned.set()

    is_finished, rows_left = False, None

    @property
    def rows_expected(self) -> int:
        return (self._plan.rows or 0) * len(self._plan.models) or sys.maxsize

    def is_served_elsewhere(self) -> bool:
        return not self._placed.done() and self._plan.placed_workers() > 0

    async def assign(self, worker: WorkerHandle, slot: int) -> None:
        if not self._placed.done():
            self._placed.set_result(None)
        await super().assign(worker, slot)

    async def add(self, account: BlockAccount, row_fields: set[str]) -> None:
        # The model loads on first use, so a dataset that is all in the checkpoint costs no engine.
        if not self.demand.done():
            self.demand.set_result(Demand(account.rows, row_fields))
        self.scheduler.add(account, together=len(account.shard.steps))
        await self.wake_the_engines()


class SharedEngine:
    def __init__(self, plan: Plan) -> None:
        self._loop, placed = asyncio.new_event_loop(), concurrent.futures.Future[None]()
        self._closed = threading.Event()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._pool = asyncio.run_coroutine_threadsafe(self._run(plan, placed), self._loop)
        self._result_of(placed)

    async def _run(self, plan: Plan, placed: concurrent.futures.Future[None]) -> None:
        meter, backend = Meter(), RayBackend(EngineWorker, is_the_driver=False)
        self._dispatcher = _BlockDispatcher(plan, meter, placed)
        try:
            await EnginePool(backend, plan.group.pool, plan.placement, self._dispatcher, meter).run()
        except NoRoomError as error:
            raise RayLLMError(
                f"{error} Chained transforms run at the same time: call materialize() between them to let "
                f"them take turns.{advice_line(error.code)}",
                code=error.code,
            ) from None
        finally:
            self._closed.set()

    def answer(
        self, account: BlockAccount, row_fields: set[str]
    ) -> tuple[dict[int, list[pa.Table]], EngineLimits]:
        asyncio.run_coroutine_threadsafe(self._dispatcher.add(account, row_fields), self._loop).result()
        return self._result_of(account.result)

    def _result_of(self, future: concurrent.futures.Future[Result]) -> Result:
        both: list[concurrent.futures.Future[Any]] = [future, self._pool]
        concurrent.futures.wait(both, return_when="FIRST_COMPLETED")
        if not future.done():
            self._pool.result()  # it only ever ends with an error
        return future.result()

    def close(self) -> None:
        self._pool.cancel()
        self._closed.wait(_CLOSE_SECONDS)
