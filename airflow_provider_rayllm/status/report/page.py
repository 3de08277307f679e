"""Renders the report as one HTML document that loads nothing."""

import base64
import hashlib
import json
import re
from functools import cache
from importlib.resources import files
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import jinja2
from markupsafe import Markup, escape

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.status.answers.query import Query
from airflow_provider_rayllm.status.overview import Overview, read_overview
from airflow_provider_rayllm.status.plans import load_plan
from airflow_provider_rayllm.status.report import formats
from airflow_provider_rayllm.status.report.advice import advise, command_for
from airflow_provider_rayllm.status.report.answers import answers_card, answers_page
from airflow_provider_rayllm.status.report.chart import throughput_chart
from airflow_provider_rayllm.status.report.failed_rows import as_csv, examples_among, read_failed_rows
from airflow_provider_rayllm.status.report.grid import read_grid
from airflow_provider_rayllm.status.report.live import LivePage, lead_with
from airflow_provider_rayllm.status.runs import cost_of, read_runs
from airflow_provider_rayllm.status.summary import Projection

_FAILED_ROWS_SHOWN, _FAILED_ROWS_IN_A_FILE = 25, 10_000


def render_report(
    storage: Store,
    output_path: str,
    *,
    s3_endpoint: str | None = None,
    gpu_hour_price: float | None = None,
    live: LivePage | None = None,
) -> str:
    overview = live.read_overview(storage, output_path) if live else read_overview(storage, output_path)
    runs = overview.own.runs if overview.own else read_runs(storage, output_path, overview.partitions)
    plan = load_plan(storage, overview.newest_partition)
    failed_rows = list(islice(read_failed_rows(storage, overview, is_a_glance=True), _FAILED_ROWS_SHOWN))
    advice = advise(storage, overview)
    lead = lead_with(live.this_try, overview, advice) if live and live.this_try else advice
    return render(
        "report.html",
        live=live,
        lead=lead,
        command=lead.retry is not None and command_for(storage, overview, lead.retry, s3_endpoint),
        warnings=_current_warnings(overview),
        failed_rows=failed_rows,
        download=f"{live.address}&view=failed-rows" if live else _download_in_the_page(storage, overview),
        download_limit=None if live else _FAILED_ROWS_IN_A_FILE,
        overview=overview,
        summary=overview.summary,
        spec=plan and plan.spec.model_dump(),
        settings=_chosen_settings(plan.spec.model_dump()) if plan else {},
        advice=advice,
        grid=read_grid(storage, overview),
        shard_causes=overview.shards_by_cause,
        row_causes=overview.row_causes,
        error_examples=overview.error_examples | examples_among(failed_rows),
        answers=answers_card(storage, overview.partitions, live.address if live else None),
        runs=runs,
        chart=overview.latest_run and throughput_chart(overview.latest_run),
        gpu_hours=sum(run.summary.gpu_seconds for run in runs) / 3600,
        idle_gpu_hours=sum(run.summary.idle_gpu_seconds for run in runs) / 3600,
        cost=cost_of(runs, gpu_hour_price),
        projection=_projection(overview, gpu_hour_price),
    )


def render_answers(storage: Store, output_path: str, live: LivePage, query: Query) -> str:
    overview = live.read_overview(storage, output_path)
    view = answers_page(storage, overview.partitions, live.address, query)
    # A new search or partition keeps the narrowing, and starts at the first row.
    kept = view.query.model_dump(
        exclude={"partition", "column", "search", "start", "back"}, exclude_defaults=True
    )
    hidden = [*parse_qsl(urlsplit(live.address).query), ("view", "answers"), *kept.items()]
    return render(
        "answers.html", live=live, answers=view, output_path=overview.summary.output_path, hidden=hidden
    )


def render_notice(title: str, text: str, live: LivePage, *, login_url: str | None = None) -> str:
    """What a live page shows while it has no report."""
    lead = lead_with(live.this_try) if live.this_try else None
    return render("notice.html", title=title, text=text, live=live, lead=lead, login_url=login_url)


def render_retry_form(storage: Store, output_path: str, live: LivePage, fields: dict[str, Any]) -> str:
    """The page's script draws the retry DAG's own parameters, and fills in ``fields`` and the advice's."""
    overview = live.read_overview(storage, output_path)
    lead = advice = advise(storage, overview)
    if live.this_try and live.this_try.has_failed:
        lead = lead_with(live.this_try, overview, advice)
        if lead.retry is None:
            text = "A retry only repeats the job that is stored with the output, which would not help here."
            return render("notice.html", title="No retry", text=text, live=live, lead=lead, login_url=None)
    own = {"shards": [one.name for one in overview.partitions]} if overview.other_partitions else {}
    values = {"output_path": overview.summary.output_path, **own, **(lead.retry or {}), **fields}
    return render("retry.html", live=live, lead=lead, values=values)


def _projection(overview: Overview, gpu_hour_price: float | None) -> Projection | None:
    """Only while the output is still that trial's."""
    found = overview.summary.projection
    if not (found and any(one.progress.is_a_trial for one in overview.partitions)):
        return None
    if gpu_hour_price and found.gpu_hours:
        return found.model_copy(update={"cost": found.gpu_hours * gpu_hour_price})
    return found


def _download_in_the_page(storage: Store, overview: Overview) -> str:
    rows = islice(read_failed_rows(storage, overview), _FAILED_ROWS_IN_A_FILE)
    return f"data:text/csv;base64,{base64.b64encode(b''.join(as_csv(rows))).decode()}"


def _current_warnings(overview: Overview) -> list[str]:
    run, summary = overview.latest_run, overview.summary
    is_waiting = summary.state == "running" and run and run.phase == "waiting for resources"
    return [text for text in summary.warnings if is_waiting or not text.startswith("Waiting for resources")]


def _with_code(advice: str) -> Markup:
    return Markup(re.sub("`(.*?)`", r"<code>\1</code>", str(escape(advice))))


def _chosen_settings(stored: dict[str, Any]) -> dict[str, str]:
    try:
        chosen = JobSpec.parse(stored).changed_fields()
        for column, own in chosen.pop("output_columns", {}).items():
            chosen |= {f"{column}: {name}": one for name, one in own.items() if name != "output_column"}
            chosen.pop("output_column", None)
        chosen |= {name: one["name"] for name, one in chosen.items() if name.endswith("row_function")}
    except ConfigError:  # a newer release wrote them
        chosen = stored
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in chosen.items()
    }


def render(template: str, **values: Any) -> str:
    page = _environment().get_template(template).render(values)
    return page.encode(errors="replace").decode()  # a JSON row can hold half a surrogate pair


def _asset(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({name: getattr(formats, name) for name in formats.__all__})
    environment.filters["with_code"] = _with_code
    script = "\n".join(map(_asset, ("page.js", "refresh.js", "repair.js", "answers.js")))
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Rows are escaped. Should that ever fail, the browser still runs only our script and loads nothing.
    policy = (
        f"default-src 'none'; script-src 'sha256-{checksum}'; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'self'"
    )
    style = "\n".join(map(_asset, ("page.css", "answers.css")))
    environment.globals.update(style=Markup(style), script=Markup(script), policy=policy)
    return environment
