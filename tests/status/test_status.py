import json
import shlex
import shutil

import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.status.overview import read_overview
from airflow_provider_rayllm.status.summary import Summary
from tests.support.outputs import Attempt, CountingStorage, age, write_questions

DAYS = ["dt=2026-12-01", "dt=2026-12-02"]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "the replies; $(of) 'today'"


@pytest.fixture
def questions(tmp_path):
    return write_questions(tmp_path / "questions", DAYS)


@pytest.fixture
def status(capsys, output):
    def run(*flags, path=output):
        assert main(["status", str(path), *flags]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


def command_in(text):
    return shlex.split(text.splitlines()[-1])


def test_json_has_the_summary_at_the_top_with_counts_of_all_attempts_and_rates_of_the_last(
    questions, output, status
):
    Attempt(questions, output, partitions=DAYS[:1]).complete().record_run(rows_per_second=1)
    Attempt(f"{questions}/{DAYS[1]}", output / DAYS[1]).complete().record_run(rows_per_second=7)

    found = status("--json")

    assert found.keys() == {*Summary.model_fields, "partitions"}
    assert (found["state"], found["output_path"]) == ("succeeded", str(output))
    assert (found["rows_done"], found["generated_tokens"], found["partitions_done"]) == (8, 40, 2)
    assert found["rows_per_second"] == 7
    assert [(one["partition"], one["state"]) for one in found["partitions"]] == [
        (day, "complete") for day in DAYS
    ]


def test_every_failed_shard_is_listed_with_its_cause_and_a_command_that_a_shell_reads_back(
    tmp_path, output, status
):
    attempt = Attempt(write_questions(tmp_path / "many", DAYS[:1], rows=8), output)
    for number in range(7):
        attempt.fail_shard(DAYS[0], number, f"cause {number}")
    attempt.give_up(DAYS[0], "failed", "7 shards failed")

    found, text = status("--json"), status()

    expected = {f"{DAYS[0]}/part-00000{number}": f"cause {number}" for number in range(7)}
    assert (found["state"], found["error"], found["failed_shards"]) == ("failed", "7 shards failed", expected)
    assert all(f"{name}: {cause}" in text for name, cause in expected.items())
    assert command_in(text) == ["rayllm", "retry", str(output)]


def test_a_running_partition_is_called_silent_once_its_job_stops_refreshing_it(questions, output, status):
    Attempt(questions, output).complete(DAYS[0]).answer(DAYS[1], [0])
    assert status("--json")["state"] == "running"
    assert "rayllm retry" not in status()

    age(output / DAYS[1], 600)

    found = status("--json")
    assert (found["state"], found["partitions"][1]["state"]) == ("incomplete", "silent")
    assert "no sign of its job for 10 min" in status()
    assert command_in(status())[:2] == ["rayllm", "retry"]


@pytest.mark.parametrize(
    ("limit", "flags"), [(0, ["--overwrite", "--failed-rows", "--shard", DAYS[1]]), (1, [])]
)
def test_the_command_redoes_failed_rows_only_where_a_plain_retry_would_fail_again(
    questions, output, status, limit, flags
):
    attempt = Attempt(questions, output, max_failed_rows=limit).complete(DAYS[0])
    attempt.answer(DAYS[1], [0], error_of=lambda question: "too long").give_up(DAYS[1], "failed", "why")
    assert command_in(status())[3:] == flags


def test_the_command_names_the_cluster_that_ran_the_job(questions, output, status):
    Attempt(questions, output, origin={"ray_address": "http://ray-head:8265"}).give_up(DAYS[0], "stopped")
    assert command_in(status())[3:] == ["--ray-address", "http://ray-head:8265"]


def test_a_partition_with_a_damaged_state_does_not_pass_for_a_finished_output(questions, output, status):
    Attempt(questions, output).complete()
    (output / DAYS[1] / "_rayllm" / "partition.state").write_text("cut off")

    found = status("--json")

    assert (found["state"], found["partitions_done"], found["partitions_total"]) == ("incomplete", 1, 2)
    assert "Run the original job again" in status()


def test_a_copied_output_is_reported_under_its_new_path(questions, output, status, tmp_path):
    Attempt(questions, output).complete().record_run()
    shutil.copytree(output, tmp_path / "copy")
    assert status("--json", path=tmp_path / "copy")["output_path"] == str(tmp_path / "copy")


def test_control_characters_in_a_cause_do_not_reach_the_terminal(questions, output, status):
    Attempt(questions, output).fail_shard(DAYS[0], 0, "bad \x1b[2J row\nnext line")
    assert "bad \\x1b[2J row next line" in status()


@pytest.mark.parametrize("path", ["absent", "questions", "questions/dt=2026-12-01/questions.jsonl"])
def test_a_path_that_no_job_wrote_to_is_a_clear_error(questions, tmp_path, capsys, path):
    assert main(["status", str(tmp_path / path), "--json"]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert f"No job has written to {tmp_path / path}" in printed.err


def test_the_storage_calls_do_not_grow_with_the_shards(tmp_path):
    def calls(shards):
        Attempt(write_questions(tmp_path / f"in{shards}", DAYS, shards), tmp_path / f"out{shards}").complete()
        read_overview(storage := CountingStorage(), str(tmp_path / f"out{shards}"))
        return sorted(storage.calls)

    assert calls(1) == calls(6)


@pytest.mark.parametrize(
    ("run", "outlook"),
    [
        (
            {"phase": "starting the engine", "seconds_by_phase": {"waiting for resources": 9}},
            "starting the engine",
        ),
        ({"rows_per_second": 0.01, "timeline": [(100, 0, 0), (200, 1, 5)]}, "about 12 min left"),
        ({"rows_per_second": 9, "timeline": [(10, 1, 5), (310, 1, 5)]}, "no row has finished for 5 min"),
    ],
)
def test_a_running_job_says_what_it_is_doing_and_promises_no_end_while_stuck(
    questions, output, status, run, outlook
):
    Attempt(questions, output).answer(DAYS[0], [0]).record_run(**run)
    assert outlook in status().splitlines()[-1]
