"""Waits that several packages share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from airflow_provider_rayllm.errors import StorageError

Result = TypeVar("Result")


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


@asynccontextmanager
async def bounded_storage_wait(seconds: float) -> AsyncIterator[None]:
    """A hung network mount never returns an error, and would hold the GPUs for ever."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise StorageError(
            f"Storage did not answer in {seconds:g} s. Check the mount or the server."
        ) from None


async def all_or_none(work: Sequence[Awaitable[Result]]) -> list[Result]:
    """Like ``gather``, but the first error cancels the rest."""
    if len(work) == 1:
        return [await work[0]]
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
