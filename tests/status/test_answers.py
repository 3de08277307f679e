"""The report's pages of answers, on the outputs of whole jobs. Each test follows the page's own links."""

import json
import re
import threading
import time
from html import unescape
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from airflow_provider_rayllm import AccuracyCheck, ShareCheck
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.answers.changes import Digester
from airflow_provider_rayllm.status.answers.earlier import partitions_before
from airflow_provider_rayllm.status.answers.query import Query, QueryError
from airflow_provider_rayllm.status.partitions import read_partition
from airflow_provider_rayllm.status.report.live import LivePage
from airflow_provider_rayllm.status.report.page import render_answers, render_report
from tests.status.test_page import MARKUP, section, tags_of
from tests.support.outputs import Attempt, write_questions

LIVE = LivePage("answer", address="/report?map_index=-1")


class Page:
    def __init__(self, output, **query):
        self.output = output
        if query:
            self.html = render_answers(Storage(), output, LIVE, Query.parse(query))
        else:
            self.html = render_report(Storage(), output, live=LIVE)

    def text(self, name):
        return section(self.html, name)

    def links(self, name):
        part = re.search(rf'<(section|dl|header) [^>]*id="{name}".*?</\1>', self.html, re.DOTALL)[0]
        found = re.findall(r'<a [^>]*href="([^"]*view=answers[^"]*)"[^>]*>(.*?)</a>', part, re.DOTALL)
        return [(" ".join(re.sub("<[^>]*>", "", text).split()), unescape(href)) for href, text in found]

    def open(self, href):
        return Page(self.output, **dict(parse_qsl(urlsplit(href).query)))

    def click(self, name, text):
        return self.open(next(href for shown, href in self.links(name) if shown.startswith(text)))

    @property
    def asked(self):
        return list(
            map(unescape, re.findall(r'<small>q</small><p class="text" dir="auto">(.*?)</p>', self.html))
        )

    def all_asked(self):
        after = [href for text, href in self.links("answers") if text in ("Next", "Search on")]
        return self.asked + (self.open(after[0]).all_asked() if after else [])


def mixed(prompt):
    n = int(prompt[1:])
    return {3: None, 7: " ", 9: "a very long answer"}.get(n % 50, f"a{n}")


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["parquet", "jsonl"])
def test_paging_searching_and_narrowing_find_each_row_once(runs, output_format):
    rows, limit = [f"q{n}" for n in range(120)], {"sampling_params": {"max_tokens": 2}}
    days = {"dt=1": rows[:70], "dt=2": rows[70:]}
    report = Page(runs.run("out", days, mixed, rows_per_shard=30, output_format=output_format, **limit))

    first = report.click("figures", "120")
    assert (first.asked, first.all_asked()) == (rows[:50], rows)
    third = first.click("answers", "Next").click("answers", "Next")
    assert third.click("answers", "Previous").asked == rows[50:100]
    assert report.click("partitions", "50").all_asked() == rows[70:]
    assert (
        first.click("lead", "Error 3").asked
        == report.click("errors", "3 rows").asked
        == ["q3", "q53", "q103"]
    )
    assert first.click("lead", "Empty 3").asked == ["q7", "q57", "q107"]
    assert first.click("lead", "Cut off 3").asked == ["q9", "q59", "q109"]
    assert Page(report.output, search="A11").asked == ["q11", *rows[110:]]
    assert Page(report.output, search="no answer to q1", only="error").asked == ["q103"]
    assert "No row matches" in Page(report.output, search="%.*").text("answers")


def test_openais_results_are_shown_by_their_ids(runs):
    out = runs.run("out", [f"q{n}" for n in range(10)], mixed, output_format="openai")
    assert "Answer 8 id 7 (empty)" in Page(out, only="empty").text("answers")
    assert "id 3 No answer to q3" in Page(out, search="q3").text("answers")


def test_embeddings_are_found_by_their_input_and_have_no_chart(runs):
    page = Page(runs.run("out", ["one", "two", {"q": None}], task="embed"), search="tw")
    assert (page.asked, page.text("spread")) == (["two"], None)


def test_each_count_of_the_chart_leads_to_its_rows_in_its_own_day(runs):
    for day, spam in ((1, 2), (2, 6)):  # as a daily task writes them
        rows = [f"q{n} {'spam' if n < spam else 'ham'}" for n in range(8)]
        out = runs.run(
            f"out/dt=2026-12-0{day}", [*rows, {"q": None}], task="classify", labels=["spam", "ham"]
        )
    report = Page(out)

    assert "dt=2026-12-01 ham 2 22% 6 67% spam 6 67% 2 22% (error) 1 11% 1 11%" in report.text("spread")
    ham_now, ham_before, *_, errors_before = (report.open(href) for _, href in report.links("spread"))
    assert ham_now.asked == ["q6 ham", "q7 ham"]
    assert ham_before.asked == [f"q{n} ham" for n in range(2, 8)]
    assert "Answers of dt=2026-12-01" in errors_before.text("lead")


@pytest.mark.slow
@pytest.mark.parametrize("column", ["", "response.total", "response.city"])
def test_lengths_numbers_and_fields_are_charted_in_ranges_that_lead_to_their_rows(runs, column):
    def answer(prompt):
        n = int(prompt[1:])
        return json.dumps({"city": "x" * n * n, "total": None if n == 4 else (n - 9) / 10})

    fields = {"city": {"type": "string"}, "total": {"type": ["number", "null"]}}
    schema = {"output_schema": {"type": "object", "properties": fields}} if column else {}
    page = Page(runs.run("out", [f"q{n}" for n in range(30)], answer, **schema), column=column)

    found = [(int(count), page.open(href).asked) for count, href in page.links("spread")]

    assert len(found) > 4
    assert all(count == len(rows) for count, rows in found)
    assert sorted(row for _, rows in found for row in rows) == sorted(page.asked)


def test_changed_rows_stand_beside_their_earlier_answers(runs):
    def answer(**others):
        return lambda prompt: others.get(prompt[-1], "same")

    runs.run("out", {"dt=1": list("abc")}, answer(b="day one"))
    runs.run("out", {"dt=2": list("dcba")}, answer(b="day two"))
    out = runs.run(
        "out",
        None,
        answer(b="day two", c="new prompt"),
        template="! {input}",
        overwrite=True,
        partitions=["dt=2"],
    )

    since_yesterday = Page(out).click("answers", "Changed since dt=1")
    since_the_prompt = Page(out).click("answers", "Changed since the replaced run")

    assert since_yesterday.asked == ["c", "b"]
    assert "2 changed, of the 3 rows" in since_yesterday.text("answers")
    assert "q b day one 2 tokens day two" in since_yesterday.text("answers")
    assert since_the_prompt.text("answers").endswith("q c same new prompt 2 tokens")
    assert "no such earlier answers" in Page(out, partition="dt=1", only="changed").text("answers")
    assert "q c same new prompt" in section(render_report(Storage(), out), "answers")


def test_held_answers_are_shown_with_the_rows_that_fail_each_check(runs):
    rows = [{"q": f"q{n}", "truth": "yes"} for n in range(6)]
    runs.run("out", rows, lambda prompt: "yes")
    checks = [
        AccuracyCheck(against="truth", at_least=0.9),
        ShareCheck(name="filled", where=[("response", "!=", "")], at_least=0.5),
    ]
    answers = {"! q1": "no", "! q4": ""}
    new = {"template": "! {input}", "overwrite": True, "checks": checks}
    out = runs.run("out", None, lambda prompt: answers.get(prompt, "yes"), state="failed", **new)
    report = Page(out)

    assert "failed accuracy 0.666667, and must be at least 0.9" in report.text("checks")
    assert "passed filled" in report.text("checks")
    assert [report.open(href).asked for _, href in report.links("checks")] == [["q1", "q4"], ["q4"]]
    failing = report.click("answers", "Failed a check")
    assert (failing.asked, "not published" in failing.text("lead")) == (["q1", "q4"], True)
    assert "q q1 truth yes no" in failing.text("answers")
    assert report.click("answers", "Changed since the replaced run").asked == ["q1", "q4"]
    file = render_report(Storage(), out)
    assert ('href="#answers-check"' in file, 'id="answers-check"' in file) == (True, True)


def test_a_page_that_runs_out_of_time_says_how_far_it_came_and_goes_on(runs, monkeypatch):
    out = runs.run("out", {"dt=1": list("abcd"), "dt=2": list("abcd")}, rows_per_shard=1)
    monkeypatch.setattr("airflow_provider_rayllm.status.report.answers._SECONDS_FOR_A_PAGE", 0)
    may_read, read = threading.Event(), Digester.of_file
    monkeypatch.setattr(Digester, "of_file", lambda *arguments: may_read.wait() and read(*arguments))

    search, changed = Page(out, search="echo: d"), Page(out, only="changed")
    may_read.set()

    assert "has come to row 1 of 8" in search.text("answers")
    assert ("data-follow>" in search.html, search.all_asked()) == (True, ["d", "d"])
    assert ("0% of their files" in changed.text("answers"), 'seconds="0.5"' in changed.html) == (True, True)
    while "0 changed, of the 4 rows" not in Page(out, only="changed").text("answers"):
        time.sleep(0.01)


def test_a_damaged_file_is_named_and_the_others_are_shown(runs):
    out = runs.run("out", list("ab"), rows_per_shard=1)
    (file := Path(out, "part-000000.rayllm.parquet")).write_text("cut off")
    page = Page(out, only="all")
    assert (page.asked, f"{file} cannot be read" in page.text("answers")) == (["b"], True)


def test_rows_labels_and_the_address_stay_text(runs):
    out = runs.run("out", {f"tag={MARKUP.replace('/', '')}": [MARKUP] * 2}, lambda prompt: "<img src=x>")
    for query in ({"only": "all"}, {"search": MARKUP}, {"of": "labels", "label": MARKUP, "cause": MARKUP}):
        page = Page(out, **query)
        assert [tag for tag, _ in tags_of(page.html) if tag in ("script", "img")] == ["script"]
        assert MARKUP in page.text("answers")


@pytest.mark.parametrize(
    "query", [{"partition": "../other"}, {"start": "-1"}, {"before": "9"}, {"column": "x"}]
)
def test_an_address_reaches_nothing_but_the_output(tmp_path, query):
    for name in ("out", "other"):
        Attempt(write_questions(tmp_path / "in", [""], 1), tmp_path / name).complete()
    with pytest.raises(QueryError):
        Page(str(tmp_path / "out"), **query)


@pytest.mark.parametrize(
    ("root", "name", "others", "expected"),
    [
        ("", "hour=10", ["hour=2", "hour=9", "hour=11"], ["hour=9", "hour=2"]),
        ("", "m=2/d=1", ["m=1/d=30", "m=1/d=31"], ["m=1/d=31", "m=1/d=30"]),
        ("", "dt=2026-12-02/r=us", ["dt=2026-12-02/r=eu", "dt=2026-12-01/r=us"], ["dt=2026-12-01/r=us"]),
        ("", "r=us", ["r=eu"], ["r=eu"]),
        ("2026-12-02/a", "", ["2026-12-01/a", "2026-12-01/b"], ["2026-12-01/a"]),
        ("tenant=2", "", ["tenant=1"], []),
    ],
)
def test_the_partition_before_is_the_same_series_one_step_back(tmp_path, root, name, others, expected):
    questions, out = write_questions(tmp_path / "in", [""], 1), tmp_path / "out"
    for folder in (root or name, *others):
        Attempt(questions, out / folder).complete()
    found = partitions_before(Storage(), read_partition(Storage(), str(out / root), name))
    assert [one.name for one in found] == expected
