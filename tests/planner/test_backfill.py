"""Many partitions in one task, and retries of failed shards."""

import json

import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.checkpoint.claim import Claim
from airflow_provider_rayllm.checkpoint.documents import Progress
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.runtime import tracker
from airflow_provider_rayllm.status.counts import fill_in_counts
from airflow_provider_rayllm.status.partitions import read_failures, read_partition, read_partitions
from airflow_provider_rayllm.status.summary import Summary
from tests.support.jobs import LocalBackend, questions

DAYS = [f"dt=2026-12-0{day}" for day in (1, 2, 3)]


@pytest.fixture
def days(job):
    for index, day in enumerate(DAYS):
        job.write(4, f"{day}/a.jsonl", first=4 * index)
    return job


def statuses(job):
    return {partition.name: partition.status for partition in read_partitions(Storage(), str(job.output))}


def test_a_backfill_starts_one_engine_and_keeps_the_layout(days):
    summary = days.succeed()
    assert (summary.partitions_total, summary.partitions_done, days.model.starts()) == (3, 3, 1)
    assert [row["dt"] for row in days.rows()] == [day[3:] for day in DAYS for _ in range(4)]
    days.assert_each_row_once(12)


def test_daily_runs_and_a_backfill_share_their_work_and_their_schema(days):
    days.succeed(input_path=days.input / DAYS[1], output_path=days.output / DAYS[1])
    assert days.succeed().rows_resumed == 4
    assert days.succeed(input_path=days.input / DAYS[0], output_path=days.output / DAYS[0]).rows_resumed == 4
    assert len(days.model.answered()) == 12
    assert len({str(pq.read_schema(file)) for file in days.output.rglob("*.parquet")}) == 1


def test_a_day_that_lacks_a_column_takes_the_schema_of_the_day_before(job):
    job.write([{"question": "a", "score": 1.5}], f"{DAYS[0]}/a.jsonl")
    job.write([{"question": "b"}], f"{DAYS[1]}/a.jsonl")
    for day in DAYS[:2]:
        job.succeed(input_path=job.input / day, output_path=job.output / day)
    assert len({str(pq.read_schema(file)) for file in job.output.rglob("*.parquet")}) == 1


@pytest.mark.parametrize(
    ("partitions", "expected"), [([DAYS[0], DAYS[2]], [0, 2]), ({"start": "2026-12-02"}, [1, 2])]
)
def test_partitions_are_chosen_by_list_or_date_range(days, partitions, expected):
    days.succeed(partitions=partitions)
    assert statuses(days) == {DAYS[index]: "complete" for index in expected}


@pytest.mark.parametrize("order", ["ascending", "descending"])
def test_partitions_finish_in_the_stated_order_even_if_the_first_is_slow(days, order):
    expected = sorted(DAYS, reverse=order == "descending")
    days.model.configure(slow_on="question 0" if order == "ascending" else "question 11", slow_delay=0.2)
    days.succeed(partition_order=order, num_workers=2)
    ended = {day: read_partition(Storage(), str(days.output), day).state.updated_at for day in DAYS}
    assert sorted(DAYS, key=ended.get) == expected


def test_one_stale_partition_stops_the_backfill_before_it_touches_any(days):
    days.succeed(partitions=[DAYS[2]], template="old {input}")
    assert DAYS[2] in days.fail().error
    assert statuses(days) == {DAYS[2]: "complete"}


def test_max_failed_rows_applies_to_each_partition(days):
    days.write([{"id": 20, "question": ""}] * 2, f"{DAYS[1]}/b.jsonl")
    assert f"2 of 6 rows in {DAYS[1]} failed" in days.fail(max_failed_rows=0.2).error
    assert list(statuses(days).values()) == ["complete", "failed", "complete"]


def block(job, *parts):
    """A folder in a file's place makes that one write fail."""
    folders = [job.output / day / f"part-00000{number}.rayllm.parquet" for day, number in parts]
    for folder in folders:
        folder.mkdir(parents=True)
    job.fail(rows_per_shard=2, max_shard_retries=0)
    for folder in folders:
        folder.rmdir()


def test_a_failed_shard_stops_no_other_and_a_retry_needs_only_the_output(days):
    block(days, (DAYS[0], 1))
    assert list(statuses(days).values()) == ["failed", "complete", "complete"]
    failures = read_failures(Storage(), read_partition(Storage(), str(days.output), DAYS[0]))
    assert list(failures) == [f"{DAYS[0]}/part-000001"]
    [failure] = failures.values()
    assert ("Cannot write" in failure.cause, failure.error_code) == (True, "storage_failed")
    assert not list((days.output / DAYS[0]).rglob("000001.done"))

    summary = days.retry(overrides={"num_workers": 2})
    assert (summary.state, summary.shards_failed, summary.partitions_done) == ("succeeded", 0, 3)
    assert len(days.model.answered()) == 12
    days.assert_each_row_once(12)


def test_a_retry_of_named_shards_leaves_the_others(days):
    block(days, (DAYS[0], 0), (DAYS[0], 1), (DAYS[2], 0))
    assert "Did you mean" in days.retry(shards=["part-000001"]).error
    summary = days.retry(shards=[f"{DAYS[0]}/part-000001"])
    assert (summary.state, list(summary.failed_shards)) == ("succeeded", [f"{DAYS[0]}/part-000000"])
    assert list(statuses(days).values()) == ["failed", "complete", "failed"]


def test_a_retry_cannot_change_answers(days):
    block(days, (DAYS[0], 1))
    assert "vllm_kwargs.dtype" in days.retry(overrides={"vllm_kwargs": {"dtype": "half"}}).error


def test_a_retry_of_a_folder_that_no_job_wrote_says_so(job):
    assert "No job has written" in job.retry().error


@pytest.mark.parametrize("output_format", ["parquet", "jsonl", "openai"])
def test_failed_rows_are_redone_on_request_and_good_ones_are_kept(job, output_format):
    job.write([*questions(3), {"id": 3, "question": "far too long a prompt"}])
    job.model.configure(max_prompt_words=3)
    assert job.succeed(output_format=output_format).rows_failed == 1
    job.model.configure(max_prompt_words=None)
    assert job.retry().rows_generated == 0

    summary = job.retry(retry_failed_rows=True)
    assert (summary.state, summary.rows_generated, summary.rows_resumed) == ("succeeded", 1, 3)
    assert (summary.rows_failed, summary.prompt_tokens) == (0, 11)
    assert job.model.answered()[3:] == ["far too long a prompt"]
    assert job.succeed(output_format=output_format).rows_resumed == 4


def test_failed_rows_are_not_redone_without_their_input(job):
    job.write([*questions(3), {"id": 3}])
    job.succeed()
    (job.input / "a.jsonl").unlink()
    assert "went missing" in job.retry(retry_failed_rows=True).error
    assert (len(job.rows()), statuses(job)) == (4, {"": "complete"})


def test_a_claim_that_fails_leaves_no_partition_looking_busy(days):
    (days.output / DAYS[2]).mkdir(parents=True)
    (days.output / DAYS[2] / "_rayllm").touch()
    assert "Cannot write" in days.fail().error
    assert list(statuses(days).values()) == ["stopped", "stopped"]


def test_a_plan_keeps_only_its_own_entries_of_a_list_of_inputs(days):
    days.succeed(input_path=[str(days.input / day / "a.jsonl") for day in DAYS], output_path=days.output)
    plans = [plan.read_text() for plan in days.output.rglob("*.plan")]
    assert sum(text.count(f"{DAYS[0]}/a.jsonl") for text in plans) == 2  # as an entry, and as a planned file


def test_the_summary_stays_small_at_5000_failed_shards():
    failures = {f"dt=2026-12-01/part-{number:06d}": "x" * 2000 for number in range(5000)}
    progress = Progress(shards_total=10_000, shards_failed=5000)
    summary = fill_in_counts(Summary(output_path="s3://a/b"), [progress], failures)
    assert summary.shards_failed == 5000
    assert len(json.dumps(summary.model_dump(), allow_nan=False)) < 4000


@pytest.mark.slow
def test_partitions_that_wait_their_turn_in_a_retry_keep_their_heartbeat(days, mocker):
    for day in DAYS[:2]:  # their settings differ, so the retry answers one after the other
        days.fail(
            partitions=[day],
            template=f"{day} {{input}}",
            timeouts={"resources": 0.01},
            backend=LocalBackend(0),
        )
    mocker.patch.multiple(tracker, _HEARTBEAT_SECONDS=0.1, _REFRESH_SECONDS=0.1)
    updates = mocker.spy(Claim, "update")
    days.model.configure(slow_on=DAYS[0], slow_delay=1.3)
    assert days.retry(overrides={"timeouts": {"resources": 60}}).state == "succeeded"
    calls = [(call.args[0].layout.folder[-13:], call.kwargs.get("status")) for call in updates.call_args_list]
    assert (DAYS[1], None) in calls[: calls.index((DAYS[0], "complete"))]
