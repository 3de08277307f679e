"""The report's one route, and its guard."""

from typing import Annotated, Literal

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response

# Airflow mounts a plugin's app without any check, so the app itself guards every route.
app = FastAPI(
    openapi_url=None,
    dependencies=[
        Depends(requires_access_dag("GET")),
        Depends(requires_access_dag("GET", DagAccessEntity.XCOM)),
    ],
)


@app.get("/report/{dag_id}/{run_id:path}/{task_id}")
def report(
    request: Request,
    dag_id: str,
    run_id: str,
    task_id: str,
    map_index: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
    view: Literal["report", "retry", "failed-rows", "answers"] = "report",
) -> Response:
    # Imported here, in a thread, so that pyarrow's import does not hold up the server's event loop.
    from airflow_provider_rayllm.plugin.task_run import TaskKey
    from airflow_provider_rayllm.plugin.views import show

    task = TaskKey(dag_id=dag_id, run_id=run_id, task_id=task_id, map_index=map_index)
    return show(task, view, request.query_params)


@app.exception_handler(HTTPException)
def refusal(request: Request, error: HTTPException) -> Response:
    from airflow_provider_rayllm.plugin.task_run import TaskKey
    from airflow_provider_rayllm.plugin.views import refuse

    return refuse(TaskKey(**request.path_params), request.url.query, error.status_code)
