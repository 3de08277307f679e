"""A task's report and retry form, on an output that other runs write too."""

import json
import re
from dataclasses import replace

import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.overview import NoOutputError
from airflow_provider_rayllm.status.report.live import LivePage, TaskTry
from airflow_provider_rayllm.status.report.page import render_notice, render_retry_form
from tests.status.test_page import page_of, section, tags_of
from tests.support.http_server import serve
from tests.support.task_tries import run_try

DAYS, BAD_ROWS = ["dt=1", "dt=2"], [{"id": number, "question": None} for number in range(3)]


@pytest.fixture
def days(job):
    for day in (1, 2):
        job.write(2, f"dt={day}/a.jsonl", first=10 * day)
    job.succeed()


def daily(job, day, rows):
    job.write(rows, f"{day}/a.jsonl")
    paths = {"input_path": str(job.input / day), "output_path": str(job.output / day)}
    return run_try(job.settings(**paths), "daily/run/answer")


def form_of(job, live):
    live = replace(live, for_the_script={"retryDag": "mend"})
    forms = [
        found
        for tag, found in tags_of(render_retry_form(Storage(), str(job.output), live, {}))
        if tag == "form"
    ]
    return json.loads(forms[0]["data-values"]) if forms else None


def lead_of(job, live):
    return section(page_of(job.output, live=live), "lead")


def replace_the_files(job):
    for day in (1, 2):
        (job.input / f"dt={day}/a.jsonl").unlink()
        job.write(3, f"dt={day}/b.jsonl", first=100 * day)


@pytest.mark.usefixtures("days")
def test_another_days_run_neither_repairs_a_backfill_nor_shows_in_its_report(job):
    replace_the_files(job)
    backfill = run_try(job.settings(partitions=DAYS))
    daily(job, "dt=3", 7)

    page = page_of(job.output, live=backfill)

    assert section(page, "lead").startswith("failed An input file is gone")
    assert re.findall(r"dt=\d", section(page, "partitions")) == DAYS
    assert "Rows written 4 of 4" in section(page, "figures")
    assert "Rows a second" not in section(page, "figures")
    assert "leaves out 1 of other runs" in section(page, "output")


def test_a_task_that_succeeded_keeps_its_own_figures_when_a_later_one_fails(job):
    job.write(2, "dt=1/a.jsonl")
    backfill = run_try(job.settings())
    before = page_of(job.output, live=backfill)
    daily(job, "dt=3", BAD_ROWS)

    after = page_of(job.output, live=backfill)

    for name in ("lead", "figures", "time", "partitions", "failed-rows", "errors"):
        assert section(after, name) == section(before, name)
    assert section(after, "lead") == "succeeded 2 rows done"


@pytest.mark.usefixtures("days")
def test_a_task_that_found_its_work_done_shows_its_days_and_nobody_elses_speed(job):
    live = run_try(job.settings(partitions=["dt=1"]))
    page = page_of(job.output, live=live)
    assert (section(page, "lead"), section(page, "time")) == ("succeeded 2 rows done", None)
    assert lead_of(job, replace(live, job=None)) == "succeeded 4 rows done"


@pytest.mark.usefixtures("days")
def test_one_retry_takes_all_changed_days_and_no_other_runs_failed_day(job):
    replace_the_files(job)
    daily(job, "dt=3", BAD_ROWS)
    backfill = run_try(job.settings(partitions=DAYS))
    assert all(f"out/{day}" in backfill.this_try.error for day in DAYS)
    form = form_of(job, backfill)
    assert form == {"output_path": str(job.output), "overwrite": True, "shards": DAYS}

    job.retry(overwrite=True, shards=DAYS[:1])
    assert "repaired" not in lead_of(job, backfill)
    assert job.retry(overwrite=True, shards=form["shards"]).state == "succeeded"

    assert "has been repaired since" in lead_of(job, backfill)
    assert run_try(job.settings(partitions=DAYS)).this_try.state == "success"


@pytest.mark.usefixtures("days")
def test_other_settings_are_refused_for_all_days_at_once(job):
    assert run_try(job.settings(template="Another {input}")).job.refused == DAYS


def test_a_plain_retry_is_kept_to_the_tasks_days_too(job):
    daily(job, "dt=3", BAD_ROWS)
    job.write(2, "dt=1/a.jsonl")
    job.model.configure(start_error="CUDA out of memory")
    backfill = run_try(job.settings(partitions=["dt=1"]))
    assert form_of(job, backfill)["shards"] == ["dt=1"]
    assert f"rayllm retry {job.output} --shard dt=1 " in lead_of(job, backfill)


@pytest.mark.usefixtures("days")
@pytest.mark.parametrize("slip", [{"input_path": "/no/such/input"}, {"model": "/no/such/model"}])
def test_a_task_with_a_wrong_path_shows_nothing_of_other_runs_and_says_what_to_mend(job, slip):
    live = run_try(job.settings(**slip))
    with pytest.raises(NoOutputError):
        form_of(job, live)
    lead = section(render_notice("Nothing", "", live), "lead")
    assert re.search(r"/no/such/\w+.* What to do: Mend what the error names.* Run the task again$", lead)
    assert "retry form" not in lead


def test_a_refused_key_gets_no_form(job):
    job.write(2)
    with serve(lambda request: (401, {"error": {"message": "Incorrect API key provided."}})) as server:
        live = run_try(job.settings(model="hosted", endpoint={"url": f"http://127.0.0.1:{server.port}/v1"}))
    lead = section(render_notice("Nothing", "", live), "lead")
    assert "401" in lead
    assert "What to do: Mend what the error names" in lead


@pytest.mark.slow
@pytest.mark.usefixtures("days")
@pytest.mark.parametrize("code", [None, "settings_changed", "storage_failed", "stopped"])
def test_no_form_is_offered_that_would_succeed_with_nothing_to_do(job, code):
    live = run_try(job.settings(template="Another {input}"))
    live = replace(live, this_try=replace(live.this_try, error_code=code))
    live.job.refused = []
    daily(job, "dt=1", 5)

    assert form_of(job, live) is None
    assert not re.search("retry form|repaired|rayllm retry", lead_of(job, live))


def test_a_trial_shows_its_projection_and_the_full_run_what_it_reused(job):
    job.write(20)
    reply = {
        "choices": [{"message": {"content": "yes"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 100},
    }
    with serve(lambda request: (200, {"data": [{"id": "hosted"}], **reply})) as server:
        endpoint = {"url": f"http://127.0.0.1:{server.port}/v1", "token_prices": {"input": 1, "output": 2}}
        settings = job.settings(model="hosted", endpoint=endpoint)
        trial = page_of(job.output, live=run_try({**settings, "limit": 2}))
        full = page_of(job.output, live=run_try(settings, "backfill/next/answer"))

    assert section(trial, "lead").startswith("succeeded A trial of 2 rows is done")
    assert section(trial, "projection").endswith(
        "20 rows , with 20,000 tokens in and 2,000 generated, would cost about 0.024 ."
    )
    assert "million" not in section(trial, "figures")
    assert "Rows reused 2 " in section(full, "figures")
    assert section(full, "projection") is None


@pytest.mark.parametrize("state", [None, "scheduled", "up_for_retry"])
def test_a_task_that_waits_on_a_paused_dag_names_the_pause(state):
    live = LivePage("answer", this_try=TaskTry(state, dag_is_paused=True, dag_run_is_queued=True))
    assert re.search("DAG is paused.* Unpause the DAG$", section(render_notice("", "", live), "lead"))


def test_each_kind_of_bad_row_is_listed_with_a_real_example(job, capsys):
    job.input.mkdir()
    lines = ['{"question": "fine"}', "{broken", '{"question": null}', "{broken", '{"question": " "}']
    (job.input / "a.jsonl").write_text("\n".join(lines))

    error = job.fail(rows_per_shard=2).error
    main(["status", str(job.output)])

    status, page = capsys.readouterr().out, section(page_of(job.output), "errors")
    listed = re.findall(r"^  (\d) x (.*)", error, re.M)
    assert [count for count, _ in listed] == ["2", "1", "1"]
    assert re.search(r"a\.jsonl, line [24]: not valid JSON", listed[0][1])
    assert "#" not in error + status + page
    assert all(example in status for _, example in listed)


def test_a_held_result_leads_the_report_and_counts_as_a_repair(job):
    job.write(2, "dt=1/a.jsonl")
    job.model.configure(start_error="CUDA out of memory")
    failed = run_try(job.settings(publish=False))
    job.model.configure(start_error=None)
    job.retry()

    assert "has been repaired since" in lead_of(job, failed)
    assert lead_of(job, run_try(job.settings(publish=False))).startswith("held 2 rows answered")


FEW_IDS = [{"type": "share", "where": [("id", "<", 10)], "at_least": 1.0}]


def test_a_failed_check_gets_no_form_and_its_report_learns_of_the_publishing(job):
    job.write(2, "dt=1/a.jsonl", first=10)
    live = run_try(job.settings(checks=FEW_IDS))
    assert lead_of(job, live).startswith("failed A check failed")
    assert form_of(job, live) is None

    assert main(["publish", str(job.output), "--reason", "They are right."]) == 0

    assert "has been published since" in lead_of(job, live)


def test_the_form_leaves_out_a_day_that_a_check_holds_back(job):
    job.write(BAD_ROWS, "dt=1/a.jsonl")
    job.write(2, "dt=2/a.jsonl", first=10)
    assert form_of(job, run_try(job.settings(checks=FEW_IDS)))["shards"] == ["dt=1"]
