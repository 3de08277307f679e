"""Filters, kept columns, trials and a bound on GPU-hours."""

import asyncio
import json
import shutil
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.runtime.spending import Budget, Prices
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.readiness import PartitionWait
from airflow_provider_rayllm.status.summary import Summary
from tests.support.jobs import attempt_for, job_status, questions

TYPED = pa.table(
    {
        "id": range(4),
        "question": [f"question {number}" for number in range(4)],
        "lang": ["en", "de", None, "en"],
        "order": [{"total": 5.5}, {"total": 20.0}, {"total": None}, None],
        "day": [date(2026, 12, day) for day in (1, 2, 3, 4)],
        "at": [datetime(2026, 12, day, tzinfo=UTC) for day in (1, 2, 3, 4)],
    }
)


@pytest.fixture
def typed(job):
    job.input.mkdir()
    pq.write_table(TYPED, job.input / "a.parquet")
    return job


def ids(job):
    return [row["id"] for row in job.rows()]


@pytest.mark.parametrize(
    "filters",
    [
        [("lang", "=", "en")],
        [("lang", "!=", "en")],
        pytest.param([("lang", "in", {"de", "fr"})], id="a set"),  # it prints in any order
        [("lang", "not in", ["en"])],
        [("lang", "not in", ["de", None])],
        [("lang", "in", ["de", None])],
        [("lang", "==", "en"), ("id", ">", 0)],
        [[("id", "<", 0.5)], [("lang", "=", "de")]],
        [("day", ">=", date(2026, 12, 3))],
        [("at", "<=", datetime(2026, 12, 2, tzinfo=UTC))],
    ],
    ids=str,
)
def test_filters_take_the_rows_that_pyarrow_takes(typed, filters):
    expected = pq.read_table(typed.input, filters=filters)["id"].to_pylist()
    summary = typed.succeed(filters=filters, rows_per_shard=2)
    assert (ids(typed), summary.rows_skipped, len(typed.model.answered())) == (
        expected,
        4 - len(expected),
        len(expected),
    )


@pytest.mark.parametrize(
    ("condition", "expected"),
    [(("order.total", ">", 10), [1]), (("day", "=", "2026-12-02"), [1]), (("at", ">", "2026-12-03"), [3])],
)
def test_filters_read_fields_and_take_dates_as_text(typed, condition, expected):
    typed.succeed(filters=[condition])
    assert ids(typed) == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (("lnag", "=", "en"), "Did you mean 'lang'"),
        (("order.totl", "=", 1), "Did you mean 'total'"),
        (("lang", ">", 3), "lang holds 'en', which cannot be compared with 3"),
        (("id", "=", "x"), "id holds 0, which cannot be compared with 'x'"),
    ],
)
def test_a_filter_that_cannot_be_meant_is_refused_before_any_work(typed, condition, message):
    assert message in typed.fail(filters=[condition]).error
    assert not typed.output.exists()


@pytest.mark.parametrize("filters", [("a", "=", 1), [("a", "~", 1)], [("a", "in", 1)], [("a", "=", None)]])
def test_a_filter_of_the_wrong_shape_is_refused(job, filters):
    with pytest.raises(ConfigError, match="filters"):
        JobSpec.parse(job.settings(filters=filters))


def test_a_csvs_text_is_compared_as_a_number_and_a_broken_record_is_never_filtered_away(job):
    (job.input / "day=1").mkdir(parents=True)
    (job.input / "day=1" / "a.csv").write_text("id,question,score\n1,a,9\n2,b,10.5\n3,c,\n4,d,1,2\n")
    summary = job.succeed(filters=[("score", ">", 9), ("day", "=", 1)], max_failed_rows=1)
    assert (ids(job), summary.rows_failed, summary.rows_skipped) == (["2", None], 1, 2)


def test_a_time_is_compared_as_a_time_however_the_file_spells_it(job):
    times = ["2026-12-02 11:00:00", "2026-12-02T11:00:00+02:00", "2026-12-02T10:00:01Z", ""]
    job.write([{**row, "at": at} for row, at in zip(questions(4), times, strict=True)])
    job.succeed(filters=[("at", ">", datetime(2026, 12, 2, 10))])
    assert ids(job) == [0, 2]


def test_a_rendered_number_is_not_compared_with_text_by_the_alphabet(job):
    job.write([{"question": "a", "score": "10.5"}])
    assert "write 9 without quotes" in job.fail(filters=[("score", ">", "9")]).error


def test_other_filters_need_overwrite_and_then_pay_for_the_new_rows_only(typed):
    typed.succeed(filters=[("id", "<", 2)])
    assert "filters: was" in typed.fail(filters=[("id", "<", 3)]).error
    summary = typed.succeed(filters=[("id", "<", 3)], overwrite=True)
    assert (summary.rows_generated, summary.rows_reused, ids(typed)) == (1, 2, [0, 1, 2])


def test_columns_that_are_neither_kept_nor_used_are_not_read_and_reuse_needs_none(typed, mocker):
    reads = mocker.spy(pq.ParquetFile, "iter_batches")
    typed.succeed(keep_columns=["ID"], filters=[("lang", "=", "en")])
    assert reads.call_args.args[3] == ["id", "question", "lang"]
    assert [name for name in typed.rows()[0] if not name.startswith("response")] == ["id"]
    (typed.input / "a.parquet").unlink()
    pq.write_table(TYPED.append_column("response", TYPED["id"]), typed.input / "b.parquet")
    summary = typed.succeed(keep_columns=[], overwrite=True)
    assert (summary.rows_reused, [row["response"] for row in typed.rows()]) == (
        2,
        [f"echo: question {number}" for number in range(4)],
    )


@pytest.mark.slow
def test_a_trial_is_no_success_for_anyone_and_the_full_run_keeps_its_answers(job, capsys):
    for day in (1, 2, 3):
        job.write(10, f"day={day}/a.jsonl", first=10 * day - 10)
    settings = {"filters": [("id", "!=", 1)], "rows_per_shard": 4}
    status = job_status(**job.settings(limit=12, **settings))
    assert (status.summary.state, status.finished_partitions, ids(job)) == (
        "succeeded",
        [],
        [0, *range(2, 13)],
    )
    assert status.summary.projection.model_dump(exclude={"gpu_hours", "cost"}) == {
        "rows": 29,
        "prompt_tokens": 58,
        "generated_tokens": 87,
    }
    assert not list(job.output.rglob("_SUCCESS"))
    verdict = PartitionWait(str(job.output), "day=1", min_share=0.5).check(Storage())
    assert (status.is_a_trial, verdict.outcome, "finished trial" in verdict.message) == (True, "wait", True)
    main(["status", str(job.output)])
    assert "A trial of 12 rows is done" in capsys.readouterr().out

    assert job.succeed(limit=12, **settings).rows_resumed == 12
    assert job.succeed(limit=3, **settings).rows_reused == 3
    summary = job.succeed(**settings)
    assert (summary.rows_reused, summary.rows_generated, summary.projection) == (12, 17, None)
    assert (len(list(job.output.rglob("_SUCCESS"))), len(job.model.answered())) == (3, 29)
    assert "which a trial would replace" in job.fail(limit=3, overwrite=True, **settings).error


def test_only_another_trial_reads_a_trials_output(job):
    job.write(5)
    job.succeed(limit=2)
    second = {"input_path": job.output, "output_path": job.folder / "second", "output_column": "again"}
    assert "is the output of a trial" in job.fail(**second).error
    assert job.succeed(**second, sample=1).rows_total == 2
    job.succeed()
    summary = job.succeed(**second)
    assert (summary.rows_total, summary.rows_reused) == (5, 2)


def test_a_sample_without_rows_says_so_and_loses_no_earlier_answer(job):
    job.write(5)
    job.succeed(limit=2)
    assert "holds none of the 5 rows" in job.succeed(sample=1e-9).warnings[-1]
    assert job.succeed().rows_reused == 2


@pytest.mark.parametrize("trial", [{"limit": 3}, {"sample": 0.2}, {"sample": 0.2, "limit": 3}], ids=str)
def test_preview_shows_the_rows_that_the_trial_takes(job, trial, capsys):
    job.write(50)
    job.succeed(**trial, filters=[["id", ">", 1]])
    settings = job.settings(**trial, filters=[["id", ">", 1]])
    del settings["model"]
    (config := job.folder / "job.yaml").write_text(json.dumps(settings))
    assert main(["preview", "--config", str(config), "--json"]) == 0
    assert [json.loads(line)["row"]["id"] for line in capsys.readouterr().out.splitlines()] == ids(job)


def test_a_sample_takes_the_same_rows_however_they_are_filed(job):
    job.write(1000)
    assert 70 < job.succeed(sample=0.1).rows_total < 130
    first = set(ids(job))
    job.write(questions(1000)[::-1])
    assert (job.succeed(sample=0.1, rows_per_shard=300).rows_generated, set(ids(job))) == (0, first)


def test_a_projection_counts_one_start_and_the_rows_at_the_trials_rate():
    rates = {"rows_per_second": 10, "engine_start_seconds": 60, "gpus": 2, "gpu_seconds": 140, "engines": 2}
    trial = Summary(output_path="", rows_total=100, rows_done=100, generated_tokens=500, **rates)
    Prices(gpu_hour=3).project(trial, rows_untried=35_300)
    projection = trial.projection
    assert (projection.generated_tokens, projection.gpu_hours, projection.cost) == (177_000, 2, 6)


def test_the_ceiling_names_earlier_tries_and_counts_no_wait_of_warm_engines():
    earlier = Summary(output_path="", gpu_seconds=3600 + 7200, idle_gpu_seconds=7200)
    now = Summary(output_path="", rows_total=9, gpu_seconds=1800)
    assert Budget(2, [earlier]).error(now) is None
    assert "used 1.5 GPU-hours" in (text := str(Budget(1.5, [earlier]).error(now)))
    assert "That includes 1 earlier try of this task run." in text


@pytest.mark.slow
def test_max_gpu_hours_counts_over_the_tries_of_a_task_run_and_resumes_when_raised(job, mocker):
    def run(seconds, task_run="monday"):
        spec = JobSpec.parse(job.settings(gpus_per_worker=1, max_gpu_hours=seconds / 3600))
        return asyncio.run(attempt_for(JobRequest(run=spec, task_run=task_run)).run())

    mocker.patch("airflow_provider_rayllm.runtime.attempt._STATUS_SECONDS", 0.05)
    job.write(200)
    job.model.configure(delay=0.05, max_sequences=8)
    first = run(0.3)
    assert (first.summary.state, first.retryable) == ("failed", False)
    assert f"{first.summary.rows_done} of 200 rows are done and saved" in first.summary.error
    assert "would take about" in first.summary.error
    assert (run(0.3).summary.rows_done, job.model.starts()) == (first.summary.rows_done, 1)
    assert first.summary.rows_done < run(0.2, "tuesday").summary.rows_done < 200
    assert run(60).summary.state == "succeeded"
    job.assert_each_row_once(200)
    assert len(job.model.answered()) <= 200 + 2 * 10  # the rows in flight at the two stops


@pytest.mark.slow
@pytest.mark.parametrize("state", ["intact", "damaged"])
def test_a_failed_jobs_output_is_no_input_until_it_is_finished(job, state):
    job.write(10, "dt=1/a.jsonl")
    job.write([*questions(10), {"id": 10}], "dt=2/a.jsonl")
    job.fail(rows_per_shard=10, max_failed_rows=0)
    if state == "damaged":
        (job.output / "dt=2/_rayllm/partition.state").write_text("?")
    second = {"input_path": job.output, "output_path": job.folder / "second", "output_column": "again"}
    assert f"{job.output}/dt=2 has no _SUCCESS" in job.fail(**second).error
    assert not (job.folder / "second").exists()
    assert job.succeed(**second, limit=3).rows_total == 3
    assert job.succeed(**second, partitions=["dt=1"]).rows_total == 10
    job.succeed(rows_per_shard=10, max_failed_rows=1)
    assert job.succeed(**second, max_failed_rows=1).rows_total == 21


@pytest.mark.parametrize("kind", ["has _SUCCESS", "was copied"])
def test_an_output_is_whole_with_its_success_file_or_without_its_checkpoint(job, kind):
    job.write(5)
    job.succeed(limit=2)
    if kind == "has _SUCCESS":
        (job.output / "_SUCCESS").touch()
    else:
        shutil.rmtree(job.output / "_rayllm")
    second = {"input_path": job.output, "output_path": job.folder / "second", "output_column": "again"}
    assert job.succeed(**second).rows_total == 2
