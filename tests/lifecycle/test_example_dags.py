"""The DAGs of dags/, as an on-call week might run them."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.airflow_jobs import listening_addresses
from tests.support.airflow_services import ENDED, REPOSITORY, wait_for
from tests.support.engines import TEXT_MODEL, needs_vllm
from tests.support.fake_engine import FakeModel, fake_whisper
from tests.support.jobs import questions, read_output, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.engines]


def a_backfill_skips_what_the_daily_dag_did_and_the_retry_dag_mends_a_failed_row(airflow, tmp_path):
    model, replies = FakeModel(tmp_path / "model"), tmp_path / "replies"
    daily = airflow.trigger("rayllm_daily", model=model.path, replies=replies, day="2026-12-02")
    daily.wait_for_success()
    assert daily.task("answer").xcom()["rows_generated"] == 6

    # One ticket of the other days is as long as the longest of this day, and is now refused.
    model.configure(max_prompt_words=max(len(prompt.split()) for prompt in model.answered()) - 1)
    backfill = airflow.trigger("rayllm_backfill", model=model.path, replies=replies)
    backfill.wait_for_success()
    summary = backfill.task("answer").xcom()
    assert (summary["rows_resumed"], summary["rows_failed"], summary["partitions_done"]) == (6, 1, 3)
    published = {backfill.task("each_day.publish", index).xcom() for index in range(3)}
    assert published == {"dt=2026-12-01", "dt=2026-12-02", "dt=2026-12-03"}
    assert model.starts() == 2

    model.configure(max_prompt_words=None)
    retry = airflow.trigger("rayllm_retry", output_path=replies, retry_failed_rows=True)
    retry.wait_for_success()
    assert retry.task("retry").xcom()["rows_generated"] == 1
    assert retry.task("retry").xcom("rayllm_run")["ray_job_url"], "it ran on the cluster of the last run"
    rows = read_output(replies)
    assert sorted(row["ticket_id"] for row in rows if row["reply"]) == list(range(101, 119))
    assert set(Counter(model.answered()).values()) == {1}


def the_snapshot_dag_pays_only_for_the_tickets_that_changed(airflow, tmp_path):
    model, places = FakeModel(tmp_path / "model"), {"tickets": tmp_path / "in", "replies": tmp_path / "out"}
    counts = []
    for day, first in (("2026-12-01", 0), ("2026-12-02", 2)):
        write_jsonl(places["tickets"] / f"dt={day}" / "a.jsonl", questions(10, first))
        run = airflow.trigger("rayllm_snapshot", model=model.path, day=day, **places)
        run.wait_for_success()
        counts.append([run.task("answer").xcom()[key] for key in ("rows_generated", "rows_reused")])
    assert counts == [[10, 0], [2, 8]]


def the_triage_dag_answers_the_urgent_tickets_on_the_engine_that_sorted_them(airflow, tmp_path, model=None):
    model = model or FakeModel(tmp_path / "model", answer="yes").path
    asked = ["URGENT: our whole shop is down and nobody can pay!", "Do you ship to Canada?"]
    write_jsonl(tmp_path / "in" / "a.jsonl", [{"question": question} for question in asked])
    run = airflow.trigger("rayllm_triage", model=model, tickets=tmp_path / "in", replies=tmp_path / "out")
    run.wait_for_success()
    summary, rows = run.task("triage").xcom(), read_output(tmp_path / "out")
    assert (summary["engines"], summary["rows_failed"]) == (1, 0)
    assert summary["columns"].keys() == {"priority", "reply"}
    urgent = [row["question"] for row in rows if row["priority_probabilities"]["Urgent"] >= 0.3]
    replies = [row for row in rows if row["reply"]]
    assert [row["question"] for row in replies] == urgent
    assert urgent[0] == asked[0]
    assert all(row["reply"]["text"] and 1 <= row["reply"]["drafts"] <= 3 for row in replies)


def the_extract_dag_writes_a_struct(airflow, tmp_path, model=None):
    model = model or FakeModel(tmp_path / "model", answer='{"topic": "shipping", "subject": "Canada"}').path
    write_jsonl(tmp_path / "in" / "a.jsonl", [{"question": "Do you ship to Canada?"}])
    run = airflow.trigger("rayllm_extract", model=model, tickets=tmp_path / "in", replies=tmp_path / "out")
    run.wait_for_success()
    (row,) = read_output(tmp_path / "out")
    assert row["fields"] == json.loads(row["fields_text"])
    assert list(row["fields"]) == ["topic", "subject"]


def the_calls_dag_transcribes_classifies_and_summarizes(airflow, tmp_path, model=None):
    fakes = {} if model else {"speech_model": fake_whisper(tmp_path / "whisper", answer="My package.").path}
    model = model or FakeModel(tmp_path / "model").path
    run = airflow.trigger("rayllm_calls", model=model, notes=tmp_path / "out", **fakes)
    run.wait_for_success()
    rows = {row["path"]: row for row in read_output(tmp_path / "out")}
    assert rows.keys() == {"parcel.opus", "password.opus", "refund.opus"}
    assert all("package" in rows["parcel.opus"][name] for name in ("transcript", "summary"))
    topics = [rows[name]["topic"] for name in sorted(rows)]
    assert all(topics) if fakes else topics[1:] == ["Password", "Refund"]


def _wait_until_it_asks(run, attempt=1):
    run.task("approve").wait_for_state("awaiting_input", "deferred", attempt=attempt)
    # Airflow fails a task that is answered before its scheduler has heard that it paused.
    paused = f"Finished: dag_id=rayllm_approve, task_id=approve, run_id={run.run_id}"
    wait_for(lambda: (run.airflow.home / "scheduler.log").read_text().count(paused) >= attempt, "a pause")


def _decided(airflow, tmp_path, choice, meanwhile=lambda run: None):
    """A run of the approval DAG that has ended, with the sources of its asset events."""
    model = FakeModel(tmp_path / "model")
    write_jsonl(tmp_path / "in" / "dt=1" / "a.jsonl", questions(3))
    places = {"tickets": tmp_path / "in", "replies": tmp_path / "out", "baseline": tmp_path / "none"}
    run = airflow.trigger("rayllm_approve", model=model.path, **places)
    path = f"{run.path}/taskInstances/approve/-1/hitlDetails"
    _wait_until_it_asks(run)
    assert "` echo: " in wait_for(lambda: airflow.api("GET", path), "the request")["body"]
    assert run.task("answer").xcom()["checks"][0] == {"name": "answered", "value": 1, "passed": True}
    assert not list((tmp_path / "out").glob("*/part-*"))
    meanwhile(run)
    airflow.api("PATCH", path, json={"chosen_options": [choice], "params_input": {}})
    run.task("publish").wait_for_state(*ENDED)
    events = airflow.api("GET", "/assets/events", params={"source_run_id": run.run_id})["asset_events"]
    return run, [(event["source_task_id"], event["extra"]["partitions"]) for event in events]


def the_approval_dag_publishes_what_is_approved(airflow, tmp_path):
    run, events = _decided(airflow, tmp_path, "Approve")
    assert events == [("publish", ["dt=1"])], run.task("publish").log()
    assert len(read_output(tmp_path / "out")) == 3
    assert (tmp_path / "out" / "dt=1" / "_SUCCESS").exists()


def the_approval_dag_publishes_nothing_that_is_rejected(airflow, tmp_path):
    run, events = _decided(airflow, tmp_path, "Reject")
    assert (run.task("publish").info()["state"], events) == ("skipped", [])
    assert not list((tmp_path / "out").glob("*/part-*"))


CASES = [
    the_extract_dag_writes_a_struct,
    the_approval_dag_publishes_what_is_approved,
    the_approval_dag_publishes_nothing_that_is_rejected,
    a_backfill_skips_what_the_daily_dag_did_and_the_retry_dag_mends_a_failed_row,
    the_snapshot_dag_pays_only_for_the_tickets_that_changed,
    the_calls_dag_transcribes_classifies_and_summarizes,
    the_triage_dag_answers_the_urgent_tickets_on_the_engine_that_sorted_them,
]


@pytest.fixture(scope="module")
def outcomes(airflow, tmp_path_factory):
    """The cases mostly wait for Airflow, so they run at once."""
    with ThreadPoolExecutor(len(CASES)) as pool:
        yield {case: pool.submit(case, airflow, tmp_path_factory.mktemp("case")) for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_on_the_fake_engine(case, outcomes):
    outcomes[case].result()


@pytest.mark.extended
@pytest.mark.parametrize("with_the_approval", [False, True])
def test_an_approval_does_not_cover_a_task_that_was_cleared(airflow, tmp_path, with_the_approval):
    def answer_more(run):
        write_jsonl(tmp_path / "in" / "dt=1" / "b.jsonl", questions(1, first=3))
        run.task("answer").clear(include_downstream=with_the_approval)
        run.task("answer").wait_for_state("success", attempt=2)
        _wait_until_it_asks(run, 1 + with_the_approval)
        request = airflow.api("GET", f"{run.path}/taskInstances/approve/-1/hitlDetails")
        assert "3 of 3 rows" in request["body"]  # should Airflow renew the text, it may cover the result

    run, events = _decided(airflow, tmp_path, "Approve", answer_more)
    assert "was answered again since it was looked at" in run.task("publish").log()
    assert (events, list((tmp_path / "out").glob("*/part-*"))) == ([], [])


@needs_vllm
@pytest.mark.extended
@pytest.mark.parametrize("case", [CASES[0], *CASES[-2:]])
def test_on_real_vllm(case, airflow, tmp_path):
    case(airflow, tmp_path, TEXT_MODEL)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """What the demo printed, and every address that it listened on."""
    home, addresses = tmp_path_factory.mktemp("demo"), set()
    environment = {**os.environ, "RAYLLM_DEMO_HOME": str(home)}
    command = [sys.executable, REPOSITORY / "scripts" / "demo.py"]
    with (
        (home / "printed.txt").open("w") as printed,
        subprocess.Popen(command, env=environment, stdout=printed, stderr=printed) as process,
    ):
        while process.poll() is None:
            addresses |= listening_addresses(process.pid)
            time.sleep(1)
    text = (home / "printed.txt").read_text()
    assert process.returncode == 0, text[-6000:]
    return SimpleNamespace(home=home, printed=text, addresses=addresses)


def test_the_demo_prints_real_answers_and_the_summary(demo):
    summary, _ = json.JSONDecoder().raw_decode(demo.printed.partition("The task's XCom:\n")[2])
    assert (summary["rows_generated"], summary["rows_failed"], summary["partitions_done"]) == (18, 0, 3)
    assert demo.printed.count("  A: ") == 6
    assert "password" in read_output(demo.home / "replies")[0]["reply"]


def test_the_demo_listens_on_loopback_only_with_vllm_too(demo):
    assert {address.is_loopback for address in demo.addresses} == {True}, demo.addresses
