import time

import pytest

from airflow_provider_rayllm.checkpoint.documents import Totals
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.readiness import PartitionWait
from tests.support.outputs import Attempt, CountingStorage, age, write_questions

DAY, NEXT_DAY = "dt=2026-12-01", "dt=2026-12-02"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "replies"


@pytest.fixture
def questions(tmp_path):
    return write_questions(tmp_path / "questions", [DAY, NEXT_DAY])


@pytest.fixture
def outcome(output):
    def check(partition=DAY, producer=None, **settings):
        wait = PartitionWait(str(output), partition, producer_task_id=producer and "answer", **settings)
        return wait.check(Storage(), producer or []).outcome

    return check


def test_a_partition_is_ready_once_complete_while_the_job_goes_on(questions, output, outcome):
    assert outcome() == "wait"
    attempt = Attempt(questions, output).answer(DAY)
    assert outcome() == "wait"
    attempt.complete(DAY)
    assert (outcome(), outcome(NEXT_DAY), outcome("")) == ("ready", "wait", "wait")


def test_a_share_counts_only_rows_that_a_reader_can_see(questions, output, outcome):
    attempt = Attempt(questions, output).answer(DAY, [0]).refresh(DAY, totals=Totals(rows=4))
    assert outcome(min_share=0.5) == "wait"
    attempt.answer(DAY, [1])
    assert outcome(min_share=0.5) == "ready"


def test_a_failed_partition_fails_even_past_its_share(questions, output, outcome):
    Attempt(questions, output).answer(DAY).give_up(DAY, "failed", "too many rows failed")
    assert outcome() == outcome(min_share=0.5) == "failed"


def test_a_stopped_or_silent_partition_is_waited_for(questions, output, outcome):
    Attempt(questions, output).give_up(DAY, "stopped")
    age(output / NEXT_DAY, 600)
    assert outcome(DAY) == outcome(NEXT_DAY) == "wait"


def test_a_partition_that_is_being_redone_is_not_ready_at_any_moment_of_the_claim(questions, output, outcome):
    Attempt(questions, output).complete(DAY)
    seen = []

    class Watched(Storage):
        def write(self, path, *arguments):
            version = super().write(path, *arguments)
            if seen or path.endswith(".state"):  # which is the claim
                seen.append(outcome(min_share=0.25))
            return version

    redo = Attempt(questions, output, Watched(), model="another/model", overwrite=True, partitions=[DAY])

    assert set(seen) == {"wait"}
    redo.complete()
    assert outcome() == "ready"


def test_a_partition_without_its_success_file_is_not_ready(questions, output, outcome):
    Attempt(questions, output).complete(DAY)
    (output / DAY / "_SUCCESS").unlink()
    assert outcome() == "wait"


@pytest.mark.parametrize(
    "states", [[None], ["queued"], ["up_for_retry"], ["deferred"], ["failed", "running"]]
)
def test_a_failure_is_waited_out_while_the_producer_may_try_again(questions, output, outcome, states):
    Attempt(questions, output).give_up(DAY, "failed", "the engine died")
    assert outcome(producer=states) == "wait"


def test_nothing_is_waited_for_once_the_producer_has_ended_unless_another_job_is_at_it(
    questions, output, outcome
):
    assert outcome(producer=["success"]) == "failed"
    attempt = Attempt(questions, output)
    assert outcome(producer=["failed"]) == "wait"
    attempt.give_up(DAY, "stopped")
    assert outcome(producer=["failed"]) == "failed"


def test_an_earlier_runs_result_counts_only_once_the_producer_has_passed_it_over(questions, output, outcome):
    Attempt(questions, output, partitions=[DAY]).complete().record_run()
    since = time.time()
    assert outcome(producer=["queued"], since=since) == "wait"
    assert outcome(producer=["success"], since=since) == "ready"
    assert outcome(producer=["failed"], since=since) == "failed"
    Attempt(questions, output, partitions=[NEXT_DAY]).record_run()
    assert outcome(producer=["running"], since=since) == "wait"

    Attempt(questions, output).record_run()

    assert outcome(producer=["running"], since=since) == "ready"


def test_a_partition_with_sub_partitions_needs_them_all(tmp_path, output, outcome):
    europe, asia, other_day = f"{DAY}/region=eu", f"{DAY}/region=asia", f"{NEXT_DAY}/region=eu"
    attempt = Attempt(write_questions(tmp_path / "in", [europe, asia, other_day]), output).complete(europe)
    assert (outcome(), outcome(europe), outcome(min_share=0.5)) == ("wait", "ready", "ready")

    attempt.complete(asia).give_up(other_day, "failed", "the engine died")

    assert (outcome(), outcome(NEXT_DAY)) == ("ready", "failed")


def test_files_beside_the_sub_partitions_do_not_stand_for_the_whole(tmp_path, output, outcome):
    Attempt(write_questions(tmp_path / "in", [DAY, f"{DAY}/region=eu"], 1), output).complete(DAY)
    assert outcome() == "wait"


def test_a_look_costs_at_most_three_calls_and_lists_no_large_folder(tmp_path):
    def calls(attempt):
        PartitionWait(attempt.spec.output_path, DAY).check(storage := CountingStorage())
        return storage.calls

    small = Attempt(write_questions(tmp_path / "small", [DAY], 2), tmp_path / "a").complete()
    large = Attempt(write_questions(tmp_path / "large", [DAY], 1000), tmp_path / "b")
    assert calls(small) == ["read", "stat", "list_folder"]
    assert calls(large) == ["read"]


@pytest.mark.parametrize("name", ["2026-12-01", "dt=1/../..", "=1"])
def test_a_name_that_no_job_would_write_is_refused(outcome, name):
    with pytest.raises(ConfigError, match="key=value"):
        outcome(name)
