"""Runs a pool for each of a job's models, while that model has rows to answer.

Every model with rows asks the cluster for its workers, so models run side by side wherever there is room.
Engines that wait for another model's answers give their room up if that model gets none.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan, decode_schema
from airflow_provider_rayllm.engines.factory import create_engine
from airflow_provider_rayllm.engines.vllm.install import is_cpu_build
from airflow_provider_rayllm.io.sources.locations import input_folders
from airflow_provider_rayllm.io.storage.paths import join, normalize
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.file_shard import FileShard
from airflow_provider_rayllm.planner.free_answers import FreeAnswers, Settled
from airflow_provider_rayllm.planner.inputs import may_hold_messages
from airflow_provider_rayllm.planner.model import ResolvedModel, description_of
from airflow_provider_rayllm.planner.passes import EngineGroup, Pass, passes_of
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.runtime.accounts import PartitionAccount
from airflow_provider_rayllm.runtime.dispatcher import Demand, Dispatcher
from airflow_provider_rayllm.runtime.file_work import FileWork
from airflow_provider_rayllm.runtime.interleaving import Interleaver
from airflow_provider_rayllm.runtime.messages import Report
from airflow_provider_rayllm.runtime.pool.backend import Backend
from airflow_provider_rayllm.runtime.pool.engine_pool import EnginePool
from airflow_provider_rayllm.runtime.pool.meter import Meter
from airflow_provider_rayllm.runtime.pool.placement import plan_placement
from airflow_provider_rayllm.runtime.proxy.errands import EmbeddingWork, SamplingWork
from airflow_provider_rayllm.runtime.proxy.stage import ProxyStage
from airflow_provider_rayllm.runtime.router import Router
from airflow_provider_rayllm.spec.columns import about
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.columns import row_sampling_fields
from airflow_provider_rayllm.tasks.prompt import PromptBuilder

# A worker that there is room for has it by then.
_PLACED_WITHIN_SECONDS = 1


class _Shift(Dispatcher):
    """One pool's time with a model's rows. Once it has ended, new rows take a new one."""

    pool: EnginePool
    task: asyncio.Task[None]

    def __init__(self, fleet: Fleet, group: EngineGroup, work: FileWork, meter: Meter) -> None:
        super().__init__(group, work, fleet.router.schedulers[group], meter)
        self._fleet, self._has_ended = fleet, False
        self._in_the_way_since: float | None = None

    @property
    def is_finished(self) -> bool:
        if self._has_ended or not super().is_finished:
            self._in_the_way_since = None
        elif not self._fleet.router.will_need(self._group):
            self._has_ended = True
        elif self._fleet.is_stuck:
            self._in_the_way_since = self._in_the_way_since or time.monotonic()
            self._has_ended = time.monotonic() - self._in_the_way_since > _PLACED_WITHIN_SECONDS
        else:
            self._in_the_way_since = None
        return self._has_ended

    @property
    def rows_expected(self) -> int:
        """With those that wait for an earlier pass."""
        return (
            self._fleet.router.rows_left_for(self._group) if self.planned.is_set() else super().rows_expected
        )

    @property
    def awaits_the_driver(self) -> bool:
        return self._fleet.router.has_more_to_lend

    def _log_what_is_new(self, report: Report) -> None:
        if not isinstance(self._work, EmbeddingWork):  # a text that is cut for a proxy is whole for the model
            super()._log_what_is_new(report)

    def is_served_elsewhere(self) -> bool:
        return any(one.pool.is_placed for one in self._fleet.shifts.values() if one is not self)


class Fleet:
    def __init__(
        self,
        job: Job,
        models: Sequence[ResolvedModel],
        router: Router,
        storage: Store,
        meter: Meter,
        connect: Callable[[], Backend],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        """What it gives to ``spawn`` is cancelled when the job ends."""
        self._job, self._models, self.router, self._storage = job, models, router, storage
        self._meter, self._connect, self._spawn = meter, connect, spawn
        self._passes, self.shifts = passes_of(models, job.pool), dict[EngineGroup, _Shift]()
        proxied = ((one, at) for one in self._passes for at in one.steps if job.steps[at].proxy)
        self._proxies = [ProxyStage(job, one, at, router, storage) for one, at in proxied]
        self._encoders = [proxy.encoders for proxy in self._proxies]
        groups = [*(one.group for one in self._passes), *self._encoders]
        self._is_wanted = {group: asyncio.Event() for group in groups}
        self._made_by, self._waking = description_of(models), dict[EngineGroup, asyncio.Task[None]]()

    @property
    def is_stuck(self) -> bool:
        """No model that has rows has a worker."""
        with_rows = (one for one in self.shifts.values() if not one.scheduler.is_finished)
        return not (self.router.has_more_to_lend or any(one.pool.is_placed for one in with_rows))

    def start_early(self, rows: int) -> None:
        """While the input is still being planned, for a job that is sure to need its first step's engines."""
        self._start(
            self._passes[0].group, Demand(rows), input_folders(self._job.source.input_paths, self._storage)
        )

    async def run(self, partitions: list[PartitionAccount], check_the_budget: Callable[[], None]) -> None:
        """Returns once every shard has ended."""
        job, storage = self._job, self._storage
        plans = [one.work.plan for one in partitions if one.pending]
        output = normalize(job.sink.output_path)
        own = [(Layout(join(output, one.work.name)), one.work.plan) for one in partitions]
        free = FreeAnswers(storage, job, Wanted.of(job, self._models), own)
        await asyncio.to_thread(free.leave_out_what_is_copied)
        await self._try_the_endpoints()
        work = FileWork(job, self._models[0].access, made_by=self._made_by)
        self._meter.enter_stage("finishing")
        self.router.on_lent = self._on_lent
        self.router.held = {proxy.model_pass for proxy in self._proxies}
        self.router.begin(self._passes)

        def settle(shard: FileShard) -> Settled | None:
            if settled := free.settle(shard):
                for proxy in (one for one in self._proxies if one.model_pass not in self.router.held):
                    proxy.answer(shard, settled)
            return settled

        async def calibrate(held: Pass) -> None:
            await asyncio.gather(
                *(self._spawn(one.prepare()) for one in self._proxies if one.model_pass is held)
            )
            self.router.release(held)

        async def route() -> None:
            await self.router.run(settle, partial(work.publish_the_file, storage))
            for event in self._is_wanted.values():
                event.set()

        tasks = [self._spawn(self._serve(group, plans, check_the_budget)) for group in self._is_wanted]
        tasks += [self._spawn(calibrate(held)) for held in self.router.held]
        for task in (await asyncio.wait([*tasks, self._spawn(route())], return_when="FIRST_EXCEPTION"))[0]:
            task.result()

    async def _try_the_endpoints(self) -> None:
        """Their workers would find a wrong one only after another model's rows are paid for."""
        groups = dict.fromkeys(one.group for one in self._passes)
        for group in groups if len(groups) > 1 else ():
            if group.pool.endpoint and self.router.rows_left_for(group):
                await _warm_up(group)

    def _on_lent(self, group: EngineGroup) -> None:
        self._is_wanted[group].set()
        if (shift := self.shifts.get(group)) and (group not in self._waking or self._waking[group].done()):
            self._waking[group] = asyncio.create_task(shift.wake_the_engines())

    async def _serve(
        self, group: EngineGroup, plans: list[Plan], check_the_budget: Callable[[], None]
    ) -> None:
        while group in self.shifts or not self.router.is_finished:
            if group not in self.shifts and self.router.schedulers[group].is_finished:
                self._is_wanted[group].clear()
                await self._is_wanted[group].wait()
                continue
            if group not in self.shifts:
                check_the_budget()
                self._meter.enter_stage("running")  # connecting is part of the wait for resources
                self._start(group, *self._demand(group, plans))
            self._meter.enter_stage("running")
            (shift := self.shifts[group]).planned.set()
            if shift.interleaver:
                self._spawn(shift.interleaver.run())
            await asyncio.wait([shift.task])
            del self.shifts[group]
            shift.task.result()
            if self.shifts:
                self._meter.enter_stage("running")

    def _start(self, group: EngineGroup, demand: Demand, media_folders: list[str]) -> None:
        job, backend, access = self._job, self._connect(), next(iter(group.models.values())).access
        kind = EmbeddingWork if group in self._encoders else SamplingWork if self._proxies else FileWork
        work = kind(job, access, media_folders, self._made_by, group)
        self.shifts[group] = shift = _Shift(self, group, work, self._meter)
        if (
            len(job.steps) == 1
            and not (job.step.conditions or self._proxies)
            and task_of(job.step).gains_from_order
        ):
            shift.interleaver = Interleaver(shift.scheduler, partial(work.load, self._storage))
        shift.demand.set_result(demand)
        placement = plan_placement(group.pool, backend.nodes(), is_cpu_build())
        shift.pool = EnginePool(backend, group.pool, placement, shift, self._meter)
        shift.task = self._spawn(shift.pool.run())

    def _demand(self, group: EngineGroup, plans: list[Plan]) -> tuple[Demand, list[str]]:
        """With the folders that rows may name images and recordings in."""
        steps, schemas = group.steps.values(), map(decode_schema, {plan.input_schema for plan in plans})
        row_fields = {
            name for schema in schemas for step in steps for name in row_sampling_fields(step, schema)
        }
        with_images = (
            plan
            for plan in plans
            if any(step.media_config or may_hold_messages(plan, step) for step in steps)
        )
        inputs = dict.fromkeys(path for plan in with_images for path in plan.spec.input_paths)
        demand = Demand(max(self.router.rows_left_for(group), 1), row_fields)
        return demand, input_folders(list(inputs), self._storage)


async def _warm_up(group: EngineGroup) -> None:
    engine = create_engine(group.engine_setup(0, None))
    try:
        for step in group.steps.values():
            with about(step):
                await engine.start(PromptBuilder(task_of(step).step_of_calls).warm_up())
    finally:
        await engine.close()
