"""Checks, the report and ``rayllm compare`` on an output with several columns."""

import csv
import io
import json

import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.overview import read_overview
from airflow_provider_rayllm.status.report.failed_rows import as_csv, read_failed_rows
from airflow_provider_rayllm.status.report.page import render_report
from tests.status.test_answers import Page
from tests.status.test_page import section
from tests.support.jobs import job_status


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["parquet", "jsonl"])
def test_a_check_names_its_column_and_leaves_out_the_rows_that_when_does(
    job, columns, tickets, output_format
):
    job.write([row | {"right": f"echo: {row['question']}, a bill" if row["id"] else "x"} for row in tickets])
    settings = {"output_columns": columns, "output_format": output_format}
    accuracy = {"type": "accuracy", "against": "right", "at_least": 0.9}
    assert "Set column to one of topic, summary, vector" in job.fail(checks=[accuracy], **settings).error
    typed = {"output_schema": {"type": "object", "properties": {"mood": {"enum": ["calm", "sad"]}}}}
    slip = {"type": "share", "where": [("fields.mood", "=", "glad")], "at_most": 0.5}
    refused = job.fail(checks=[slip], **settings | {"output_columns": columns | {"fields": typed}})
    assert "fields.mood is never 'glad'" in refused.error
    assert job.model.starts() == 0

    checks = [
        accuracy | {"column": "summary"},
        {"type": "share", "where": [("summary", "!=", "")], "at_least": 1},
        {"type": "share", "where": [("topic", "=", "spam")], "at_most": 0.5},
    ]
    summary = job.fail(checks=checks, **settings)
    assert [(round(one.value, 2), one.passed) for one in summary.checks] == [
        (0.75, False),
        (1, True),
        (0.33, True),
    ]
    assert not list(job.output.glob("part-*"))
    failing = Page(str(job.output), only="check").text("answers")
    assert "bill 0" in failing
    assert "spam 2" not in failing

    held = job_status(**job.settings(checks=checks[1:], publish=False, **settings))
    assert "` summary `: ` echo: bill 0, a bill `" in held.review
    assert main(["publish", str(job.output)]) == 0
    assert len(list(job.output.glob("part-*"))) == 1


@pytest.mark.slow
def test_the_report_shows_each_column_and_the_errors_of_any(job, columns, tickets):
    tickets[3]["question"] += " again"
    job.write(tickets)
    job.model.configure(max_prompt_words=4)
    job.succeed(output_columns=columns)
    output = str(job.output)
    report = Page(output)
    assert "summary" in report.text("columns")
    assert "echo: bill 0, a bill" in report.text("answers")
    assert "summary: template" in render_report(Storage(), output)
    assert "of summary" in section(render_report(Storage(), output), "spread-summary")
    for shown, address in report.links("errors"):
        assert (shown, "bill 3" in report.open(address).text("answers")) == ("1 row", True)
    assert "bill 3" not in Page(output, column="topic", only="error").text("answers")
    assert "(3 dimensions)" in Page(output, column="vector").text("answers")
    found = Page(output, search="echo: bill 4").text("answers")
    assert ("bill 4" in found, "bill 1" in found) == (True, False)

    data = b"".join(as_csv(read_failed_rows(Storage(), read_overview(Storage(), output))))
    (row,) = csv.DictReader(io.StringIO(data.decode("utf-8-sig")))
    assert (row["row"], row["input"]) == ("4", "bill 3 again")
    assert [line.partition(":")[0] for line in row["error"].splitlines()] == ["summary", "vector"]


@pytest.mark.slow
def test_columns_are_compared_one_at_a_time(job, columns, tickets, capsys):
    def compare(*arguments):
        capsys.readouterr()
        assert main(["compare", *map(str, arguments), "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        return result["rows_compared"], result["rows_changed"], list(result["settings"])

    job.write(tickets)
    job.succeed(output_columns=columns)
    first, job.output = job.output, job.folder / "next"
    changed = columns | {"summary": columns["summary"] | {"template": "{input}, or a {topic}"}}
    job.succeed(output_columns=changed)
    assert main(["compare", str(first), str(job.output)])
    assert "Choose one of topic, summary, vector with --column" in capsys.readouterr().err
    assert compare(first, job.output, "--column", "topic") == (6, 0, [])
    assert compare(first, job.output, "--column", "summary") == (6, 4, ["template"])
    assert compare(first, job.output, "--column", "vector") == (6, 4, [])

    job.succeed(output_columns=columns, overwrite=True)
    assert compare(job.output, "--column", "summary") == (4, 4, ["template"])
    assert "4 changed" in Page(str(job.output), column="summary", only="replaced").text("answers")
