"""The live report and its other views. The caller names a task, and only that names the output."""

from collections.abc import Mapping
from typing import Literal
from urllib.parse import quote, urlencode, urlsplit

from airflow.configuration import conf
from fastapi.responses import HTMLResponse, Response, StreamingResponse

from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.operators._links import task_run_name
from airflow_provider_rayllm.plugin.task_run import (
    TaskKey,
    TaskRun,
    access_for,
    read_failed_task,
    read_task_job,
    read_task_run,
    read_try,
)
from airflow_provider_rayllm.provider_info import RETRY_DAG_ID
from airflow_provider_rayllm.status.answers.query import Query, QueryError
from airflow_provider_rayllm.status.overview import NoOutputError
from airflow_provider_rayllm.status.report.failed_rows import as_csv, read_failed_rows
from airflow_provider_rayllm.status.report.live import LivePage
from airflow_provider_rayllm.status.report.page import (
    render_answers,
    render_notice,
    render_report,
    render_retry_form,
)

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'self'",  # the page itself carries the rest
    "X-Content-Type-Options": "nosniff",
}


def show(
    task: TaskKey, view: Literal["report", "retry", "failed-rows", "answers"], parameters: Mapping[str, str]
) -> Response:
    run = read_task_run(task)
    live = _live_page(task, run)
    if run is None:
        text = "The report appears here once a task of this provider has started."
        return _page(render_notice("This task has no job", text, live), 404)
    try:
        access = access_for(run)
        storage = Storage(access)
        if view == "failed-rows":
            rows = read_failed_rows(storage, live.read_overview(storage, run.output_path))
            headers = {**_HEADERS, "Content-Disposition": 'attachment; filename="failed-rows.csv"'}
            return StreamingResponse(as_csv(rows), media_type="text/csv", headers=headers)
        if view == "answers":
            return _page(render_answers(storage, run.output_path, live, Query.parse(parameters)))
        if view == "retry":
            connections = run.model_dump(exclude={"output_path", "ray_job_url"}, exclude_none=True)
            return _page(render_retry_form(storage, run.output_path, live, connections))
        return _page(render_report(storage, run.output_path, s3_endpoint=access.s3.endpoint_url, live=live))
    except NoOutputError:
        text = (
            f"The API server finds no checkpoints of this task in {run.output_path}. A job writes them once "
            "it has planned its work. A local folder must be mounted on the API server too."
        )
        return _page(render_notice("This task has written nothing", text, live), 404)
    except QueryError as error:
        return _page(render_notice("There is no such page of answers", str(error), live), 400)
    except RayLLMError as error:
        return _page(render_notice("The API server cannot read the output", str(error), live), 502)


def refuse(task: TaskKey, query: str, status: int) -> Response:
    back = urlencode({"next": f"{_report_path(task)}?{query}".removesuffix("?")})
    if status == 401:
        title, text = "You are not logged in to Airflow", "The report is shown once you are."
    else:
        title, text = "You may not see this report", "It needs the right to read this DAG and its XComs."
    login_url = f"{_airflow_root()}/api/v2/auth/login?{back}"
    return _page(render_notice(title, text, LivePage(), login_url=login_url), status)


def _live_page(task: TaskKey, run: TaskRun | None) -> LivePage:
    is_mapped, this_try, failed_task = task.map_index >= 0, read_try(task), read_failed_task(task)
    log = "{}/dags/{}/runs/{}/tasks/{}".format(_airflow_root(), *_quoted(task))
    links = {"Task log": f"{log}/mapped/{task.map_index}" if is_mapped else log}
    if run and run.ray_job_url and run.ray_job_url.startswith(("http://", "https://")):
        links["Ray job"] = run.ray_job_url
    to_repair = failed_task or (task if this_try and this_try.has_failed else None)
    return LivePage(
        f"{task.dag_id} / {task.task_id}{f' [{task.map_index}]' if is_mapped else ''} / {task.run_id}",
        links,
        this_try,
        address=_report_address(task),
        repairs=_report_address(failed_task) if failed_task else None,
        for_the_script={
            "root": _airflow_root(),
            "retryDag": conf.get("rayllm", "retry_dag_id", fallback=RETRY_DAG_ID),
            "task": task.model_dump(),
            "failedTask": to_repair and to_repair.model_dump(),
        },
        task_run=task_run_name(task),
        job=read_task_job(task),
    )


def _report_address(task: TaskKey) -> str:
    return f"{_report_path(task)}?map_index={task.map_index}"


def _report_path(task: TaskKey) -> str:
    return "{}/rayllm/report/{}/{}/{}".format(_airflow_root(), *_quoted(task))


def _quoted(task: TaskKey) -> list[str]:
    return [quote(part, safe="") for part in (task.dag_id, task.run_id, task.task_id)]


def _airflow_root() -> str:
    return urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")


def _page(html: str, status: int = 200) -> HTMLResponse:
    return HTMLResponse(html, status, _HEADERS)
