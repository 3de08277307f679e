"""Workers as Ray actors, each in a placement group of its own.

These are plain actors and not a Ray Data pool: docs/architecture.md says why.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from airflow_provider_rayllm.engines.vllm.gpu_memory import gpu_bytes
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.runtime.pool.backend import Handover, WarmEngines
from airflow_provider_rayllm.runtime.pool.failure import EngineFailure, WorkerLostError
from airflow_provider_rayllm.runtime.pool.matching import Listed
from airflow_provider_rayllm.runtime.pool.packing import GPU
from airflow_provider_rayllm.runtime.pool.placement import NOTHING, Placement, Resources
from airflow_provider_rayllm.runtime.pool.ray_warm_pool import (
    list_engines,
    new_lifeline,
    start_a_warm_pool,
    stop_engines,
    warm_pool_of,
)

_CLOSE_SECONDS = 8
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
# Engines that stay need a group, which is what their warm pool removes, even if they ask for no resource.
_NEXT_TO_NOTHING = {"memory": 1024.0}


def join_the_cluster() -> None:
    if config := json.loads(os.environ.get(_JOB_CONFIG, "{}")):
        # That folder holds the request and its secrets. Workers would inherit it, and a warm one keep it.
        config["runtime_env"].pop("working_dir", None)
        os.environ[_JOB_CONFIG] = json.dumps(config)
    ray.init(address="auto", ignore_reinit_error=True, logging_level=logging.WARNING)


class RayBackend:
    """For one pool."""

    def __init__(self, worker_class: type, is_private: bool = False, is_the_driver: bool = True) -> None:
        """A process that is not the driver may die while its job goes on, so its groups need a warm pool."""
        self.worker_class, self.is_the_driver = ray.remote(worker_class), is_the_driver
        self.can_grow, self.warm = not is_private, None if is_private else self
        self._warm_pool_name: str | None = None
        self._warm_pool: Any = None
        self._numbers, self.has_offered = itertools.count(1), False

    @cached_property
    def lifeline(self) -> list[Any]:
        return new_lifeline()

    def nodes(self) -> list[Resources]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def free_resources(self) -> Resources:
        return dict(ray.available_resources())

    def reserve(self, placement: Placement, may_stay: bool) -> RayReservation:
        bundles, name = placement.bundles, ""
        if bundles == [NOTHING]:  # even a hundredth of a CPU would keep a whole one from other tasks
            if not may_stay:
                return RayReservation(self, placement)
            placement = replace(placement, bundles=[_NEXT_TO_NOTHING])
        if may_stay or not self.is_the_driver:
            if self._warm_pool is None:
                self._warm_pool_name, self._warm_pool = start_a_warm_pool(self.lifeline, may_stay)
            name = f"{self._warm_pool_name}-{next(self._numbers)}"
        lifetime = "detached" if may_stay else None
        group = ray.util.placement_group(placement.bundles, placement.strategy, name, lifetime)
        return RayReservation(self, placement, group, name, self._warm_pool if may_stay else None)

    def spread(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        alive = [node for node in ray.nodes() if node["Alive"]]
        idle = [node["NodeID"] for node in [node for node in alive if node["Resources"].get("CPU")] or alive]
        # They reserve no CPU, since engines that start meanwhile, or stay warm, may hold them all.
        task, waiting = ray.remote(num_cpus=0)(_call), deque(enumerate(items))
        running, results = dict[Any, tuple[int, str]](), dict[int, Any]()
        while waiting or running:
            while waiting and idle:
                (number, item), node = waiting.popleft(), idle.pop()
                there = NodeAffinitySchedulingStrategy(node, soft=True)
                running[task.options(scheduling_strategy=there).remote(function, item)] = number, node
            (done,), _ = ray.wait(list(running))
            number, node = running.pop(done)
            try:
                results[number] = ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise error.cause if isinstance(error.cause, RayLLMError) else error from None
            idle.append(node)
        return [results[number] for number in range(len(items))]

    async def close(self) -> None:
        if self._warm_pool and self.has_offered:
            with suppress(ray.exceptions.RayError):
                await self._warm_pool.dismiss.remote()
        elif self._warm_pool:
            ray.kill(self._warm_pool)

    @property
    def runtime_env(self) -> Mapping[str, Any]:
        return dict(ray.get_runtime_context().runtime_env)

    async def listing(self) -> list[Listed]:
        return await list_engines(but_for=None if self.has_offered else self._warm_pool_name)

    async def take(self, name: str, keep_seconds: float) -> tuple[RayReservation, Handover] | None:
        try:
            warm_pool = warm_pool_of(name)
            handover = await warm_pool.take.remote(name, self.lifeline, keep_seconds)
        except (ValueError, ray.exceptions.RayError):
            return None
        if handover is None:
            return None
        for worker in handover.engines.workers:
            worker.log_to_this_job()
        return RayReservation(
            self, handover.engines.placement, handover.engines.group, name, warm_pool
        ), handover

    async def stop(self, name: str) -> bool:
        return await stop_engines(name)


class RayReservation:
    def __init__(
        self,
        backend: RayBackend,
        placement: Placement,
        group: Any = None,
        name: str = "",
        warm_pool: Any = None,
    ) -> None:
        """One that has a ``warm_pool`` can outlive the job."""
        self._backend, self._placement, self._group = backend, placement, group
        self._name, self._warm_pool, self._strategy = name, warm_pool, "SPREAD"
        if group:
            self._strategy = PlacementGroupSchedulingStrategy(
                group, placement.actor_bundle, placement_group_capture_child_tasks=True
            )

    async def ready(self) -> list[str]:
        if self._group is None:
            return []
        await self._group.ready()
        node_of = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        bundles = enumerate(self._placement.bundles)
        return [node_of[index] for index, bundle in bundles for _ in range(int(bundle.get("GPU", 0)))]

    def launch(self, engines: int) -> RayWorker:
        share = self._placement.actor_options(engines) if self._group else {"num_cpus": 0}
        # The pool restarts workers itself, since it has to bound that and hand their rows on.
        options = {"max_restarts": 0, "scheduling_strategy": self._strategy}
        lifetime = "detached" if self._warm_pool else None
        return RayWorker(self._backend.worker_class.options(**share, **options, lifetime=lifetime).remote())

    def release(self) -> None:
        if self._group:
            ray.util.remove_placement_group(self._group)
        if self._warm_pool:
            self._warm_pool.forget.remote(self._name)

    async def offer(self, engines: WarmEngines) -> None:
        own = ray.util.placement_group_table(self._group)["bundles_to_node_id"].values()
        nodes = [node["Resources"] for node in ray.nodes() if node["NodeID"] in own]
        engines = replace(engines, placement=self._placement, nodes=nodes, group=self._group)
        self._backend.has_offered = True
        with suppress(ray.exceptions.RayError):  # then `keep` fails too, and says so
            await self._warm_pool.watch.remote(self._name, engines, self._backend.lifeline)

    async def keep(self) -> bool:
        # Only a driver has a summary. The idle time after a transform is booked by the next job.
        with suppress(ray.exceptions.RayError):
            if await self._warm_pool.put_back.remote(self._name, is_booked=self._backend.is_the_driver):
                return True
        self.release()
        return False


def _call(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


def _measure_gpu(_actor: object) -> GPU:
    here = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    return GPU(gpu_bytes(), resources.get("CPU", 0) / resources["GPU"])


class RayWorker:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await self._actor.call.remote(method, *arguments)
        except ray.exceptions.RayError as error:
            raise WorkerLostError(_failure_behind(error)) from None

    async def gpu(self) -> GPU:
        try:
            gpu: GPU = await self._actor.__ray_call__.remote(_measure_gpu)
        except ray.exceptions.RayError:
            return GPU(memory=None, cores=0)
        return gpu

    async def close(self) -> None:
        try:
            with suppress(WorkerLostError, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self.call("close")
        finally:
            ray.kill(self._actor)

    def log_to_this_job(self) -> None:
        self._actor.__ray_call__.remote(_mark_the_log, ray.get_runtime_context().get_job_id())


def _mark_the_log(_actor: object, job_id: str) -> None:
    """Ray sends a worker's output to the job that such a line named last."""
    for stream in (sys.stdout, sys.stderr):
        print(f":job_id:{job_id}", file=stream, flush=True)


def _failure_behind(error: Exception) -> EngineFailure:
    text = str(error).strip()
    if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
        return EngineFailure(
            "fatal", f"The worker met an unexpected error. {text[-1800:]}", code="unexpected_error"
        )
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return EngineFailure(
            "killed", "Ray killed the worker because its node ran out of memory. Lower rows_per_shard."
        )
    if "its owner has died" in text:  # this process, such as an actor that Ray Data is done with
        return EngineFailure("fatal", "Ray has ended the process that started the worker.")
    # Only a node that lives can report this. Ray's text then lists causes that it cannot tell apart.
    if "worker process has died" in text:
        return EngineFailure(
            "killed",
            "The worker's process was killed or crashed, while its node lives on. Something outside "
            "ended it, such as the kernel when memory runs out, or native code failed.",
        )
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return EngineFailure("lost", "The worker cannot be reached: its process, node or network is gone.")
    return EngineFailure("lost", f"The worker was lost. {text.splitlines()[-1].strip()[:500]}")
