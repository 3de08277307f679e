"""Lends planning, which runs on threads, the CPUs of the cluster."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.documents.bundling import Spread
from airflow_provider_rayllm.runtime.pool.backend import Backend
from airflow_provider_rayllm.spec.access import Access


def spread_over(connect: Callable[[], Backend], access: Access) -> Spread:
    """It connects at its first use, on this event loop's thread."""
    loop = asyncio.get_running_loop()

    async def connected() -> Backend:
        return connect()

    def spread(function: Callable[[Store, Any], Any], items: Sequence[Any]) -> list[Any]:
        backend = asyncio.run_coroutine_threadsafe(connected(), loop).result()
        return backend.spread(partial(_with_storage, function, access), items)

    return spread


def _with_storage(function: Callable[[Store, Any], Any], access: Access, item: Any) -> Any:
    return function(Storage(access), item)
