"""What a task said of its job, from Airflow's database."""

from __future__ import annotations

import json
from contextlib import suppress

from airflow.models.xcom import XComModel
from airflow.providers.common.compat.sdk import XCom
from airflow.utils.session import create_session
from pydantic import BaseModel, Field
from sqlalchemy import select

from airflow_provider_rayllm.hooks._access import resolve_access
from airflow_provider_rayllm.operators._links import RUN_XCOM_KEY
from airflow_provider_rayllm.spec.access import Access


class TaskRun(BaseModel):
    output_path: str = Field(min_length=1)
    aws_conn_id: str | None = None
    ray_job_url: str | None = None


def read_task_run(dag_id: str, run_id: str, task_id: str, map_index: int) -> TaskRun | None:
    query = select(XComModel.value).filter_by(
        dag_id=dag_id, run_id=run_id, task_id=task_id, map_index=map_index, key=RUN_XCOM_KEY
    )
    with create_session() as session:
        row = session.execute(query).first()
    if row is None:
        return None
    value = row.value
    with suppress(TypeError, ValueError):  # some versions store JSON as text
        value = json.loads(value)
    if isinstance(value, str):  # a custom XCom backend's reference to the value
        value = XCom.deserialize_value(row)
    try:
        return TaskRun.model_validate(value)
    except ValueError:
        return None


def access_of(run: TaskRun) -> Access:
    return resolve_access(run.aws_conn_id)
