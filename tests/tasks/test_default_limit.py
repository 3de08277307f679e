"""Answers that are cut off by a limit which nobody chose, and those that are empty."""

import pytest

LONG = " ".join(["word"] * 1100)


@pytest.fixture
def cut(job):
    job.write([{"question": "short"}, {"question": LONG}, {"question": f"{LONG} again"}])
    return job


def errors(job):
    return [bool(row["response_error"]) for row in job.rows()]


def test_they_count_as_failed_and_keep_their_text(cut):
    summary = cut.fail()
    assert (summary.rows_failed, summary.rows_truncated) == (2, 2)
    assert summary.error_code == "answers_cut_off"
    assert "Set it in sampling_params, or redo these rows" in summary.error
    assert [len(row["response"].split()) for row in cut.rows()] == [2, 1024, 1024]
    cut.succeed(max_failed_rows=2)


def test_choosing_that_very_limit_accepts_them_at_no_cost(cut):
    cut.fail()
    assert cut.succeed(sampling_params={"max_tokens": 1024}).rows_truncated == 2
    assert (errors(cut), len(cut.model.answered())) == ([False] * 3, 3)


@pytest.mark.parametrize("output_format", ["parquet", "openai"])
def test_so_it_does_after_they_were_published_as_errors(cut, output_format):
    cut.write([{"id": 1, "question": LONG}])
    cut.succeed(max_failed_rows=1, output_format=output_format)
    assert cut.succeed(sampling_params={"max_tokens": 1024}, max_failed_rows=0).rows_reused == 1
    assert [len(row["response"].split()) for row in cut.rows()] == [1024]


def test_they_count_when_they_come_from_another_output(cut):
    cut.succeed(sampling_params={"max_tokens": 1024}, output_path=cut.folder / "first")
    summary = cut.fail(reuse_from=cut.folder / "first")
    assert (summary.rows_reused, summary.rows_failed) == (3, 2)


@pytest.mark.slow
def test_a_row_function_that_asks_again_has_a_whole_answer(cut):
    calls = "await llm.generate(q := row['question']); return (await llm.generate(q, max_tokens=2000)).text"
    (cut.folder / "again.py").write_text(f"async def f(row, llm) -> str: {calls}")
    assert cut.succeed(row_function=f"{cut.folder}/again.py:f").rows_failed == 0


def test_redoing_them_turns_the_job_green(cut):
    cut.fail()
    assert cut.retry(truncated_rows=True, max_tokens=2000).state == "succeeded"
    assert (cut.succeed().rows_truncated, len(cut.model.answered())) == (0, 5)


@pytest.mark.parametrize("failed_too", [False, True])
def test_a_redo_that_fails_keeps_their_text(cut, failed_too):
    cut.fail()
    cut.model.configure(max_prompt_words=10)
    cut.retry(
        truncated_rows=True, retry_failed_rows=failed_too, max_tokens=2000, overrides={"max_failed_rows": 2}
    )
    assert [len(row["response"].split()) for row in cut.rows()] == [2, 1024, 1024]


def test_they_are_not_paid_for_again_when_the_files_are_rewritten(cut):
    for name in ("reply", "response"):
        cut.succeed(max_failed_rows=2, output_column=name)
    assert (errors(cut), len(cut.model.answered())) == ([False, True, True], 3)


def test_a_complete_output_stays_so_when_the_limit_is_taken_out(cut):
    cut.succeed(sampling_params={"max_tokens": 1024})
    assert cut.succeed().rows_resumed == 3


def test_a_rows_own_limit_is_a_chosen_one(job):
    job.write([{"question": LONG, "own": {"max_tokens": 1024}}, {"question": LONG, "own": {"top_p": 0.5}}])
    job.succeed(sampling_column="own")
    assert errors(job) == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "failed"), [("", [False, True, True]), (", max_tokens=5", [False] * 3)])
def test_so_it_is_for_a_row_functions_calls(cut, limit, failed):
    source = (
        f"async def f(row, llm) -> int:\n    return len((await llm.generate(row['question']{limit})).text)\n"
    )
    (cut.folder / "calls.py").write_text(source)
    cut.succeed(row_function=f"{cut.folder}/calls.py:f", max_failed_rows=2)
    assert errors(cut) == failed
    assert all(row["response"] for row in cut.rows())


def test_empty_answers_are_counted(job):
    job.model.configure(answer=" ")
    job.write([{"question": "a"}, {"question": None}, {"question": "b"}])
    assert [(one.rows_empty, one.rows_failed) for one in (job.succeed(), job.succeed())] == [(2, 1)] * 2
