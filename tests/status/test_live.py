"""One backfill under a real Airflow, watched by sensors and by a browser. Its second day never ends."""

import shlex
from dataclasses import dataclass
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect

from airflow_provider_rayllm.client.cluster.api import JobsApi
from airflow_provider_rayllm.io.storage.router import Storage
from tests.support.airflow_services import DagRun, wait_for
from tests.support.browser import downloaded_text, log_in, open_as
from tests.support.fake_engine import FakeModel
from tests.support.outputs import Attempt, write_questions
from tests.support.s3 import Bucket

pytestmark = pytest.mark.slow

MARKUP = '<script>window.ran = true</script><img src="x" onerror="window.ran = true">'


@dataclass
class Backfill:
    run: DagRun
    bucket: Bucket
    output: str
    report_url: str


@pytest.fixture(scope="module")
def backfill(airflow, moto_endpoint, tmp_path_factory):
    folder, bucket = tmp_path_factory.mktemp("sensed"), Bucket(moto_endpoint, "sensed")
    bucket.client.create_bucket(Bucket=bucket.name)
    keys = bucket.access.secrets
    airflow.add_connection(
        "sensed_s3",
        conn_type="aws",
        login=keys.aws_access_key_id,
        password=keys.aws_secret_access_key,
        extra=bucket.access.s3.model_dump_json(include={"endpoint_url", "region_name"}),
    )
    write_questions(folder / "in", ["day=1"], ["hello", "hello again", None])
    write_questions(folder / "in", ["day=2"], [MARKUP, "never answered"])
    model = FakeModel(folder / "model", stall_on="never", start_delay=5)
    output = f"{bucket.url}/the replies"
    run = airflow.trigger("sensed_backfill", model=model.path, input=folder / "in", output=output)
    run.task("poke").wait_for_state("success")
    yield Backfill(run, bucket, output, run.task("answer").links()["Report"])
    if run.task("answer").info()["state"] != "failed":
        run.task("answer").mark("failed")


def get(airflow, url, user="viewer"):
    headers = {"Authorization": f"Bearer {airflow.login(user)}"}
    return httpx.get(url, headers=headers, timeout=60, trust_env=False)


def test_sensors_in_every_mode_pass_while_the_job_goes_on(airflow, backfill):
    run = backfill.run
    run.task("reschedule").wait_for_state("success")
    run.task("deferred", 0).wait_for_state("success")
    run.task("deferred", 1).wait_for_state("deferred")

    assert run.task("answer").info()["state"] == "deferred"
    day = run.task("poke").xcom()
    assert (day["state"], day["rows_done"], day["rows_failed"]) == ("complete", 3, 1)
    assert run.task("deferred", 0).xcom() == day
    assert run.task("reschedule").xcom()["share"] == 0.5
    events = airflow.api("GET", "/assets/events", params={"source_run_id": run.run_id})["asset_events"]
    assert [event["extra"]["partitions"] for event in events] == [["day=1"]]


def test_a_visitor_sees_nothing_until_logged_in_and_then_the_report_as_text(airflow, backfill, page):
    assert page.goto(backfill.report_url).status == 401
    assert "replies" not in page.content()

    page.get_by_role("link", name="Log in").click()
    log_in(page, airflow, "viewer")
    page.goto(backfill.report_url)  # early releases of Airflow land on their home page

    expect(page.locator("h1")).to_contain_text("running")
    expect(page.locator("#partitions .state")).to_have_text(["complete", "running"])
    expect(page.locator("#answers")).to_contain_text(f"echo: {MARKUP}")
    expect(page.get_by_role("link", name="Ray job")).to_be_visible()
    assert page.evaluate("window.ran") is None
    assert backfill.bucket.access.secrets.aws_secret_access_key not in page.content()


def test_the_answers_on_s3_need_a_login_and_are_searched_while_the_job_goes_on(airflow, backfill, page):
    refused = page.goto(f"{backfill.report_url}&view=answers")
    assert (refused.status, "hello" in page.content()) == (401, False)
    assert get(airflow, f"{backfill.report_url}&view=answers&partition=..").status_code == 400

    open_as(page, airflow, "viewer", backfill.report_url)
    page.locator("#answers").get_by_role("link", name="Error 1").click()
    expect(page.locator("#answers tbody td:first-child")).to_have_text(["day=1 3"])
    page.get_by_role("link", name="All").click()
    page.get_by_role("searchbox").fill("<SCRIPT>")
    page.get_by_role("button", name="Search").click()

    expect(page.locator("#answers tbody td:first-child")).to_have_text(["day=2 1"])
    expect(page.locator("#answers tbody")).to_contain_text(f"echo: {MARKUP}")
    expect(page.locator("#spread thead")).to_contain_text("day=1")
    assert page.evaluate("window.ran") is None


def test_a_user_without_the_right_to_read_the_dag_is_refused(airflow, backfill, page):
    open_as(page, airflow, "guest", backfill.report_url)
    expect(page.locator("h1")).to_have_text("You may not see this report")
    assert "replies" not in page.content()


def test_a_user_who_may_read_only_some_dags_gets_their_reports_and_starts_nothing(airflow, backfill, page):
    other = backfill.report_url.replace("sensed_backfill", "rayllm_daily")
    for view in ("report", "retry", "failed-rows", "answers"):
        assert get(airflow, f"{other}&view={view}&dag_id=sensed_backfill", "analyst").status_code == 403

    open_as(page, airflow, "analyst", backfill.report_url)
    assert '/day=1/questions.jsonl",3,3,' in downloaded_text(page)
    page.goto(f"{backfill.report_url}&view=retry")
    expect(page.locator("form [role=alert]")).to_contain_text("You may not run the DAG rayllm_retry")


def test_the_form_for_an_output_on_s3_has_its_connection_and_no_other_runs_day(
    airflow, backfill, page, tmp_path
):
    other = Attempt(write_questions(tmp_path, ["day=9"], 1), backfill.output, Storage(backfill.bucket.access))
    other.give_up("day=9", "failed", "It is another run's.")
    wait_for(lambda: airflow.api("GET", "/dags/rayllm_retry"), "the retry DAG")
    open_as(page, airflow, "admin", f"{backfill.report_url}&view=retry")
    expect(page.locator("[name=output_path]")).to_have_value(backfill.output)
    expect(page.locator("[name=aws_conn_id]")).to_have_value("sensed_s3")
    expect(page.locator("[name=shards]")).to_have_value("day=1\nday=2")
    page.get_by_role("link", name="Report").click()
    expect(page.locator("#partitions .name")).to_have_text(["day=1", "day=2"])


def test_a_token_that_the_browser_keeps_outside_its_cookies_serves_too(airflow, backfill, page):
    page.goto(backfill.report_url)
    page.evaluate("token => localStorage.setItem('token', token)", airflow.login("viewer"))
    page.reload()
    expect(page.locator("#partitions")).to_be_visible()


def test_only_the_tasks_own_output_is_shown_whatever_the_address_says(airflow, backfill, tmp_path):
    Attempt(write_questions(tmp_path / "in", [""], ["private"]), other := tmp_path / "other").complete()
    url = backfill.report_url

    asked = get(airflow, f"{url}&output_path={quote(str(other))}&dag_id=another")

    assert (asked.status_code, asked.headers["cache-control"]) == (200, "no-store")
    assert backfill.output in asked.text
    assert "private" not in asked.text
    for wrong in (
        url.replace("/answer?", "/poke?"),
        url.replace("=-1", "=0"),
        url.replace("sensed_backfill", "~"),
    ):
        assert get(airflow, wrong).status_code == 404


def test_an_output_that_cannot_be_read_is_explained(airflow, backfill):
    run = {"output_path": "s3://bucket/replies", "aws_conn_id": "absent", "ray_job_url": "javascript:0"}
    entry = {"key": "rayllm_run", "value": run, "map_index": 0}
    airflow.api("POST", f"{backfill.run.path}/taskInstances/deferred/xcomEntries", json=entry)

    response = get(airflow, backfill.report_url.replace("/answer?map_index=-1", "/deferred?map_index=0"))

    assert response.status_code == 502
    assert "finds no connection" in response.text
    assert "javascript:" not in response.text


def test_the_open_page_and_the_last_sensor_learn_that_the_job_was_stopped(
    airflow, backfill, page, ray_cluster
):
    open_as(page, airflow, "viewer", backfill.report_url)
    page.locator("#settings summary").click()
    job = backfill.run.task("answer").xcom("rayllm_run")["ray_job_url"].rpartition("/")[2]

    with JobsApi(ray_cluster) as api:
        api.stop(job)

    expect(page.locator("h1")).to_contain_text("The job was stopped")
    expect(page.locator("#settings table")).to_be_visible()
    page.get_by_text("In a terminal").click()
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert command[:4] == [
        f"AWS_ENDPOINT_URL={backfill.bucket.access.s3.endpoint_url}",
        "rayllm",
        "retry",
        backfill.output,
    ]
    sensor = backfill.run.task("deferred", 1)
    sensor.wait_for_state("failed")
    assert wait_for(sensor.xcom, "the metrics of the failed sensor")["state"] == "stopped"


def test_a_later_run_with_a_wrong_path_lets_no_old_day_through_and_offers_no_form(
    airflow, backfill, page, tmp_path
):
    run = airflow.trigger("sensed_backfill", model="any", input=tmp_path / "typo", output=backfill.output)

    run.task("poke").wait_for_state("failed")

    assert "without checking it" in run.task("poke").log()
    open_as(page, airflow, "admin", run.task("answer").links()["Report"])
    expect(page.locator("#lead .cause")).to_contain_text("typo")
    expect(page.locator("#lead .action")).to_contain_text("Mend what the error names")
    expect(page.locator("#open-form, #partitions")).to_have_count(0)
