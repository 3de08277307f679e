"""Submit or attach: whoever asks for work that is already running joins that job."""

import hashlib
import json
import re
import shlex
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_rayllm.client.cluster.api import ClusterError, JobsApi
from airflow_provider_rayllm.client.cluster.packages import python_of, upload_job
from airflow_provider_rayllm.client.cluster.watch import OUTAGE_SECONDS, JobWatch, stop_job
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.summary import JobStatus, Summary

_DRIVER = "airflow_provider_rayllm.runtime.driver"
_OLDEST_RAY = (2, 58)
# A wrong address should fail soon, but a head that has just restarted is waited for as in an outage.
_FIRST_CONTACT_SECONDS = 20.0
_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Owner:
    """Who asks for a job."""

    task: str
    """The same for every try."""
    attempt: str


@dataclass(frozen=True)
class Submission:
    request: JobRequest
    secrets: Secrets
    owner: Owner


def work_hash(request: JobRequest) -> str:
    """Derived from the work alone, so a try that crashed before it saved anything can be found."""
    work = request.model_dump(mode="json", include={"run", "retry", "s3", "azure"})
    if database := request.origin.get("postgres_conn_id"):
        work["postgres"] = database
    return hashlib.sha256(json.dumps(work).encode()).hexdigest()[:16]  # order can change answers


def submit_or_attach(
    api: JobsApi, submission: Submission, log: Callable[[str], None], previous: JobWatch | None = None
) -> JobWatch:
    """Start watching the job that does this work. ``previous`` watched one that was lost."""
    give_up_at = time.time() + (OUTAGE_SECONDS if previous else _FIRST_CONTACT_SECONDS)
    give_up_at = min(give_up_at, submission.request.deadline or give_up_at)
    while True:
        try:
            submission_id, metadata = _find_or_submit(api, submission, log)
            break
        except ClusterError as error:
            # Safe even if the submit went through and its answer was lost: the next round finds the job.
            if not error.retryable or time.time() >= give_up_at:
                raise
            time.sleep(_RETRY_SECONDS)
        except Exception:
            raise
        except BaseException:  # Ctrl-C or the task's timeout, maybe just after the job was accepted
            _stop_own_jobs(api, submission)
            raise
    summary = Summary(output_path=submission.request.output_path)
    return JobWatch(
        submission_id=submission_id,
        metadata=metadata,
        task=submission.owner.task,
        attempt=submission.owner.attempt,
        since=time.time(),
        deadline=submission.request.deadline,
        resubmissions=previous.resubmissions + 1 if previous else 0,
        status=JobStatus(summary=summary, phase="starting the job"),
    )


def _stop_own_jobs(api: JobsApi, submission: Submission) -> None:
    with suppress(ClusterError):
        for job in api.jobs():
            if not job.has_ended and job.metadata.get("rayllm_task") == submission.owner.task:
                stop_job(api, job.submission_id, job.metadata, wait=0)


def _find_or_submit(
    api: JobsApi, submission: Submission, log: Callable[[str], None]
) -> tuple[str, dict[str, str]]:
    check_version(api.ray_version())
    request, owner = submission.request, submission.owner
    prefix = f"rayllm-{work_hash(request)}-"
    while True:
        jobs = api.jobs()
        same_work = [job for job in jobs if re.fullmatch(rf"{prefix}\d+", job.submission_id)]
        for job in jobs:
            if not job.has_ended and job not in same_work and job.metadata.get("rayllm_task") == owner.task:
                log(f"Stopping Ray job {job.submission_id}, which an earlier try left with other settings.")
                stop_job(api, job.submission_id, job.metadata)
        for job in same_work:
            if not job.has_ended:
                whose = f"{job.metadata.get('rayllm_task')}, try {job.metadata.get('rayllm_attempt')}"
                log(f"Attaching to Ray job {job.submission_id}, which already does this work ({whose}).")
                return job.submission_id, job.metadata
        generation = 1 + max((int(job.submission_id.removeprefix(prefix)) for job in same_work), default=0)
        submission_id = f"{prefix}{generation}"
        metadata = {
            "rayllm_task": owner.task,
            "rayllm_attempt": owner.attempt,
            "rayllm_job": uuid.uuid4().hex[:16],
            "rayllm_output": request.output_path,
            "rayllm_deadline": str(request.deadline or ""),
        }
        named = request.model_copy(update={"job_name": metadata["rayllm_job"]})
        runtime_env = upload_job(api, named, submission.secrets)
        entrypoint = f"exec {shlex.quote(python_of(api, runtime_env))} -m {_DRIVER}"
        if api.submit(submission_id, entrypoint, runtime_env, metadata):
            log(f"Submitted Ray job {submission_id}.")
            return submission_id, metadata
        time.sleep(_RETRY_SECONDS / 10)  # another client took the id, and the next round attaches


def check_version(version: str) -> None:
    if tuple(int(number) for number in re.findall(r"\d+", version)[:2]) < _OLDEST_RAY:
        oldest = ".".join(map(str, _OLDEST_RAY))
        raise ConfigError(f"The cluster runs Ray {version}, but the job needs {oldest} or newer. Upgrade it.")
