"""The buttons on a task's page."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.providers.common.compat.sdk import BaseOperatorLink, XCom, conf, redact

from airflow_provider_rayllm.status.task_job import JOB_XCOM_KEY, TaskJob

if TYPE_CHECKING:
    from airflow.providers.common.compat.sdk import BaseOperator, TaskInstanceKey

    from airflow_provider_rayllm.client.cluster.watch import JobWatch
    from airflow_provider_rayllm.hooks._connections import StoreConnections

RUN_XCOM_KEY = "rayllm_run"
"""Holds ``output_path``, the stores' connections and ``ray_job_url``, from the start of a try."""
ERROR_XCOM_KEY = "rayllm_error"
"""Holds the ``try_number``, ``error`` and ``error_code`` of a try that failed."""


class ReportLink(BaseOperatorLink):
    name = "Report"

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        return report_url(ti_key)


class RayJobLink(BaseOperatorLink):
    name = "Ray job"

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        run = XCom.get_value(ti_key=ti_key, key=RUN_XCOM_KEY) or {}
        return str(run.get("ray_job_url") or "")


def announce_run(instance: Any, output_path: str, stores: StoreConnections, ray_job_url: str | None) -> None:
    """Airflow stores a task's links when the task ends. We do it now, so that they work while it runs."""
    run = {
        "output_path": output_path,
        "aws_conn_id": None,
        **stores.changed_fields(),
        "ray_job_url": ray_job_url,
    }
    instance.xcom_push(key=RUN_XCOM_KEY, value=run)
    instance.xcom_push(key=ReportLink().xcom_key, value=report_url(instance))
    if ray_job_url:
        instance.xcom_push(key=RayJobLink().xcom_key, value=ray_job_url)


def announce_job(instance: Any, watch: JobWatch) -> None:
    status = watch.status
    job = TaskJob(
        name=watch.metadata.get("rayllm_job"),
        output_path=status.summary.output_path,
        partitions=[*status.finished_partitions, *status.unfinished_partitions],
        refused=status.refused_partitions,
    )
    instance.xcom_push(key=JOB_XCOM_KEY, value=job.model_dump())


def announce_error(instance: Any, error: str, code: str | None) -> None:
    failure = {"try_number": instance.try_number, "error": redact(error), "error_code": code}
    instance.xcom_push(key=ERROR_XCOM_KEY, value=failure)


def task_run_name(instance: Any) -> str:
    """The same for every try."""
    index = f"[{instance.map_index}]" if instance.map_index not in (None, -1) else ""
    return f"{instance.dag_id}/{instance.run_id}/{instance.task_id}{index}"


def report_url(instance: Any) -> str:
    base_url = (conf.get("api", "base_url", fallback="") or "").rstrip("/")
    path = "/".join(quote(part, safe="") for part in (instance.dag_id, instance.run_id, instance.task_id))
    map_index = -1 if instance.map_index is None else instance.map_index
    return f"{base_url}/rayllm/report/{path}?map_index={map_index}"
