"""What readers see while checks or an approval hold a partition back, and how it gets published."""

import itertools
import json
import re
import time

import pyarrow as pa
import pytest

from airflow_provider_rayllm import DriftCheck, ShareCheck
from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.client.publishing import Approval, publish_output
from airflow_provider_rayllm.io.sinks.parquet import decode_parquet
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.compare.comparison import compare
from airflow_provider_rayllm.status.metrics import read_metrics
from airflow_provider_rayllm.status.readiness import PartitionWait
from tests.support.jobs import job_status, questions, run_job
from tests.support.memory_store import Intercepted, MemoryStore, registered, write_partitions
from tests.support.tables import Delta, tickets


def low_ids(at_least, **more):
    return [ShareCheck(where=[("id", "<", 4)], at_least=at_least, name="low", **more)]


def publish(job, *flags):
    return main(["publish", str(job.output), *flags])


def metrics(job, partition=""):
    return read_metrics(Storage(), str(job.output), partition)


def test_a_miss_shows_nothing_keeps_the_answers_and_is_final(job):
    job.write(8)
    table = Delta(job.folder)
    settings = job.settings(checks=low_ids(0.9), output_table=table.as_output, rows_per_shard=3)
    status = job_status(**settings)
    assert (status.retryable, status.summary.error_code) == (False, "check_failed")
    assert "it is 0.5, and must be at least 0.9 (4 of 8 rows have id < 4)" in status.summary.error
    assert "part-000001, row 2: question='question 4', id='4'" in status.summary.error
    assert status.summary.model_dump()["checks"] == [{"name": "low", "value": 0.5, "passed": False}]

    assert run_job(**settings).error_code == "check_failed"
    for retry in (
        {},
        {"overwrite": True, "retry_failed_rows": True},
        {"overrides": {"max_failed_rows": 1.0}},
    ):
        assert job.retry(**retry).error_code == "check_failed"
    assert (job.published(), table.read().num_rows, status.finished_partitions) == ({}, 0, [])

    assert run_job(**settings | {"checks": low_ids(0.5)}).checks[0].passed
    job.assert_each_row_once(8)
    assert (table.read().num_rows, job.model.starts()) == (8, 1)


def test_a_partition_that_never_got_to_its_checks_is_hidden_and_cannot_be_published(job):
    job.model.configure(max_prompt_words=2)
    job.write([*questions(3), {"id": 3, "question": "far too long"}])
    assert job.fail(checks=low_ids(0.5), rows_per_shard=2, max_failed_rows=0).shards_done == 2
    assert (job.published(), metrics(job)["share"]) == ({}, 0)
    assert publish(job, "--reason", "in a hurry") == 1


def test_the_command_publishes_what_is_held_and_fails_for_a_partition_without_a_result(job, capsys):
    job.model.configure(max_prompt_words=2)
    job.write(2, "dt=1/a.jsonl")
    job.write([{"id": 3, "question": "far too long"}], "dt=2/a.jsonl")
    job.fail(publish=False)
    assert (publish(job), metrics(job, "dt=1")["state"]) == (1, "complete")
    assert f"1 partition(s) had no result to publish, such as {job.output}/dt=2" in capsys.readouterr().err
    assert publish(job, "--partition", "dt=1") == 0


@pytest.mark.slow
@pytest.mark.parametrize("change", ["a late file", "an edit", "a prompt"])
@pytest.mark.parametrize("gate", [{"checks": low_ids(1)}, {"publish": False}])
def test_what_was_published_stays_until_the_new_result_is(job, change, gate):
    job.write(4)
    job.succeed()
    before, settings = job.published(), {}
    job.write(*{"a late file": (4, "b.jsonl", 4)}.get(change, (8,)))
    if change == "a prompt":
        settings = {"template": "new {input}", "overwrite": True}
    assert job.run(**gate, **settings).partitions_held == 1
    assert job.published() == before
    assert PartitionWait(str(job.output), min_share=0.1).check(Storage()).outcome != "ready"
    downstream = job.succeed(input_path=job.output, output_path=job.folder / "next", output_column="second")
    assert downstream.rows_total == 4
    reused = job.succeed(output_path=job.folder / "copy", reuse_from=job.output).rows_reused
    assert reused == (4 if change == "a prompt" else 8)

    assert publish(job, "--reason", "known") == 0
    assert [row["id"] for row in job.rows()] == list(range(8))
    assert PartitionWait(str(job.output)).check(Storage()).outcome == "ready"


def test_a_held_first_run_is_published_by_nobody_else(job, capsys):
    job.write(4)
    status = job_status(**job.settings(publish=False))
    assert (status.summary.state, status.finished_partitions) == ("succeeded", [])
    assert job.succeed(publish=False).partitions_held == job.retry().partitions_held == 1
    assert job.fail(publish=False, template="new {input}").error_code == "settings_changed"
    assert (job.published(), job.model.starts()) == ({}, 1)
    verdict = PartitionWait(str(job.output)).check(Storage())
    assert (verdict.outcome, verdict.metrics["state"], verdict.metrics["share"]) == ("wait", "held", 0)
    job.fail(input_path=job.output, output_path=job.folder / "next", output_column="second")
    assert job.succeed(output_path=job.folder / "copy", reuse_from=job.output).rows_reused == 4
    assert main(["status", str(job.output)]) == 0
    assert "4 rows answered, and 1 partition held back" in capsys.readouterr().out

    def stored_format():
        return json.loads((job.output / "_rayllm/partition.state").read_text().split("\n")[0])[
            "rayllm_format"
        ]

    assert stored_format() == 2  # which the release that would pay for them again refuses
    assert (publish(job), publish(job), stored_format()) == (0, 0, 1)
    job.assert_each_row_once(4)
    assert job.succeed(publish=False).partitions_held == 0


def test_a_table_that_refuses_is_found_before_any_file_is_published(job):
    job.write(4)
    job.succeed(publish=False, output_table=(table := Delta(job.folder)).as_output)
    table.append(pa.Table.from_pylist([{"id": 9}], table.read().schema))
    assert (publish(job), job.published(), metrics(job)["state"]) == (1, {}, "held")
    table.delete("id = 9")
    assert (publish(job), table.read().num_rows) == (0, 4)


def test_a_new_check_on_a_finished_output_is_measured_without_an_engine(job):
    job.write(8)
    job.succeed()
    before = job.published()
    for _ in range(2):
        assert job.fail(checks=low_ids(0.9)).checks[0].value == 0.5
        assert (job.published(), metrics(job)["state"]) == (before, "failed")
    assert job.succeed(checks=low_ids(0.5), publish=False).partitions_done == 1
    assert job.fail(checks=low_ids(0.6)).error_code == "check_failed"
    assert (job.succeed().checks, metrics(job)["state"], job.model.starts()) == ([], "complete", 1)


def test_a_retry_of_a_finished_output_follows_a_later_publish_false(job):
    job.model.configure(max_prompt_words=2)
    job.write([*questions(3), {"id": 3, "question": "far too long"}])
    job.succeed()
    job.succeed(publish=False)
    before = job.published()
    job.model.configure(max_prompt_words=None)
    assert job.retry(retry_failed_rows=True).partitions_held == 1
    assert job.published() == before


def test_a_warning_publishes_and_says_so_each_time(job):
    job.write(8)
    for _ in range(2):
        summary = job.succeed(checks=low_ids(0.9, severity="warn"))
        assert summary.checks[0].passed is False
        assert "The check 'low' failed" in summary.warnings[0]
    job.assert_each_row_once(8)


def test_each_partition_has_its_own_verdict(job):
    job.write(4, "dt=1/a.jsonl")
    job.write(4, "dt=2/a.jsonl", first=3)
    summary = job.fail(checks=low_ids(0.9))
    assert (summary.partitions_done, summary.partitions_held, summary.checks[0].value) == (1, 1, 0.25)
    assert sorted(job.published()) == ["dt=1/_SUCCESS", "dt=1/part-000000.rayllm.parquet"]


def test_a_trial_is_checked_and_its_answers_count_for_the_full_run(job):
    job.write(8)
    assert job.fail(limit=6, checks=low_ids(0.9)).error_code == "check_failed"
    assert job.published() == {}
    job.succeed(limit=6, checks=low_ids(0.5), publish=False)
    assert publish(job) == 0
    assert list(job.published()) == ["part-000000.rayllm.parquet"]
    assert job.succeed(checks=low_ids(0.5)).rows_generated == 2
    job.assert_each_row_once(8)


def test_an_empty_day_is_published_with_a_warning(job):
    job.write(8)
    summary = job.succeed(filters=[("id", ">", 100)], checks=low_ids(0.9))
    assert (summary.checks[0].passed, metrics(job)["state"]) == (None, "complete")
    assert any("there are no rows" in text for text in summary.warnings)


def test_publishing_past_a_miss_takes_a_reason_that_holds_for_those_files_alone(job, capsys):
    job.write(8)
    table = Delta(job.folder)
    settings = {"checks": low_ids(0.9), "output_table": table.as_output}
    job.fail(**settings)
    assert (publish(job), publish(job, "--reason", " "), job.published()) == (1, 1, {})
    assert "must be at least 0.9" in capsys.readouterr().err
    assert (publish(job, "--reason", "the ids moved"), table.read().num_rows) == (0, 8)
    assert metrics(job)["checks"] == [
        {"name": "low", "value": 0.5, "passed": False, "reason": "the ids moved"}
    ]
    assert "the ids moved" in job.succeed(**settings).warnings[0]
    job.succeed(**settings | {"checks": [*low_ids(0.9), ShareCheck(where=[("id", ">=", 0)], at_least=1)]})
    job.write(8, "b.jsonl")
    assert job.fail(**settings).checks[0].value == 0.5


def test_a_result_that_has_changed_since_it_was_seen_is_not_published(job, capsys):
    job.write(4)
    job.succeed(publish=False)
    seen = metrics(job)["review_id"]
    job.succeed(publish=False)
    assert metrics(job)["review_id"] == seen
    job.write(1, "b.jsonl", first=4)
    job.succeed(publish=False)
    assert (publish(job, "--expect", seen), job.published()) == (1, {})
    assert "was answered again since it was looked at" in capsys.readouterr().err
    next(job.output.glob("_rayllm/staged/*.part")).write_bytes(b"other")
    assert (publish(job), job.published()) == (1, {})
    job.succeed(publish=False)
    latest = metrics(job)["review_id"]
    assert [publish(job, "--expect", one) for one in (latest, latest, seen)] == [0, 0, 1]
    job.assert_each_row_once(5)


def test_a_held_result_follows_its_input_table(job):
    (table := Delta(job.folder)).append(tickets(range(4, 8)))
    job.fail(**table.as_input, checks=low_ids(0.5))
    table.append(tickets(range(4)))
    assert job.succeed(**table.as_input, checks=low_ids(0.5)).rows_generated == 4


@pytest.mark.parametrize(
    "gate", [{"checks": [ShareCheck(where=[("id", "<", 0)], at_least=1)]}, {"publish": False}]
)
def test_a_partition_that_has_moved_is_emptied_only_with_its_heir(job, gate):
    job.write(4, "dt=1/a.jsonl")
    job.succeed()
    before = job.published()
    (job.input / "dt=1").rename(job.input / "dt=2")
    assert job.run(**gate).partitions_held == 2
    assert (publish(job, "--partition", "dt=1"), job.published()) == (1, before)
    assert publish(job, "--reason", "known") == 0
    assert [row["dt"] for row in job.rows()] == [2] * 4


@pytest.mark.slow
@pytest.mark.parametrize("by_the_job", [False, True])
def test_replaced_answers_are_kept_from_the_day_that_readers_lose_them(job, monkeypatch, by_the_job):
    job.write(4)
    job.succeed(template="old {input}")
    for template in ("rejected {input}", "new {input}"):
        job.succeed(template=template, overwrite=True, publish=False)
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 8 * 86_400)
    job.succeed(template="new {input}") if by_the_job else publish(job)
    assert compare(Storage(), str(job.output), None).settings["template"].a == "old {input}"
    assert job.succeed(template="old {input}", overwrite=True).rows_reused == 4


@pytest.mark.slow
def test_a_change_is_checked_compared_and_published_over_s3(job, seaweed_s3, monkeypatch):
    for name, value in seaweed_s3.environment.items():
        monkeypatch.setenv(name, value)
    job.write(8, "dt=1/a.jsonl")
    job.output, storage = f"{seaweed_s3.url}/out", Storage(seaweed_s3.access)
    table = {"format": "delta", "path": f"{seaweed_s3.url}/table"}
    settings = {"access": seaweed_s3.access, "rows_per_shard": 3, "output_table": table}

    def seen():
        files = storage.list_folder(f"{job.output}/dt=1").files
        parts = (storage.read(one.path)[0] for one in files if one.path.endswith(".parquet"))
        answers = [text for data in parts for text in decode_parquet(data)["response"].to_pylist()]
        log = storage.list_folder(f"{table['path']}/_delta_log").files
        return answers, sum(one.path.endswith(".json") for one in log)

    job.succeed(**settings, checks=low_ids(0.5))
    before = seen()
    drift = DriftCheck(against=f"{job.output}/dt=1", at_most=0.1)
    settings |= {"template": "new {input}", "overwrite": True, "checks": [drift]}
    assert job.fail(**settings).checks[0].value == 1
    assert compare(storage, job.output, None).rows_changed == 8
    assert (publish(job), seen()) == (1, before)
    assert publish(job, "--reason", "longer on purpose") == 0
    assert seen() == ([f"echo: new question {number}" for number in range(8)], before[1] + 1)
    assert PartitionWait(job.output).check(storage).outcome == "ready"
    assert job.succeed(**settings).rows_generated == 0


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_publishing_goes_on_after_a_kill_at_any_call_and_never_mixes_answers(job):
    with registered(MemoryStore()) as store:
        settings = job.settings(**write_partitions(store, "mem://b", 1, rows=4), rows_per_shard=2)
        run_job(**settings)
        run_job(
            **settings,
            template="new {input}",
            overwrite=True,
            checks=[ShareCheck(where=[("id", "<", 0)], at_least=1)],
        )
    approval = Approval("someone", "it is fine")

    def seen(store):
        parts = (data for path, (data, _) in store.files.items() if path.endswith(".parquet"))
        answers = [text for data in parts for text in decode_parquet(data)["response"].to_pylist()]
        return answers, any(path.endswith("_SUCCESS") for path in store.files)

    for last in itertools.count(1):

        def kill(number, last=last):
            if number >= last:
                raise Killed

        with registered(MemoryStore(store.files)) as copy:
            try:
                publish_output(Intercepted(copy, kill), "mem://b/out", approval, print)
                break
            except Killed:
                answers, has_success = seen(copy)
            assert len(set(answers)) <= 1
            assert len(answers) == 4 or not has_success
            [partition] = publish_output(copy, "mem://b/out", approval, print)
            assert (partition.status, partition.review.results[0].reason) == ("complete", "it is fine")
            assert seen(copy) == (["echo: new q"] * 4, True)
    assert last > 40


def test_the_text_for_an_approval_keeps_what_users_wrote_as_text(job):
    job.write([{"id": 5, "question": "![x](http://a.example/b) `` <b>\n# | www.a.example"}])
    text = job_status(**job.settings(publish=False, checks=low_ids(0.9, severity="warn"))).review
    assert "**Held back: 1 of 1 rows**" in text
    assert "**Warning**: ` low ` is 0, and must be at least 0.9." in text
    assert "``` echo: ![x](http://a.example/b) `` <b> # | www.a.example ```" in text
    outside = re.sub(r"(`+) .*? \1(?!`)", "", text)
    assert not re.search(r"example|<b>|`", outside)
