"""One attempt at a request: plan, run the engines, and account for it."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, Literal, TypeVar

from airflow_provider_rayllm.checkpoint.layout import Layout, shard_name
from airflow_provider_rayllm.errors import Cause, RayLLMError, StaleOutputError, code_of, describe
from airflow_provider_rayllm.io.storage.paths import join, normalize, relative_to
from airflow_provider_rayllm.io.storage.proof import prove_conditional_writes
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.model import ResolvedModel, resolve_models
from airflow_provider_rayllm.planner.pieces.cutter import Cutter
from airflow_provider_rayllm.planner.planner import Planner
from airflow_provider_rayllm.planner.preflight import check_run
from airflow_provider_rayllm.planner.retry import plan_retry
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.planner.warnings import (
    warn_of_days_without_input,
    warn_of_repeated_ids,
    warn_of_templates,
)
from airflow_provider_rayllm.planner.work import PartitionWork
from airflow_provider_rayllm.runtime.accounts import PartitionAccount
from airflow_provider_rayllm.runtime.counts import fill_in_this_attempt
from airflow_provider_rayllm.runtime.fleet import Fleet
from airflow_provider_rayllm.runtime.logs import FirstWarnings
from airflow_provider_rayllm.runtime.pool.backend import Backend
from airflow_provider_rayllm.runtime.pool.meter import Meter
from airflow_provider_rayllm.runtime.router import Router
from airflow_provider_rayllm.runtime.run_record import RunRecord, note_the_review
from airflow_provider_rayllm.runtime.spending import Budget, BudgetSpentError, Prices
from airflow_provider_rayllm.runtime.spread import spread_over
from airflow_provider_rayllm.runtime.tracker import PartitionTracker
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import Job, JobSpec
from airflow_provider_rayllm.spec.pool import Timeouts
from airflow_provider_rayllm.spec.request import JobRequest, RetrySpec
from airflow_provider_rayllm.status.approval import approval_text
from airflow_provider_rayllm.status.counts import fill_in_checks, fill_in_counts
from airflow_provider_rayllm.status.runs import Run, read_own_runs
from airflow_provider_rayllm.status.summary import JobStatus, Summary
from airflow_provider_rayllm.tasks.row_function.process import with_return_type

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_STATUS_SECONDS, _RECORD_SECONDS = 2, 10
# If reading the input takes longer than this, the engines start meanwhile.
_QUICK_PLAN_SECONDS, _AT_ONCE_SECONDS = 5, 0.05


class Attempt:
    def __init__(
        self,
        request: JobRequest,
        access: Access,
        connect: Callable[[], Backend],
        emit: Callable[[JobStatus], None],
    ) -> None:
        """``connect`` is called only if an engine is needed, or documents must be read."""
        access = access.model_copy()
        self._request, self._access, self._connect, self._emit = request, access, connect, emit
        self._storage, self._meter = Storage(access), Meter(self._stop_if_the_tokens_cost_too_much)
        self._trackers: list[PartitionTracker] = []
        self._partition_names: list[str] = []
        self._tasks: list[asyncio.Task[Any]] = []
        self._record: RunRecord | None = None
        self._stop_requested = asyncio.Event()
        self._budget: Budget | None = None
        self._budget_error: BudgetSpentError | None = None
        self._prices = Prices()
        self._warnings, self._id_checks = FirstWarnings(access.secrets), list[asyncio.Task[None]]()

    def stop(self) -> None:
        self._stop_requested.set()

    async def run(self) -> JobStatus:
        work = asyncio.create_task(self._work())
        stopping = asyncio.create_task(self._stop_requested.wait())
        reporting = asyncio.create_task(self._report_regularly())
        deadline = self._request.deadline
        await asyncio.wait(
            [work, stopping], timeout=deadline and deadline - time.time(), return_when="FIRST_COMPLETED"
        )
        state: Literal["succeeded", "failed", "stopped"] = "failed"
        error: BaseException | None
        if work.done():
            error = work.exception()
            if error and not isinstance(error, RayLLMError):
                log.error("The job met an unexpected error.", exc_info=error)
        else:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)
            state = "failed" if self._budget_error else "stopped"
            why = "was stopped" if stopping.done() else "reached its deadline (execution_timeout)"
            error = self._budget_error or RayLLMError(
                f"The job {why}. Finished rows are saved, and the next try resumes.", code="stopped"
            )
        if self._budget and self._budget_error:  # the engines have saved more since
            error = self._budget.error(self._status().summary) or error
        self._storage.stop_waiting()
        if error:
            for tracker in self._trackers:
                await tracker.abandon("stopped" if state == "stopped" else "failed", self._cause_of(error))
        stopping.cancel()
        reporting.cancel()
        return await self._conclude(state, error)

    async def _conclude(self, state: Any, error: BaseException | None) -> JobStatus:
        errors = [partition.error for partition in self._partitions() if partition.error]
        status = self._status()
        summary = status.summary
        summary.state = "succeeded"
        if error or errors:
            more = f"\n{len(errors) - 1} more partition(s) failed." if len(errors) > 1 and not error else ""
            cause = self._cause_of(error or errors[0])
            summary.end(state, cause.text + more, cause.code)
            if isinstance(error, StaleOutputError):
                status.refused_partitions = [relative_to(one, summary.output_path) for one in error.folders]
            status.retryable = any(getattr(one, "retryable", True) for one in ([error] if error else errors))
        elif summary.projection:
            log.info(
                "This was a trial. The full job: %s", summary.projection.model_dump_json(exclude_none=True)
            )
        elif summary.advice:
            log.info("Limited by %s. %s", summary.limited_by, summary.advice)
        status.phase, status.seconds_left = "", None
        status.finished_partitions = [one.work.name for one in self._partitions() if one.ended == "complete"]
        status.unfinished_partitions = sorted({*self._partition_names} - {*status.finished_partitions})
        if gated := [one for one in self._partitions() if one.work.plan.spec.is_gated]:
            await self._add_the_review(status, gated)
        if self._record:
            await self._record.store(summary)
        self._emit(status)
        return status

    async def _add_the_review(self, status: JobStatus, gated: list[PartitionAccount]) -> None:
        status.may_publish = any(one.work.plan.spec.publish for one in self._partitions())
        reviews = {one.work.name: one.work.review for one in gated if one.work.review}
        waiting = {one.work.name: one.unpublished for one in gated if one.unpublished}
        for name in (one.work.name for one in gated):
            folder = join(status.summary.output_path, name)
            status.review_ids[folder] = reviews[name].id if name in reviews else ""
        if task := self._request.task_run:
            status.tries_with_other_ids = await asyncio.to_thread(
                note_the_review, self._storage, status, task
            )
        text = await asyncio.to_thread(approval_text, self._storage, status.summary, reviews, waiting)
        status.review = self._access.secrets.redact(text)

    def _cause_of(self, error: BaseException) -> Cause:
        return Cause(self._access.secrets.redact(describe(error)), code_of(error))

    async def _work(self) -> None:
        try:
            with self._warnings:
                if self._request.run:
                    await self._run(self._request.run)
                elif self._request.retry:
                    await self._retry(self._request.retry)
                await asyncio.gather(*self._id_checks)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, spec: JobSpec) -> None:
        self._access.retry_timeout = spec.timeouts.storage
        await self._open_budget(spec.as_job())
        job = (await with_return_type(spec)).as_job()
        checked = await asyncio.to_thread(check_run, self._storage, job, self._access, self._request.task_run)
        self._partition_names = [one.name for one in checked.partitions]
        warn_of_days_without_input(job, checked.partitions)
        job = job.with_steps(model.step for model in checked.models)
        fleet = self._fleet(job, checked.models, Router(job))
        wanted, origin = await asyncio.to_thread(Wanted.of, job, checked.models), self._request.origin
        spread, cutter = spread_over(self._connect, self._access), Cutter(job, lambda: checked.models)
        planner = await asyncio.to_thread(Planner, self._storage, job, wanted, origin, None, spread, cutter)
        new_rows: list[int] = []
        planning = self._spawn(asyncio.to_thread(planner.plan, checked.partitions, new_rows.append))
        # The columns of documents are known, so reading them can show nothing wrong with the job.
        seconds = _AT_ONCE_SECONDS if job.source.input_options.reads_whole_files else _QUICK_PLAN_SECONDS
        while not (await asyncio.wait([planning], timeout=seconds))[0] and not new_rows:
            pass
        # What rows may set decides how the engine starts, and a proxy which one does. Only the plan tells.
        is_known = not (any(step.sampling_column or step.proxy for step in job.steps) or job.step.conditions)
        if not planning.done() and checked.columns_look_right and is_known and not self._budget:
            await asyncio.to_thread(  # the planner does so only once it has read everything
                prove_conditional_writes, self._storage, Layout(normalize(job.sink.output_path)).checkpoints
            )
            fleet.start_early(max(new_rows[-1], job.pool.min_workers))
        tracker, upkeep = await self._track(job, await planning, fleet.router)
        self._warn(job, tracker)
        await self._serve(fleet, tracker, upkeep)

    def _spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        self._tasks.append(task := asyncio.create_task(work))
        return task

    def _fleet(self, job: Job, models: list[ResolvedModel], router: Router) -> Fleet:
        return Fleet(job, models, router, self._storage, self._meter, self._connect, self._spawn)

    def _warn(self, job: Job, tracker: PartitionTracker) -> None:
        partitions = [partition.work for partition in tracker.partitions]
        warn_of_templates(job, (work.plan for work in partitions))
        self._id_checks.append(self._spawn(warn_of_repeated_ids(self._storage, job, partitions)))

    async def _open_budget(self, job: Job) -> None:
        limits, self._prices = job.budget, Prices.of(job)
        if limits.max_gpu_hours or limits.max_cost:
            name = self._request.task_run
            runs = await asyncio.to_thread(read_own_runs, self._storage, job.sink.output_path) if name else []
            tries = [run.summary for run in runs if run.task_run == name]
            self._budget = Budget(limits.max_gpu_hours, tries, limits.max_cost, self._prices.gpu_hour)

    def _stop_if_the_tokens_cost_too_much(self) -> None:
        """At each report of a worker, since an endpoint can spend much between two statuses."""
        if self._budget and self._budget.is_spent_by(self._meter.token_cost):
            self._stop_if_spent(self._status().summary)

    def _stop_if_spent(self, summary: Summary) -> None:
        if self._budget and (error := self._budget.error(summary)):
            self._budget_error = error
            self.stop()

    def _check_the_budget(self) -> None:
        if self._budget and (error := self._budget.error(self._status().summary)):
            raise error

    async def _retry(self, retry: RetrySpec) -> None:
        def resolve(job: Job) -> list[ResolvedModel]:
            return resolve_models(job.steps, job.pool, self._access)

        self._access.retry_timeout = Timeouts.parse(retry.overrides.get("timeouts", {})).storage
        spread = spread_over(self._connect, self._access)
        groups = await asyncio.to_thread(plan_retry, self._storage, retry, resolve, time.time(), spread)
        self._partition_names = [work.name for group in groups for work in group.partitions]
        await self._open_budget(groups[0].job)
        # All at once, so that those which wait their turn are not taken for abandoned.
        tracked = [await self._track(one.job, one.partitions, Router(one.job)) for one in groups]
        for job, (tracker, upkeep) in zip((group.job for group in groups), tracked, strict=True):
            self._access.retry_timeout, fleet = job.pool.timeouts.storage, None
            if not tracker.router.is_finished:
                models = await asyncio.to_thread(resolve, job)
                self._warn(job, tracker)
                fleet = self._fleet(job.with_steps(model.step for model in models), models, tracker.router)
            await self._serve(fleet, tracker, upkeep)

    async def _track(
        self, job: Job, partitions: list[PartitionWork], router: Router
    ) -> tuple[PartitionTracker, asyncio.Task[None]]:
        tracker = PartitionTracker(partitions, router)
        self._trackers.append(tracker)
        rows = sum(one.rows for one in tracker.partitions)
        resumed = sum(one.resumed.rows for one in tracker.partitions)
        log.info("%d rows in %d partition(s), of which %d are already done.", rows, len(partitions), resumed)
        if skipped := sum(one.planned.rows_skipped for one in tracker.partitions):
            log.log(
                logging.INFO if rows else logging.WARNING, "The filters leave out %d other rows.", skipped
            )
        if not rows and (untried := sum(one.planned.rows_untried for one in tracker.partitions)):
            log.warning("The sample holds none of the %d rows. Raise sample, or use limit.", untried)
        if any(work.claim for work in partitions) and not self._record:
            summary, price = self._status().summary, job.budget.gpu_hour_price
            run = Run(
                started_at=self._meter.started_at,
                summary=summary,
                model=job.step.model,
                gpu_hour_price=price,
                task_run=self._request.task_run,
                job_name=self._request.job_name,
                partitions=self._partition_names,
            )
            self._record = RunRecord(Storage(self._access, 0), self._meter, run)  # it is worth no waiting
            await self._record.store(summary)
        return tracker, self._spawn(tracker.run())

    async def _serve(
        self, fleet: Fleet | None, tracker: PartitionTracker, upkeep: asyncio.Task[None]
    ) -> None:
        if fleet:
            answering = self._spawn(fleet.run(tracker.partitions, self._check_the_budget))
            for task in (await asyncio.wait([answering, upkeep], return_when="FIRST_COMPLETED"))[0]:
                task.result()
            await answering
        self._meter.enter_stage("finishing")
        await upkeep

    def _partitions(self) -> list[PartitionAccount]:
        return [partition for tracker in self._trackers for partition in tracker.partitions]

    def _status(self) -> JobStatus:
        partitions = self._partitions()
        failures = {
            shard_name(one.work.name, number): self._access.secrets.redact(cause.text)
            for one in partitions
            for number, cause in one.failures.items()
        }
        summary = Summary(output_path=normalize(self._request.output_path), warnings=self._warnings.texts)
        fill_in_counts(summary, [partition.progress() for partition in partitions], failures)
        summary.partitions_done = sum(partition.ended == "complete" for partition in partitions)
        summary.partitions_held = sum(partition.unpublished is not None for partition in partitions)
        fill_in_checks(summary, {partition.work.name: partition.work.review for partition in partitions})
        self._meter.fill_in(summary)
        fill_in_this_attempt(summary, partitions, self._meter)
        self._prices.fill_in(summary, self._meter.token_cost)
        if is_a_trial := any(partition.planned.is_a_trial for partition in partitions):
            self._prices.project(summary, sum(one.planned.rows_untried for one in partitions))
        rate = summary.rows_per_second
        return JobStatus(
            summary=summary,
            phase=self._meter.phase,
            is_a_trial=is_a_trial,
            seconds_left=round((summary.rows_total - summary.rows_done) / rate, 1) if rate else None,
        )

    async def _report_regularly(self) -> None:
        stored_at = time.monotonic()
        while True:
            status = self._status()
            self._emit(status)
            if status.summary.gpus:
                self._stop_if_spent(status.summary)
            is_due = time.monotonic() - stored_at >= _RECORD_SECONDS
            if self._record and (is_due or self._record.phase != status.phase):
                stored_at = time.monotonic()
                await self._record.store(status.summary)
            elif self._record:
                self._record.extend_timeline()
            # A status is a kilobyte of log, and a backfill can take days.
            await asyncio.sleep(_STATUS_SECONDS if self._meter.seconds < 600 else _RECORD_SECONDS)
