"""The pages of answers in Chromium. A small server stands in for Airflow, whose login test_live.py tries."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.answers.query import Query
from airflow_provider_rayllm.status.report.live import LivePage
from airflow_provider_rayllm.status.report.page import render_answers, render_report
from tests.status.test_page import MARKUP
from tests.support.http_server import serve

pytestmark = pytest.mark.slow

LIVE = LivePage("answer", address="/rayllm/report/a?map_index=-1")


@pytest.fixture
def report(runs):
    days = {key: [*(f"question {n}" for n in range(59)), MARKUP] for key in ["dt=1", "dt=2"]}
    with ThreadPoolExecutor(1) as thread:  # the browser has this thread's event loop
        output = thread.submit(runs.run, "out", days, rows_per_shard=20).result()

    def reply(request):
        query = dict(parse_qsl(urlsplit(request.path).query))
        if query.get("view") == "answers":
            html = render_answers(Storage(), output, LIVE, Query.parse(query))
        else:
            html = render_report(Storage(), output, live=LIVE)
        return 200, html.encode(), {"Content-Type": "text/html; charset=utf-8"}

    with serve(reply) as server:
        yield f"http://127.0.0.1:{server.port}{LIVE.address}"


def test_a_search_and_a_comparison_go_on_by_themselves_and_fit_a_phone(report, page, monkeypatch):
    monkeypatch.setattr("airflow_provider_rayllm.status.report.answers._SECONDS_FOR_A_PAGE", 0)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(report)
    page.get_by_role("link", name="Browse and search").click()

    page.get_by_label("Partition").select_option("dt=2")
    page.get_by_role("searchbox").fill("<SCRIPT>")
    page.get_by_role("button", name="Search").click()

    expect(page.locator("#answers tbody tr")).to_have_count(1)
    expect(page.locator("#answers tbody")).to_contain_text(f"echo: {MARKUP}")
    expect(page.locator("#spread thead")).to_have_text("dt=2 dt=1")
    assert page.title() != "ran"
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name="Changed since dt=1").click()
    expect(page.locator("#answers")).to_contain_text("0 changed, of the 60 rows")
