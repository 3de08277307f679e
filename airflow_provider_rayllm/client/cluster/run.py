"""Run a request to its end, in this process."""

import os
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack

from airflow_provider_rayllm.client.cluster.api import Cluster, JobsApi
from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from airflow_provider_rayllm.client.cluster.prepare import for_embedded_ray, with_absolute_paths
from airflow_provider_rayllm.client.cluster.submit import Owner, Submission, submit_or_attach, work_hash
from airflow_provider_rayllm.client.cluster.watch import JobWatch
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.summary import JobStatus
from airflow_provider_rayllm.tasks import task_of


def _ignore(*_: object) -> None:
    pass


def run_job(
    request: JobRequest,
    secrets: Secrets | None = None,
    cluster: Cluster | None = None,
    *,
    owner: Owner | None = None,
    poll_interval: float = 0.5,
    on_line: Callable[[str], None] = _ignore,
    on_status: Callable[[JobStatus], object] = _ignore,
    on_submit: Callable[[Cluster, JobWatch], None] = _ignore,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> JobStatus:
    """Run ``request`` on ``cluster``, or else on an embedded Ray, and return its last status.

    A job that fails is a status whose summary says why. A `RayLLMError` means that no job could be
    submitted. An interruption, such as Ctrl-C or a task's timeout, stops the job on its way out.
    """
    secrets = secrets or Secrets()
    request = with_absolute_paths(request)
    ray = None

    def log(line: str) -> None:
        on_line(secrets.redact(line))

    def report(watch: JobWatch, lines: list[str]) -> None:
        for line in lines:
            log(line)
        watch.redact(secrets)
        on_status(watch.status)

    def follow(api: JobsApi, watch: JobWatch) -> bool:
        """False if the job is to be submitted again."""
        while not is_cancelled():
            poll = watch.poll(api)
            if poll.verdict == "wait" and ray and (cause := ray.cause_of_death()):
                watch.end("failed", cause)
                poll.verdict = "done"
            report(watch, poll.lines)
            if poll.verdict != "wait" and not is_cancelled():
                return poll.verdict == "done"
            _sleep(watch.seconds_to_next_poll(poll_interval), is_cancelled)
        report(watch, watch.stop(api, "The task was killed"))
        return True

    with ExitStack() as stack:
        if cluster is None:
            request = for_embedded_ray(request, secrets)
            log("Starting a private Ray on this machine.")
            ray = stack.enter_context(embedded_ray())
            cluster = ray.cluster
        elif request.run:
            task_of(request.run)  # refuses here what the driver would refuse
        api = stack.enter_context(JobsApi(cluster))
        submission = Submission(request, secrets, owner or _this_command(request))
        watch = None
        while True:
            watch = submit_or_attach(api, submission, log, previous=watch)
            try:
                on_submit(cluster, watch)
                if follow(api, watch):
                    return watch.status
            except Exception:
                raise  # a fault of the client's is no reason to stop the job: the next try attaches
            except BaseException:
                report(watch, watch.stop(api, "The run was interrupted or timed out"))
                raise


def _sleep(seconds: float, is_cancelled: Callable[[], bool]) -> None:
    """In slices, because a signal handler can safely set a flag but not an event."""
    wake_at = time.monotonic() + seconds
    while not is_cancelled() and (left := wake_at - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))


def _this_command(request: JobRequest) -> Owner:
    # Only the same command is another try. A retry or a run with other settings must not stop this one.
    task = f"user {os.getuid()} on {socket.gethostname()}, command {work_hash(request)}"
    return Owner(task, attempt=uuid.uuid4().hex[:8])
