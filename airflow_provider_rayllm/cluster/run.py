"""Run a request to its end, in this process."""

from __future__ import annotations

import os
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack

from airflow_provider_rayllm.checkpoint.summary import JobStatus
from airflow_provider_rayllm.cluster.api import Cluster, JobsApi
from airflow_provider_rayllm.cluster.embedded import embedded_ray
from airflow_provider_rayllm.cluster.prepare import for_embedded_ray, with_absolute_paths
from airflow_provider_rayllm.cluster.submit import Owner, Submission, stop_own_jobs, submit_or_attach
from airflow_provider_rayllm.cluster.watch import JobWatch
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.spec.request import JobRequest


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
    on_status: Callable[[JobStatus], None] = _ignore,
    on_submit: Callable[[Cluster, JobWatch], None] = _ignore,
) -> JobStatus:
    """Run ``request`` on ``cluster``, or else on an embedded Ray, and return its last status.

    A job that fails is a status whose summary says why. A `RayLLMError` means that no job could be
    submitted. Any other exception that arrives meanwhile, such as Ctrl-C, stops the job on its way out.
    """
    secrets = secrets or Secrets()
    request = with_absolute_paths(request)

    def log(line: str) -> None:
        on_line(secrets.redact(line))

    with ExitStack() as stack:
        if cluster is None:
            request = for_embedded_ray(request, secrets)
            log("Starting a private Ray on this machine.")
            cluster = stack.enter_context(embedded_ray()).cluster
        api = stack.enter_context(JobsApi(cluster))
        submission = Submission(request, secrets, owner or _this_command(request))
        watch = None
        try:
            verdict = "resubmit"
            while verdict != "done":
                if verdict == "resubmit":
                    previous, watch = watch, None
                    watch = submit_or_attach(api, submission, log, previous)
                    on_submit(cluster, watch)
                assert watch is not None
                poll = watch.poll(api)
                for line in poll.lines:
                    log(line)
                on_status(_redacted(watch.status, secrets))
                verdict = poll.verdict
                if verdict == "wait":
                    time.sleep(watch.seconds_to_next_poll(poll_interval))
        except RayLLMError:
            raise
        except BaseException:
            if watch is None:
                stop_own_jobs(api, submission)
            else:
                for line in watch.stop(api, "The run was interrupted"):
                    log(line)
                on_status(_redacted(watch.status, secrets))
            raise
        assert watch is not None
        return watch.status


def _redacted(status: JobStatus, secrets: Secrets) -> JobStatus:
    summary = status.summary
    summary.error = summary.error and secrets.redact(summary.error)
    summary.failed_shards = {name: secrets.redact(cause) for name, cause in summary.failed_shards.items()}
    return status


def _this_command(request: JobRequest) -> Owner:
    task = f"user {os.getuid()} on {socket.gethostname()}, for {request.output_path}"
    return Owner(task, attempt=uuid.uuid4().hex[:8])
