"""The life of a task that runs one Ray job: submit or attach, wait or defer, stop, and report."""

import inspect
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from airflow.providers.common.compat.sdk import (
    XCOM_RETURN_KEY,
    AirflowException,
    AirflowFailException,
    AirflowTaskTimeout,
    BaseOperator,
    Context,
    conf,
)

from airflow_provider_rayllm.client.cluster.api import Cluster, JobsApi
from airflow_provider_rayllm.client.cluster.prepare import with_absolute_paths
from airflow_provider_rayllm.client.cluster.progress import ProgressLines, describe_progress
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.client.cluster.submit import Owner, Submission, submit_or_attach
from airflow_provider_rayllm.client.cluster.watch import JobWatch
from airflow_provider_rayllm.errors import RayLLMError, describe, did_you_mean
from airflow_provider_rayllm.hooks._assets import METRICS_IN_EVENTS, emit_partition_events
from airflow_provider_rayllm.hooks._connections import Connections, OutputConnections
from airflow_provider_rayllm.hooks._metrics import emit_progress, emit_totals
from airflow_provider_rayllm.hooks.ray_job import cluster_of
from airflow_provider_rayllm.operators._approvals import announce_review
from airflow_provider_rayllm.operators._arguments import without_empty_values
from airflow_provider_rayllm.operators._links import (
    RayJobLink,
    ReportLink,
    announce_error,
    announce_job,
    announce_run,
    report_url,
    task_run_name,
)
from airflow_provider_rayllm.operators._rendering import KeepsText
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.places import hint_for
from airflow_provider_rayllm.spec.request import JobRequest, RetrySpec
from airflow_provider_rayllm.status.summary import JobStatus, Summary
from airflow_provider_rayllm.triggers.job import RayJobTrigger

# The trigger ends the task at the deadline. Airflow does so this much later, if no triggerer is running.
_DEFERRAL_GRACE_SECONDS = 120
_EMBEDDED_POLL_SECONDS = 1.0


class JobOperator(KeepsText, BaseOperator):
    """A subclass says what the work is."""

    operator_extra_links = (ReportLink(), RayJobLink())
    ui_color = "#cfe8fc"
    output_path: Any

    def __init__(self, *, deferrable: bool | None = None, poll_interval: float = 10, **kwargs: Any) -> None:
        try:
            super().__init__(**kwargs)
        except TypeError:
            self._refuse_unknown_arguments(kwargs)
            raise
        if not poll_interval > 0:
            raise ValueError(f"poll_interval is {poll_interval}, but must be a number of seconds above 0.")
        if deferrable is None:
            deferrable = conf.getboolean("operators", "default_deferrable", fallback=False)
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self._is_killed = False
        self._running: tuple[Cluster, JobWatch] | None = None

    def _resolve(self) -> tuple[JobSpec | RetrySpec, Connections]:
        raise NotImplementedError

    def _connections(self, fallback: dict[str, str] | None = None) -> Connections:
        given = {name: getattr(self, name) for name in Connections.model_fields}
        stored = {name: value for name, value in (fallback or {}).items() if name in given}
        return Connections.parse(stored | without_empty_values(given))

    def execute(self, context: Context) -> dict[str, Any]:
        # Airflow does not enforce the timeout of a deferred task, nor on a job whose worker has died.
        deadline = time.time() + self.execution_timeout.total_seconds() if self.execution_timeout else None
        with self._explaining_errors(context):
            stores = OutputConnections.part_of(self._connections())
            announce_run(context["ti"], str(stores.take_from(self.output_path)), stores, ray_job_url=None)
            submission, connections = self._prepare(context, deadline)
            if self.deferrable and connections.ray_conn_id:
                self._submit_and_defer(context, submission, connections, previous=None)
            if self.deferrable:
                self.log.info(
                    "This task waits instead of deferring: with no ray_conn_id, its Ray runs on this "
                    "worker and would end with the task's process."
                )
            status = self._wait(context, submission, connections)
        return self._finish(context, status, deadline)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        """Airflow calls this when the trigger has fired."""
        watch = JobWatch.model_validate(event["watch"])
        if event["verdict"] == "resubmit":
            with self._explaining_errors(context, watch.status):
                self._submit_and_defer(context, *self._prepare(context, watch.deadline), previous=watch)
        announce_job(context["ti"], watch)
        return self._finish(context, watch.status, watch.deadline)

    def on_kill(self) -> None:
        """SIGKILL follows in 5 s, so this asks for the stop and does not wait for it."""
        self._is_killed = True
        if self._running:
            cluster, watch = self._running
            with JobsApi(cluster) as api:
                watch.model_copy(deep=True).stop(api, "The task was killed", wait=0)

    def _prepare(self, context: Context, deadline: float | None) -> tuple[Submission, Connections]:
        work, connections = self._resolve()
        access = connections.access()
        instance = context["ti"]
        task = task_run_name(instance)
        request = JobRequest(
            run=work if isinstance(work, JobSpec) else None,
            retry=work if isinstance(work, RetrySpec) else None,
            **access.store_settings(),
            deadline=deadline,
            task_run=task,
            origin=connections.as_origin(),
        )
        owner = Owner(task, attempt=str(instance.try_number))
        return Submission(with_absolute_paths(request), access.secrets, owner), connections

    def _wait(self, context: Context, submission: Submission, connections: Connections) -> JobStatus:
        cluster = cluster_of(connections.ray_conn_id) if connections.ray_conn_id else None
        progress = ProgressLines(self._log_line)

        def on_status(status: JobStatus) -> None:
            if status.summary.state == "running" and progress.update(status):
                emit_progress(status.summary, self.dag_id, self.task_id)

        try:
            status = run_job(
                submission.request,
                submission.secrets,
                cluster,
                owner=submission.owner,
                poll_interval=min(self.poll_interval, math.inf if cluster else _EMBEDDED_POLL_SECONDS),
                on_line=self._log_line,
                on_status=on_status,
                on_submit=lambda cluster, watch: self._on_submit(context, connections, cluster, watch),
                is_cancelled=lambda: self._is_killed,
            )
            if self._running:
                announce_job(context["ti"], self._running[1])
            return status
        except AirflowTaskTimeout:
            if self._running:
                self._report(context, self._running[1].status)
            raise
        finally:
            self._running = None

    def _submit_and_defer(
        self, context: Context, submission: Submission, connections: Connections, previous: JobWatch | None
    ) -> None:
        assert connections.ray_conn_id
        cluster = cluster_of(connections.ray_conn_id)
        with JobsApi(cluster) as api:
            watch = submit_or_attach(api, submission, self._log_line, previous)
            self._on_submit(context, connections, cluster, watch)
            if self._is_killed:
                raise RayLLMError(watch.stop(api, "The task was killed", wait=0)[-1], code="stopped")
        seconds_left = watch.deadline and max(0, watch.deadline - time.time()) + _DEFERRAL_GRACE_SECONDS
        self.defer(
            trigger=RayJobTrigger(connections.as_origin(), watch.model_dump(mode="json"), self.poll_interval),
            method_name="execute_complete",
            timeout=timedelta(seconds=seconds_left) if seconds_left else None,
        )

    def _on_submit(
        self, context: Context, connections: Connections, cluster: Cluster, watch: JobWatch
    ) -> None:
        self._running = cluster, watch
        # Nobody has the token of an embedded Ray's dashboard.
        job_url = cluster.job_url(watch.submission_id) if connections.ray_conn_id else None
        stores = OutputConnections.part_of(connections)
        announce_run(context["ti"], watch.status.summary.output_path, stores, job_url)
        announce_job(context["ti"], watch)

    def _finish(self, context: Context, status: JobStatus, deadline: float | None = None) -> dict[str, Any]:
        summary = status.summary
        self._report(context, status)
        if summary.state == "succeeded":
            published = status.finished_partitions if status.may_publish else []
            if (status.is_a_trial or status.review) and not published:
                self.outlets = []  # Airflow gives an event to each asset that a succeeded task still names
            metrics = summary.model_dump(include=METRICS_IN_EVENTS)
            emit_partition_events(context, summary.output_path, published, metrics)
            return summary.model_dump(mode="json")
        error = f"{summary.error}\nThe report has more: {report_url(context['ti'])}"
        if not status.retryable:
            raise AirflowFailException(f"{error}\nAnother try would fail the same way.") from None
        if deadline and time.time() >= deadline:
            raise AirflowTaskTimeout(error)
        raise AirflowException(error) from None

    def _report(self, context: Context, status: JobStatus) -> None:
        if status.summary.rows_total:
            self._log_line(describe_progress(status))
        emit_totals(status.summary, self.dag_id, self.task_id)
        if status.review:
            announce_review(self, context["ti"], status)
        is_a_success = status.summary.state == "succeeded"
        # task.output["output_path"] reads this key. A task that publishes past a failed check needs it too.
        if self.do_xcom_push and (not self.multiple_outputs if is_a_success else status.review):
            context["ti"].xcom_push(key="output_path", value=status.summary.output_path)
        if status.summary.error:
            announce_error(context["ti"], status.summary.error, status.summary.error_code)
        if not is_a_success and self.do_xcom_push:  # a task that raises returns nothing
            context["ti"].xcom_push(key=XCOM_RETURN_KEY, value=status.summary.model_dump(mode="json"))

    @contextmanager
    def _explaining_errors(self, context: Context, status: JobStatus | None = None) -> Iterator[None]:
        """Ends the task as a failed job would, for an error that came before there was one."""
        try:
            yield
        except RayLLMError as error:
            status = status or JobStatus(summary=Summary(output_path=str(self.output_path)))
            status.summary.end("failed", str(error), error.code)
            status.retryable = error.retryable
            self._finish(context, status)
        except Exception as error:
            announce_error(
                context["ti"], f"The task met an unexpected error. {describe(error)}", "unexpected_error"
            )
            raise

    def _log_line(self, line: str) -> None:
        self.log.info("%s", line)

    def _refuse_unknown_arguments(self, arguments: dict[str, Any]) -> None:
        known = [
            name
            for cls in type(self).__mro__
            for name in inspect.signature(cls.__init__).parameters  # type: ignore[misc]
            if name not in ("self", "args", "kwargs")
        ]
        for name in arguments:
            if name not in known and not name.startswith("_"):
                hint = (hint_for if "input_column" in known else did_you_mean)(name, dict.fromkeys(known))
                raise TypeError(f"{type(self).__name__} has no argument {name!r}. {hint}") from None
