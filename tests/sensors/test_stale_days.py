"""A complete partition counts only if the sensor's own producer has held it against the input."""

import pytest

from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.readiness import PartitionWait, ProducerTry
from tests.support.outputs import Attempt
from tests.support.task_tries import run_try

BAD_ROWS = [{"id": number, "question": None} for number in range(3)]


@pytest.fixture(autouse=True)
def finished_days(job):
    for day in (1, 2):
        job.write(2, f"dt={day}/a.jsonl", first=10 * day)
    job.succeed()


@pytest.fixture
def outcome(job):
    def check(partition, *tries, **settings):
        wait = PartitionWait(
            str(job.output), partition, producer_task_id="answer", producer_names_its_job=True, **settings
        )
        tries = [ProducerTry(state, page and page.job) for state, page in tries]
        return wait.check(Storage(), [one.state for one in tries], lambda: tries).outcome

    return check


@pytest.mark.parametrize("slip", [{"model": "/no/such/model"}, {"template": "Another {input}"}])
def test_edited_days_do_not_pass_on_a_try_that_failed_before_it_claimed_them(job, outcome, slip):
    for day in (1, 2):
        job.write(3, f"dt={day}/a.jsonl")
    failed = run_try(job.settings(**slip))

    for partition in ("dt=1", "dt=2", ""):
        assert outcome(partition, ("up_for_retry", failed)) == "wait"
        assert outcome(partition, ("failed", failed)) == "failed"
    assert outcome("dt=1", ("failed", failed), min_share=0.5) == "failed"
    assert outcome("dt=1", ("success", run_try(job.settings()))) == "ready"


@pytest.mark.parametrize("state", ["failed", "upstream_failed", "skipped", "removed"])
def test_nor_on_a_producer_that_ended_without_a_job(outcome, state):
    assert outcome("dt=1", (state, None)) == "failed"


def test_nor_on_what_other_runs_write_meanwhile(job, outcome):
    job.write(3, "dt=2/a.jsonl")
    run_try(job.settings(partitions=["dt=2"]), "another/run/answer")
    assert outcome("dt=1", ("running", None)) == outcome("dt=2", ("running", None)) == "wait"


def test_a_day_that_the_try_has_checked_passes_although_another_day_fails(job, outcome):
    job.write(BAD_ROWS, "dt=2/a.jsonl")
    failed = run_try(job.settings())

    assert [outcome("dt=1", (state, failed)) for state in ("deferred", "up_for_retry", "failed")] == [
        "ready"
    ] * 3
    assert outcome("dt=2", ("failed", failed)) == "failed"
    assert outcome("dt=1", ("running", failed)) == "wait", "a cleared task starts with its old XComs"
    assert outcome("dt=1", ("failed", run_try(job.settings(template="Another {input}")))) == "failed"


def test_each_instance_of_a_mapped_producer_answers_for_its_own_days(job, outcome):
    first = "success", run_try(job.settings(partitions=["dt=1"]))
    second = "failed", run_try(job.settings(partitions=["dt=2"], template="Another {input}"))

    assert [outcome(name, first, ("queued", None)) for name in ("dt=1", "dt=2", "")] == [
        "ready",
        "wait",
        "wait",
    ]
    assert [outcome(name, first, second) for name in ("dt=1", "dt=2")] == ["ready", "failed"]


def test_a_day_that_is_claimed_during_the_look_does_not_pass(job):
    def claim_and_succeed():
        Attempt(job.input, job.output, overwrite=True)
        return [ProducerTry("success", None)]

    wait = PartitionWait(str(job.output), "dt=1", producer_task_id="answer", producer_names_its_job=True)
    assert wait.check(Storage(), ["running"], claim_and_succeed).outcome == "wait"


def test_a_held_day_does_not_pass_on_the_files_that_it_is_to_replace(job):
    job.write(3, "dt=1/a.jsonl")
    assert run_try(job.settings(publish=False)).this_try.state == "success"
    wait = PartitionWait(str(job.output), "dt=1", 0.1, "answer", producer_names_its_job=True)

    assert wait.check(Storage(), ["scheduled"]).outcome == "wait"
    verdict = wait.check(Storage(), ["success"])
    assert (verdict.outcome, "name the task that publishes it" in verdict.message) == ("failed", True)
