"""From a red task to a green one in Airflow's pages, with the example DAGs and a dashboard behind TLS."""

import csv
import json
import re
import runpy

import pytest
from playwright.sync_api import expect

from airflow_provider_rayllm.remedies import REMEDIES
from tests.support.airflow_services import REPOSITORY, connection_to
from tests.support.browser import downloaded_text, log_in, open_as
from tests.support.fake_engine import FakeModel
from tests.support.jobs import questions, read_output, write_jsonl
from tests.support.task_tries import run_try
from tests.support.tls import tls_proxy, write_certificate

pytestmark = pytest.mark.slow

DAY = "dt=2026-12-01"


@pytest.fixture
def dashboard_behind_tls(ray_cluster, tmp_path):
    """Its port, and the file of its authority."""
    certificate = write_certificate(tmp_path)
    with tls_proxy(ray_cluster.address, certificate) as port:
        yield port, certificate


def test_a_connection_that_follows_the_forms_hints_passes_its_test(
    airflow, ray_cluster, dashboard_behind_tls, page
):
    port, certificate = dashboard_behind_tls
    open_as(page, airflow, "admin", f"{airflow.url}/connections")
    page.get_by_role("button", name="Add Connection").click()
    form = page.get_by_role("dialog")
    form.locator("[name=connection_id]").fill("by_hand")
    form.get_by_role("combobox").first.fill("vLLM on Ray")
    page.get_by_role("option", name="vLLM on Ray").click()
    form.get_by_placeholder("http://ray-head", exact=True).fill("https://127.0.0.1")
    form.get_by_placeholder("8265").fill(str(port))
    form.get_by_placeholder("RAY_AUTH_TOKEN").fill(ray_cluster.token)
    form.get_by_role("button", name="Extra Fields", exact=True).click()
    form.locator("[name=element_ca_file]").fill(certificate)
    form.get_by_role("button", name="Save").click()

    page.get_by_role("row").filter(has_text="by_hand").get_by_role("button", name="Test Connection").click()

    expect(page.get_by_text("Connected to Ray")).to_be_visible()


def test_a_newcomer_repairs_a_backfill_and_pays_only_for_the_mended_rows(
    airflow, ray_cluster, dashboard_behind_tls, page, tmp_path
):
    port, certificate = dashboard_behind_tls
    secure = {"host": "https://127.0.0.1", "port": port, "extra": json.dumps({"ca_file": certificate})}
    airflow.add_connection("ray_tls", **connection_to(ray_cluster) | secure)
    model, tickets, replies = FakeModel(tmp_path / "model"), tmp_path / "tickets", tmp_path / "replies"
    rows = [{**row, "question": None} if row["id"] in (1, 4) else row for row in questions(6)]
    file = write_jsonl(tickets / DAY / "a.jsonl", rows)
    run = airflow.trigger("rayllm_backfill", model=model.path, tickets=tickets, replies=replies)
    page.goto(f"{airflow.url}/dags/rayllm_backfill/runs/{run.run_id}/tasks/answer")
    log_in(page, airflow, "admin")
    run.task("each_day.wait", 0).wait_for_state("failed")
    run.task("answer").wait_for_state("failed")
    assert REMEDIES["too_many_failed_rows"].advice in run.task("answer").log()

    page.goto(f"{airflow.url}/dags/rayllm_backfill/runs/{run.run_id}/tasks/answer/details")
    page.goto(page.get_by_role("link", name="Report").get_attribute("href"))
    expect(page.locator("h1")).to_have_text("failed Too many rows failed")
    expect(page.locator("#warnings")).to_contain_text("2 day(s) of the range have no input")
    expect(page.locator("#failed-rows td:first-child b")).to_have_text(["line 2", "line 5"])
    failed = list(csv.DictReader(downloaded_text(page).splitlines()))
    assert [(row["file"], row["line"]) for row in failed] == [(file, "2"), (file, "5")]

    write_jsonl(file, questions(6))
    page.get_by_role("link", name="Open the retry form").click()
    expect(page.locator("[name=output_path]")).to_have_value(str(replies))
    expect(page.locator("[name=overwrite]")).to_be_checked()
    page.get_by_text("Other settings").click()
    page.locator("[name=shards]").fill(f"{DAY}/part-000000\n")
    page.locator("[name=ray_conn_id]").fill("ray_tls")
    page.get_by_role("button", name="Start the retry").click()
    expect(page.locator("h1")).to_have_text("succeeded 6 rows done")
    expect(page.get_by_role("link", name="Ray job")).to_have_attribute("href", re.compile("^https:"))

    page.get_by_role("link", name="Back to the task that failed").click()
    expect(page.locator("h1")).to_contain_text("its output has been repaired since")
    page.get_by_role("button", name="Run the task again").click()
    expect(page.locator("h1")).to_have_text("succeeded 6 rows done")

    run.wait_for_success()
    assert run.task("each_day.publish", 0).xcom() == DAY
    assert [row["id"] for row in read_output(replies) if row["reply"]] == list(range(6))
    assert len(model.answered()) == 6


@pytest.mark.extended
def test_changed_days_are_published_only_after_their_repair_whatever_other_runs_do(airflow, page, tmp_path):
    model, tickets, replies = FakeModel(tmp_path / "model"), tmp_path / "tickets", tmp_path / "replies"
    question = runpy.run_path(str(REPOSITORY / "dags" / "support_tickets.py"))["QUESTION"]
    days, bad_rows = [DAY, "dt=2026-12-02"], [{"id": number, "question": None} for number in (8, 9)]

    def daily(day, rows):
        write_jsonl(tickets / day / "a.jsonl", rows)
        paths = {"input_path": str(tickets / day), "output_path": str(replies / day)}
        run_try({"model": model.path, **paths, **question}, "daily")

    for day in days:
        daily(day, questions(2))
        (tickets / day / "a.jsonl").unlink()
        write_jsonl(tickets / day / "b.jsonl", questions(3, first=20) + bad_rows)
    run = airflow.trigger("rayllm_backfill", model=model.path, tickets=tickets, replies=replies)
    for index in (0, 1):
        run.task("each_day.publish", index).wait_for_state("upstream_failed")
    assert "without checking it" in run.task("each_day.wait", 0).log()
    daily("dt=2026-12-08", questions(7))
    daily("dt=2026-12-09", questions(1) + bad_rows)

    open_as(page, airflow, "admin", run.task("answer").links()["Report"])
    expect(page.locator("h1")).to_have_text("failed An input file is gone")
    expect(page.locator("#partitions .name")).to_have_text(days)
    page.get_by_role("link", name="Open the retry form").click()
    expect(page.locator("[name=shards]")).to_have_value("\n".join(days))
    page.get_by_text("Other settings").click()
    page.locator("[name=max_failed_rows]").fill("1.0")
    page.locator("[name=ray_conn_id]").fill("ray")
    page.get_by_role("button", name="Start the retry").click()
    expect(page.locator("h1")).to_have_text("succeeded 10 rows done, 4 with an error")

    page.get_by_role("link", name="Back to the task that failed").click()
    expect(page.locator("h1")).to_contain_text("its output has been repaired since")
    airflow.api("PATCH", "/dags/rayllm_backfill", json={"is_paused": True})
    try:
        page.get_by_role("button", name="Run the task again").click()
        expect(page.locator("h1")).to_contain_text("its DAG is paused")
        page.get_by_role("button", name="Unpause the DAG").click()
        expect(page.locator("h1")).to_have_text("succeeded 10 rows done, 4 with an error")
    finally:
        airflow.api("PATCH", "/dags/rayllm_backfill", json={"is_paused": False})
    run.wait_for_success()
    assert [run.task("each_day.publish", index).xcom() for index in (0, 1)] == days
    assert run.task("each_day.wait", 0).xcom()["rows_done"] == 5
