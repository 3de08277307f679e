"""One try of a task, run as a whole job in this process, with what Airflow would then hold of it."""

import asyncio
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from airflow_provider_rayllm.operators._links import announce_job
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.report.live import LivePage, TaskTry
from airflow_provider_rayllm.status.task_job import TaskJob
from tests.support.jobs import attempt_for


def run_try(settings, task_run="backfill/run/answer", access=None):
    """Its page. The job runs on a thread, since a browser's event loop may hold this one."""
    started_at, name, xcom = time.time(), uuid.uuid4().hex, {}
    request = JobRequest(run=JobSpec.parse(settings), task_run=task_run, job_name=name)
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(lambda: asyncio.run(attempt_for(request, access).run())).result()
    instance = SimpleNamespace(xcom_push=lambda key, value: xcom.update(value))
    announce_job(instance, SimpleNamespace(status=status, metadata={"rayllm_job": name}))
    summary = status.summary
    state = "success" if summary.state == "succeeded" else "failed"
    this_try = TaskTry(state, 1, started_at, time.time(), summary.error, summary.error_code)
    return LivePage(task_run, this_try=this_try, task_run=task_run, job=TaskJob(**xcom))
