"""postgres_conn_id reaches the job, a retry and the publishing task, and its password nothing else."""

import asyncio
import json

import pytest

from airflow_provider_rayllm.operators import (
    PublishOutputOperator,
    RetryFailedShardsOperator,
    VLLMBatchInferenceOperator,
)
from airflow_provider_rayllm.spec.access import Access, Secrets
from airflow_provider_rayllm.spec.request import SECRETS_FILE, JobRequest
from tests.support.airflow_tasks import TaskRun
from tests.support.jobs import attempt_for

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("ray_connection")
def test_a_held_output_reaches_the_table_by_the_connection_alone(
    job, dashboard, set_connection, database, caplog
):
    set_connection("kb", **database.as_connection, extra={"sslmode": "disable", "cursor": "dictcursor"})
    job.write(2)
    settings = job.settings(output_table={"format": "postgres", "table": "replies"}, publish=False)
    on_ray = {"task_id": "a", "ray_conn_id": "ray", "poll_interval": 0.001}
    run = TaskRun(VLLMBatchInferenceOperator(**settings, **on_ray, postgres_conn_id="kb"))
    run.finish()
    sent = dashboard.job
    secrets = Secrets.parse(sent.files[SECRETS_FILE])
    assert secrets.redact(f"a {database.server.password}") == "a ***"
    caplog.set_level("INFO")
    status = asyncio.run(attempt_for(JobRequest.parse(sent.request), Access(secrets=secrets)).run())
    assert (status.summary.partitions_held, database("SELECT id FROM replies")) == (1, [])

    TaskRun(RetryFailedShardsOperator(output_path=str(job.output), **on_ray)).finish()
    assert dashboard.job.request["retry"]
    assert dashboard.job.files[SECRETS_FILE]["postgres"] == secrets.postgres

    TaskRun(PublishOutputOperator(task_id="b", output_path=str(job.output), postgres_conn_id="kb")).finish()
    assert database("SELECT id FROM replies ORDER BY 1") == [(0,), (1,)]
    assert run.xcom["rayllm_run"]["postgres_conn_id"] == "kb"
    seen = [json.dumps([sent.body, sent.request, run.xcom, run.log.getvalue(), caplog.text, repr(secrets)])]
    seen += [file.read_text("latin-1") for file in job.output.rglob("*") if file.is_file()]
    assert database.server.password not in "".join(seen)
