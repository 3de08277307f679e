"""A retry that takes mended input, or accepts failed rows."""

import shutil

import pytest

from tests.support.jobs import questions, retry_job, write_jsonl

REPAIR = {"overwrite": True, "retry_failed_rows": True}


def with_gaps(count, *bad, first=0):
    return [{**row, "question": None} if row["id"] in bad else row for row in questions(count, first)]


def test_only_the_mended_rows_are_paid_for_and_the_job_then_finds_its_work_done(job):
    job.write(with_gaps(10, 2, 7))
    job.write(5, "b.jsonl", first=10)
    job.fail(rows_per_shard=4)
    job.write(10)

    assert "retry with `overwrite=True`" in job.retry(retry_failed_rows=True).error
    summary = job.retry(overwrite=True)

    assert (summary.state, summary.rows_generated, summary.rows_reused) == ("succeeded", 2, 8)
    assert (job.output / "_SUCCESS").exists()
    job.assert_each_row_once(15)
    assert job.succeed(rows_per_shard=4).rows_generated == 0
    assert len(job.model.answered()) == 15


def test_one_retry_redoes_the_failed_rows_of_mended_and_of_untouched_files(job):
    job.write(with_gaps(3, 1))
    job.write([{"id": 3, "question": "a long question"}], "b.jsonl")
    job.model.configure(max_prompt_words=2)
    job.fail(max_failed_rows=0)
    job.write(3)
    job.model.configure(max_prompt_words=None)

    assert job.retry(**REPAIR).state == "succeeded"
    assert sorted(job.model.answered()[2:]) == ["a long question", "question 1"]


@pytest.mark.slow
@pytest.mark.parametrize("written_by", ["a backfill", "daily runs", "a list of files"])
@pytest.mark.parametrize("aimed_at", ["", "dt=2"])
def test_any_job_is_repaired_from_its_root_or_from_the_partition(job, written_by, aimed_at):
    files = [job.write(3, "dt=1/x/a.jsonl"), job.write(with_gaps(3, 4, 5, first=3), "dt=2/y/a.jsonl")]
    daily = [{"input_path": job.input / day, "output_path": job.output / day} for day in ("dt=1", "dt=2")]
    runs = {"a backfill": [{}], "daily runs": daily, "a list of files": [{"input_path": files}]}[written_by]
    assert [job.run(**run).state for run in runs][-1] == "failed"
    job.write(3, "dt=2/y/a.jsonl", first=3)

    summary = retry_job(job.output / aimed_at, **REPAIR)

    assert (summary.state, summary.rows_generated) == ("succeeded", 2), summary.error
    job.assert_each_row_once(6)
    assert {job.succeed(**run).rows_generated for run in runs} == {0}


def test_partitions_that_are_not_named_or_whose_input_is_gone_keep_their_answers(job):
    for day in range(3):
        job.write(with_gaps(3, 7, 8, first=3 * day), f"dt={day}/a.jsonl")
    job.fail()
    shutil.rmtree(job.input / "dt=0")
    job.write(1, "dt=1/a.jsonl", first=3)
    job.write(3, "dt=2/a.jsonl", first=6)

    assert job.retry(shards=["dt=0", "dt=2"], **REPAIR).state == "succeeded"
    job.assert_each_row_once(9)


def test_overwrite_replaces_no_answer_with_that_of_another_model(job):
    job.write(with_gaps(3, 1, 2))
    job.fail()
    job.write(3)
    (job.model.folder / "config.json").write_text('{"other": 1}')
    assert "A retry must give the answers" in job.retry(**REPAIR).error
    assert [row["response"] for row in job.rows()] == ["echo: question 0", None, None]


@pytest.mark.slow
def test_a_row_functions_answers_keep_their_type(job):
    (file := job.folder / "mine.py").write_text(
        "async def f(row, llm) -> int:\n    return len(row['question'])\n"
    )
    job.write(with_gaps(3, 1, 2))
    job.fail(row_function=f"{file}:f")
    job.write(3)
    assert job.retry(row_function=f"{file}:f", **REPAIR).rows_generated == 2
    assert [row["response"] for row in job.rows()] == [10, 10, 10]


def test_failed_rows_that_a_retry_accepted_stay_published_until_the_input_changes(job):
    job.write(with_gaps(4, 1, 2))
    job.fail()

    assert job.retry(overrides={"max_failed_rows": 2}).state == "succeeded"
    assert job.succeed().rows_failed == 2
    write_jsonl(job.input / "late.jsonl", questions(1, 4))
    assert "2 of 5 rows failed" in job.fail().error


def test_a_backfill_names_the_days_that_have_no_input(job):
    for day in (2, 5):
        job.write(1, f"dt=2026-12-0{day}/a.jsonl", first=day)
    summary = job.succeed(partitions={"start": "2026-12-01", "end": "2026-12-06"})
    assert summary.warnings == [
        "4 day(s) of the range have no input, and get no output: 2026-12-01, 2026-12-03 to 2026-12-04, "
        "2026-12-06."
    ]
    assert job.succeed(partitions={"start": "2026-12-05"}).warnings == []
