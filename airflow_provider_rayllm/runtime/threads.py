"""Storage calls run on threads, so that they never block an event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.pool import Timeouts
from airflow_provider_rayllm.waiting import bounded_storage_wait

Result = TypeVar("Result")

# Most of them wait for the store. asyncio's own pool has only a few more than there are cores.
_THREADS = 32


class StorageThreads:
    def __init__(self, access: Access, timeouts: Timeouts) -> None:
        self._storage, self._pool = Storage(access, timeouts.storage), ThreadPoolExecutor(_THREADS)
        self._limit = timeouts.stall + timeouts.storage

    async def run(self, call: Callable[..., Result], *arguments: Any) -> Result:
        """``call`` gets the storage as its first argument."""
        async with bounded_storage_wait(self._limit):
            return await asyncio.wrap_future(self._pool.submit(call, self._storage, *arguments))

    def close(self) -> None:
        self._storage.stop_waiting()
        self._pool.shutdown(wait=False, cancel_futures=True)
