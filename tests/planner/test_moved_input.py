"""Input files and partitions that are edited, renamed, compacted or gone."""

import shutil

import pytest

from airflow_provider_rayllm.checkpoint.claim import Claim
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from tests.support.jobs import questions, read_output

SHORT = {"sampling_params": {"max_tokens": 2}}


@pytest.mark.slow
@pytest.mark.parametrize("missing_input", ["stale", "keep"])
@pytest.mark.parametrize("sizes", [[4, 4], [8], [2, 2, 2, 2]], ids=["renamed", "compacted", "split"])
def test_rows_that_move_between_files_are_followed(job, sizes, missing_input):
    job.write(4, "a.jsonl")
    job.write(4, "b.jsonl", first=4)
    job.succeed()
    shutil.rmtree(job.input)
    for number, size in enumerate(sizes):
        job.write(size, f"new-{number}.jsonl", first=number * size)
    assert job.succeed(missing_input=missing_input).rows_generated == 0
    job.assert_each_row_once(8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "rows"),
    [({"missing_input": "keep"}, 11), ({"missing_input": "drop"}, 6), ({"overwrite": True}, 6)],
)
def test_a_file_that_is_simply_gone_takes_a_decision(job, settings, rows):
    job.write(4, "a.jsonl")
    job.write(5, "b.jsonl", first=4)
    job.succeed()
    (job.input / "b.jsonl").unlink()
    job.write(2, "c.jsonl", first=8)  # it shares one prompt with that file
    before, summary = job.published(), job.fail()
    assert (summary.error_code, job.published()) == ("input_missing", before)
    assert "b.jsonl is no longer in the input" in summary.error
    assert job.succeed(**settings).rows_total == len(job.rows()) == rows


def test_mending_a_file_turns_the_job_green(job):
    job.write([{"id": 0, "question": None}, {"id": 1, "question": None}, *questions(3, first=2)])
    job.fail()
    job.write(5)
    assert job.succeed().rows_generated == 2
    job.assert_each_row_once(5)


def test_a_shard_that_is_mostly_reused_makes_only_its_new_rows_into_prompts(job, mocker):
    settings = {"sampling_params": {"temperature": 0}, "max_failed_rows": 2, "max_engine_restarts": 9}
    job.write(50)
    job.succeed(**settings)
    new = ["twice", '[{"role": "user"}]', None, "poison", "twice"]
    job.write([*({"id": -1, "question": text} for text in new), *questions(50)])
    job.model.configure(die_on="poison")
    build = mocker.spy(PromptBuilder, "build")
    summary = job.succeed(**settings)
    assert {call.args[1]["question"] for call in build.call_args_list} == set(new)
    assert [row["question"] for row in job.rows() if row["response_error"]] == [None, "poison"]
    assert all(row["response"] == f"echo: {row['question']}" for row in job.rows() if row["response"])
    assert job.model.answered().count("twice") == 1
    assert "looks like messages" in str(summary.warnings)


def test_an_edited_file_may_bring_a_column(job):
    job.write(2)
    job.write(1, "b.jsonl", first=2)
    job.succeed()
    job.write([{"id": 2, "question": "question 2", "extra": 1}], "b.jsonl")
    assert job.succeed().rows_generated == 0
    assert [row["extra"] for row in job.rows()] == [None, None, 1]


@pytest.mark.slow
@pytest.mark.parametrize("missing_input", ["stale", "keep"])
@pytest.mark.parametrize(
    "names", [{"dt=2026-12-01": "dt=2026-11-30"}, {"dt=2026-12-01": "day=1", "dt=2026-12-02": "day=2"}]
)
def test_a_renamed_partition_takes_its_answers_along(job, names, missing_input):
    job.write(5, "dt=2026-12-01/a.jsonl")
    job.write(5, "dt=2026-12-02/a.jsonl", first=5)
    job.succeed()
    for old, new in names.items():
        (job.input / old).rename(job.input / new)
    assert job.succeed(missing_input=missing_input).rows_generated == 0
    job.assert_each_row_once(10)
    assert job.succeed().warnings == []


def test_a_partition_that_is_gone_keeps_its_output_and_the_summary_says_so(job):
    job.write(5, "dt=a/a.jsonl")
    job.write(5, "dt=b/a.jsonl")
    job.succeed()
    shutil.rmtree(job.input / "dt=a")
    job.write(6, "dt=c/a.jsonl")
    (warning,) = job.succeed(overwrite=True).warnings
    assert "1 partition(s) keep their output although their input is gone, such as dt=a" in warning
    assert len(job.rows()) == 16


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("loses_all", [False, True])
def test_kept_answers_outlive_their_plan(job, loses_all, overwrite):
    job.write(10, "a.jsonl")
    job.write(5, "b.jsonl", first=10)
    job.succeed(missing_input="keep")
    (job.input / "a.jsonl").unlink()
    if loses_all:
        shutil.rmtree(job.output / "_rayllm")
    else:
        next(job.output.rglob("*.plan")).write_text("damaged")
    assert "have lost their plan" in job.fail(missing_input="keep", overwrite=overwrite).error
    job.assert_each_row_once(15)


def test_a_retry_knows_that_a_finished_job_has_come_to_keep_its_answers(job):
    job.write(10, "a.jsonl")
    job.write(5, "b.jsonl", first=10)
    job.succeed()
    job.succeed(missing_input="keep")
    (job.input / "a.jsonl").unlink()
    assert job.retry(overwrite=True).state == "succeeded"
    job.assert_each_row_once(15)


def test_a_redo_finds_input_that_has_moved(job):
    job.write(3)
    job.succeed(**SHORT)
    job.input = job.input.rename(job.folder / "elsewhere")
    assert job.succeed(**SHORT).rows_generated == 0
    assert job.retry(truncated_rows=True, max_tokens=9).state == "succeeded"
    job.assert_each_row_once(3)


@pytest.mark.parametrize("failed", ["redo", "overwrite"])
def test_a_file_that_expires_after_a_failed_replacement_keeps_its_rows(job, failed):
    job.write(3, "a.jsonl")
    job.write(3, "b.jsonl", first=3)
    settings = {**SHORT, "missing_input": "keep"}
    job.succeed(**settings)
    before = job.rows()
    job.model.configure(start_error="no GPU")
    if failed == "redo":
        assert job.retry(truncated_rows=True, max_tokens=9).state == "failed"
    else:
        job.fail(**settings, template="Q: {input}", overwrite=True)
    (job.input / "b.jsonl").unlink()
    assert job.fail(**settings, template="Q: {input}", overwrite=True).error_code == "kept_answers_at_risk"
    job.succeed(**settings)
    assert job.rows() == before
    assert len(list(job.output.rglob("*.plan"))) == 1


def test_what_a_failed_replacement_left_published_is_guarded_and_reused(job):
    job.write(3, "a.jsonl")
    job.write(3, "b.jsonl", first=3)
    job.succeed()
    job.model.configure(start_error="no GPU")
    job.fail(template="Q: {input}", overwrite=True)
    assert job.succeed(output_path=job.folder / "new", reuse_from=job.output).rows_reused == 6
    assert job.fail(filters=[("id", ">", 3)]).error_code == "settings_changed"
    (job.input / "b.jsonl").unlink()
    assert job.fail().error_code == "input_missing"


def test_the_old_rows_of_an_edited_file_are_no_sign_that_another_has_moved(job):
    job.write(3, "a.jsonl")
    job.write([{**row, "id": 9} for row in questions(3)], "b.jsonl")
    job.succeed()
    (job.input / "a.jsonl").unlink()
    job.write(4, "b.jsonl")
    assert job.fail().error_code == "input_missing"


def test_a_file_that_expired_earlier_stays_when_its_prompt_comes_again(job):
    job.write([{"id": 1, "question": "thanks"}], "a.jsonl")
    job.write([{"id": 2, "question": "hello"}], "b.jsonl")
    job.succeed(missing_input="keep")
    (job.input / "a.jsonl").unlink()
    job.succeed(missing_input="keep")
    job.write([{"id": 3, "question": "thanks"}], "c.jsonl")
    job.succeed(missing_input="keep")
    assert [row["id"] for row in job.rows()] == [1, 2, 3]


def test_an_export_that_never_changes_has_not_moved(job):
    job.write(2, "dt=1/a.jsonl")
    job.write(2, "dt=2/a.jsonl")
    job.succeed()
    shutil.rmtree(job.input / "dt=1")
    job.write(2, "dt=3/a.jsonl")
    job.succeed()
    job.succeed(template="Q: {input}", overwrite=True)
    assert len(job.rows()) == 6


@pytest.mark.parametrize("fault", ["a bad row", "a kill between the claims"])
def test_a_partition_is_emptied_only_once_its_rows_are_whole_elsewhere(job, mocker, fault):
    job.write(3, "dt=b/a.jsonl")
    job.succeed()
    (job.input / "dt=b").rename(job.input / "dt=a")
    job.write([{"id": 3, "question": None}], "dt=a/late.jsonl")
    if fault != "a bad row":
        take, faults = Claim.take, iter([False, True])
        mocker.patch.object(Claim, "take", lambda claim: 1 / 0 if next(faults) else take(claim))
    job.fail(max_failed_rows=0)
    mocker.stopall()
    assert len(read_output(job.output / "dt=b")) == 3
    job.write(1, "dt=a/late.jsonl", first=3)
    assert job.succeed().rows_generated == 1
    job.assert_each_row_once(4)
