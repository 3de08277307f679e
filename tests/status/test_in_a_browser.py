"""The page's script in Chromium. A small server stands in for Airflow."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.report.live import LivePage, TaskTry
from airflow_provider_rayllm.status.report.page import render_report, render_retry_form
from tests.support.http_server import serve
from tests.support.outputs import Attempt, write_questions

pytestmark = pytest.mark.slow

HTML = {"Content-Type": "text/html; charset=utf-8"}
LIVE = LivePage("answer", this_try=TaskTry("running"), for_the_script={"root": "", "retryDag": "mend"})


@pytest.fixture
def site(tmp_path, page):
    attempt = Attempt(write_questions(tmp_path / "in", [""]), output := str(tmp_path / "out"))
    site = SimpleNamespace(attempt=attempt, replies={})

    def reply(request):
        if request.path in site.replies:
            return site.replies[request.path]
        if request.path.endswith("retry"):
            return 200, render_retry_form(Storage(), output, LIVE, {}).encode(), HTML
        return 200, render_report(Storage(), output, live=LIVE).encode(), HTML

    with serve(reply) as server:
        site.address, site.requests = f"http://127.0.0.1:{server.port}/rayllm/report/a", server.requests
        page.clock.install()
        yield site


def test_a_refresh_goes_on_under_a_selection_and_keeps_it_and_the_focus(site, page):
    page.goto(site.address)
    page.locator("#settings summary").press("Enter")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.job code'))")

    site.attempt.answer("", [0, 1], error_of=lambda question: "no" if question.endswith("1") else None)
    page.clock.fast_forward(6000)

    expect(page.locator("h1")).to_contain_text("50% of 4 rows answered")
    assert page.evaluate("[String(getSelection()), document.activeElement.textContent]") == [
        "some/model",
        "Prompt and settings",
    ]
    expect(page.locator("#settings table")).to_be_visible()
    updated = page.locator("main").inner_text().partition("UTC")[2]
    page.reload()
    page.locator("#settings summary").click()
    assert page.locator("main").inner_text().partition("UTC")[2] == updated


def test_a_proxys_failure_is_said_and_the_page_stays(site, page):
    page.goto(site.address)
    site.replies["/rayllm/report/a"] = 502, b"<html>\n<h1>Bad Gateway</h1>\n</html>", HTML
    page.clock.fast_forward(6000)
    expect(page.get_by_role("alert")).to_contain_text("such as a proxy, with status 502")
    expect(page.locator("#partitions")).to_be_visible()


def test_a_phone_shows_rows_at_its_whole_width_and_clips_nothing(tmp_path, page):
    asked = [f"{number}: {'Where is my parcel? ' * 24}" for number in range(3)]
    for _ in range(2):
        attempt = Attempt(write_questions(tmp_path / "in", ["dt=2026-12-01"], asked), tmp_path / "out")
        attempt.answer("dt=2026-12-01", error_of=lambda text: "It is too long." if text[0] == "0" else None)
        attempt.give_up("dt=2026-12-01", "failed", "Too many rows failed.").record_run(error="It failed.")
    page.set_viewport_size({"width": 360, "height": 740})

    page.set_content(render_report(Storage(), str(tmp_path / "out")))

    page.locator("details").evaluate_all("all => all.forEach(one => one.open = true)")
    widths = page.locator("td .text").evaluate_all("all => all.map(one => one.clientWidth)")
    assert len(widths) > 8
    assert min(widths) > 280
    clipped = "one => one.scrollWidth > one.clientWidth || one.scrollHeight > one.clientHeight + 1"
    boxes = page.locator(".card, .text, .legend")
    assert boxes.evaluate_all(f"all => all.filter({clipped}).map(one => one.outerHTML)") == []
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(
    ("system", "chosen", "background"),
    [("light", "dark", "14, 18, 24"), ("dark", "light", "244, 245, 247"), ("dark", "system", "14, 18, 24")],
)
def test_the_page_takes_the_theme_that_is_chosen_in_airflow(site, page, system, chosen, background):
    page.emulate_media(color_scheme=system)
    page.add_init_script(f"localStorage.setItem('theme', '{chosen}')")
    page.goto(site.address)
    expect(page.locator("body")).to_have_css("background-color", f"rgb({background})")


@pytest.mark.parametrize(
    ("reply", "said"),
    [((404, {}), "Airflow has no DAG mend"), ((200, {"params": {}}), "The DAG mend lacks output_path")],
)
def test_the_form_says_why_it_cannot_start_a_retry(site, page, reply, said):
    site.replies["/api/v2/dags/mend/details"] = reply
    page.goto(f"{site.address}?view=retry")
    expect(page.locator("form [role=alert]")).to_contain_text(said)
    expect(page.get_by_role("button")).to_be_disabled()
