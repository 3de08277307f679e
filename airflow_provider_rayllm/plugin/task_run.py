"""What a task said of its try and its job, from Airflow's database."""

import json
from contextlib import suppress
from typing import Any, TypeVar

from airflow.models.connection import Connection
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.providers.common.compat.sdk import AirflowNotFoundException, XCom
from airflow.utils.session import create_session
from pydantic import BaseModel, Field
from sqlalchemy import select

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.hooks._connections import StoreConnections
from airflow_provider_rayllm.operators._links import ERROR_XCOM_KEY, RUN_XCOM_KEY
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.status.report.live import TaskTry
from airflow_provider_rayllm.status.task_job import JOB_XCOM_KEY, TaskJob

Model = TypeVar("Model", bound=BaseModel)


class TaskKey(BaseModel):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1


class TaskRun(BaseModel):
    output_path: str = Field(min_length=1)
    aws_conn_id: str | None = None
    gcp_conn_id: str | None = None
    azure_conn_id: str | None = None
    ray_job_url: str | None = None


class _Error(BaseModel):
    try_number: int
    error: str
    error_code: str | None = None


def read_try(task: TaskKey) -> TaskTry | None:
    columns = TaskInstance.state, TaskInstance.try_number, TaskInstance.start_date, TaskInstance.end_date
    with create_session() as session:
        row = session.execute(select(*columns).filter_by(**task.model_dump())).first()
        is_paused = session.scalar(select(DagModel.is_paused).filter_by(dag_id=task.dag_id))
        run_state = session.scalar(select(DagRun.state).filter_by(dag_id=task.dag_id, run_id=task.run_id))
    if row is None:
        return None
    # Airflow wipes a try's XComs only when the next one starts.
    failure = _read_xcom(task, ERROR_XCOM_KEY, _Error)
    error = (
        failure.model_dump(exclude={"try_number"}) if failure and failure.try_number == row.try_number else {}
    )
    started_at, ended_at = (date.timestamp() if date else 0 for date in (row.start_date, row.end_date))
    return TaskTry(
        row.state,
        row.try_number,
        started_at,
        ended_at,
        dag_is_paused=bool(is_paused),
        dag_run_is_queued=run_state == "queued",
        **error,
    )


def read_task_run(task: TaskKey) -> TaskRun | None:
    return _read_xcom(task, RUN_XCOM_KEY, TaskRun)


def read_task_job(task: TaskKey) -> TaskJob | None:
    return _read_xcom(task, JOB_XCOM_KEY, TaskJob)


def read_failed_task(retry: TaskKey) -> TaskKey | None:
    """The task from whose report this DAG run was started."""
    with create_session() as session:
        conf = session.scalar(select(DagRun.conf).filter_by(dag_id=retry.dag_id, run_id=retry.run_id))
    return _valid((conf or {}).get("failed_task"), TaskKey)


def _read_xcom(task: TaskKey, key: str, model: type[Model]) -> Model | None:
    with create_session() as session:
        row = session.execute(select(XComModel.value).filter_by(**task.model_dump(), key=key)).first()
    if row is None:
        return None
    value = row.value
    with suppress(TypeError, ValueError):  # some versions store JSON as text
        value = json.loads(value)
    if isinstance(value, str):  # a custom XCom backend's reference to the value
        value = XCom.deserialize_value(row)
    return _valid(value, model)


def _valid(value: object, model: type[Model]) -> Model | None:
    try:
        return model.model_validate(value)
    except ValueError:
        return None


def access_for(run: TaskRun) -> Access:
    return StoreConnections(**run.model_dump(include=set(StoreConnections.model_fields))).store_access(_find)


def _find(conn_id: str) -> Any:
    """Hooks cannot reach the database from the API server of Airflow 3.1.0, so this asks the model."""
    try:
        return Connection.get_connection_from_secrets(conn_id)
    except AirflowNotFoundException:
        raise ConfigError(
            f"The API server finds no connection {conn_id!r}. One that is defined by a variable "
            "or in a secrets backend must be defined for the API server too."
        ) from None
