"""The warm pool as a detached actor. One job starts it, and it lives until its reservations are gone.

It also frees the placement groups of a job whose process was killed, where Ray itself would not.
"""

import asyncio
import os
import uuid
import warnings
from collections.abc import Container
from contextlib import suppress
from typing import Any

import ray

from airflow_provider_rayllm.runtime.pool.matching import Listed
from airflow_provider_rayllm.runtime.pool.warm_pool import WarmPool

_NAMESPACE = "rayllm-wardens"
_LOOK_SECONDS = 0.5
_LIST_SECONDS = 3
_LIFELINE_SECONDS = 60
_ON_THE_HEAD = {"node:__internal_head__": 0.0001}


def new_lifeline() -> list[Any]:
    """An object is lost with the process that owns it. In a list, Ray passes it on as a reference."""
    return [ray.put(None)]


def start_a_warm_pool(lifeline: list[Any], keeps_engines: bool) -> tuple[str, Any]:
    """Its name, which those of its groups must start with, and the actor."""
    name = uuid.uuid4().hex[:8]
    options = {"name": name, "namespace": _NAMESPACE, "lifetime": "detached", "max_restarts": -1}
    # Engines end with their warm pool, so the loss of some other worker node must not take it.
    where = {"num_cpus": 0, "resources": _ON_THE_HEAD if keeps_engines else {}}
    warm_pool: Any = ray.remote(ReservationWarmPool).options(**options, **where).remote(name)
    warm_pool.serve.remote(
        lifeline
    )  # Ray logs an error if a restartable actor is constructed with a reference
    return name, warm_pool


def warm_pool_of(reservation: str) -> Any:
    """Raises `ValueError` if it has ended."""
    return ray.get_actor(reservation.partition("-")[0], _NAMESPACE)


async def list_engines(but_for: str | None = None) -> list[Listed]:
    """Of every warm pool on the cluster that answers."""

    async def ask(name: str) -> list[Listed]:
        with suppress(ValueError, TimeoutError, ray.exceptions.RayError):
            async with asyncio.timeout(_LIST_SECONDS):
                return list(await warm_pool_of(name).listing.remote())
        return []

    actors = ray.util.list_named_actors(all_namespaces=True)
    names = [one["name"] for one in actors if one["namespace"] == _NAMESPACE and one["name"] != but_for]
    return [one for listed in await asyncio.gather(*map(ask, names)) for one in listed]


async def stop_engines(reservation: str) -> bool:
    with suppress(ValueError, ray.exceptions.RayError):
        return bool(await warm_pool_of(reservation).stop.remote(reservation))
    return False


class ReservationWarmPool(WarmPool):
    def __init__(self, name: str) -> None:
        super().__init__(_remove_group, _is_alive)
        # Two false warnings for the job's log: we get on a thread, and Ray calls its old name itself.
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"
        warnings.filterwarnings("ignore", module="ray.runtime_context")
        context = ray.get_runtime_context()
        self._name, self._itself = name, context.current_actor
        # After a restart it no longer knows who has what.
        self._has_a_pool = not context.was_current_actor_reconstructed
        self._lifeline: asyncio.Future[list[Any]] = asyncio.Future()
        self._running = asyncio.ensure_future(self._run())

    async def serve(self, lifeline: list[Any]) -> None:
        self._lifeline.set_result(lifeline)

    async def dismiss(self) -> None:
        """Its pool has ended."""
        self._has_a_pool = False

    async def _run(self) -> None:
        try:
            while self._has_a_pool and await self._its_pool_lives():
                await self._look_and_wait()
            self._remove_its_groups(but_for=self._entries)
            while self._entries:
                await self._look_and_wait()
        finally:
            self._remove_its_groups(but_for=())
            await asyncio.sleep(_LOOK_SECONDS)  # for its last answers
            ray.kill(self._itself)

    async def _its_pool_lives(self) -> bool:
        """A pool that was killed while we started never sends its lifeline."""
        sent, _ = await asyncio.wait([self._lifeline], timeout=_LIFELINE_SECONDS)
        return bool(sent) and await _is_alive(self._lifeline.result())

    async def _look_and_wait(self) -> None:
        await self.look()
        await asyncio.sleep(_LOOK_SECONDS)

    def _remove_its_groups(self, but_for: Container[str]) -> None:
        for group in ray.util.placement_group_table().values():
            if group["name"].startswith(f"{self._name}-") and group["name"] not in but_for:
                _remove_group(group["name"])


async def _is_alive(lifeline: list[Any]) -> bool:
    try:
        await asyncio.to_thread(ray.get, lifeline)
    except ray.exceptions.ObjectLostError:
        return False
    return True


def _remove_group(name: str) -> None:
    with suppress(ValueError):  # it is gone already
        ray.util.remove_placement_group(ray.util.get_placement_group(name))
