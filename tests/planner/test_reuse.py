"""No row is paid for twice when the input changes, and no paid answer goes by surprise."""

import base64
import io
import itertools
import json
import shutil
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.engines.protocol import Choice, Completion
from tests.support.fake_engine import FakeEngine
from tests.support.jobs import LocalBackend, questions, read_output


@pytest.fixture
def samples(mocker):
    """Every answer differs, as at a high temperature."""
    numbers = itertools.count()
    completions = (Completion(1, [Choice(f"sample {number}", "stop", 1)]) for number in numbers)
    mocker.patch.object(FakeEngine, "_completion", side_effect=completions)


def counts(summary):
    return summary.rows_generated, summary.rows_reused, summary.rows_resumed


def answers(job):
    return {row["question"]: row["response"] for row in job.rows()}


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["parquet", "jsonl", "openai"])
def test_a_changed_file_costs_only_its_new_requests(job, output_format, caplog):
    settings = {"output_format": output_format, "rows_per_shard": 30, "overwrite": True}
    job.write(100)
    job.write(10, "b.jsonl", first=100)
    job.succeed(**settings)
    job.write(
        [*questions(98)[::-1], {"id": 98, "question": "new"}, {"id": "x", "question": "question 99"}][:99]
    )
    assert counts(job.succeed(**settings)) == (1, 98, 10)
    assert job.model.answered()[110:] == ["new"]
    assert "2 stored answer(s) leave the output, and 98 are reused" in caplog.text
    assert "a.jsonl has other content" in caplog.text
    assert not list(job.output.rglob("*.chunk"))
    assert len(list(job.output.rglob("*.requests"))) == 5


def test_rows_that_were_only_rewritten_start_no_engine_and_keep_their_samples(job, samples):
    job.write(30, "a.jsonl")
    job.write(30, "b.jsonl", first=30)
    job.succeed(task="generate")
    before = answers(job)
    shutil.rmtree(job.input)
    job.input.mkdir()
    pq.write_table(
        pa.Table.from_pylist([{**row, "id": -1} for row in questions(60)][::-1]), job.input / "c.parquet"
    )
    assert counts(job.succeed(rows_per_shard=25)) == (0, 60, 0)
    assert (answers(job), {row["id"] for row in job.rows()}, job.model.starts()) == (before, {-1}, 1)


def test_vectors_are_reused_with_their_type(job):
    job.write(5)
    job.succeed(task="embed")
    before = pq.read_table(job.output)
    (job.input / "a.jsonl").rename(job.input / "b.jsonl")
    assert counts(job.succeed(task="embed", overwrite=True)) == (0, 5, 0)
    assert (pq.read_table(job.output), job.model.starts()) == (before, 1)


def test_repeated_rows_keep_separate_samples_and_error_rows_are_tried_again(job, samples):
    job.model.configure(max_prompt_words=2)
    rows = [{"question": "same"}] * 3 + [{"question": "far too long"}]
    job.write(rows)
    job.succeed()
    before = [row["response"] for row in job.rows()]
    job.model.configure(max_prompt_words=None)
    job.write([*rows, {"question": "same"}])
    assert counts(job.succeed(overwrite=True)) == (2, 3, 0)
    after = [row["response"] for row in job.rows()]
    assert (after[:3], len(set(after))) == (before[:3], 5)


def test_rows_are_found_in_the_partition_that_they_came_from(job):
    job.write(4, "day=1/a.jsonl")
    job.write(4, "day=2/a.jsonl", first=4)
    job.succeed()
    job.write(2, "day=1/a.jsonl")
    job.write(6, "day=2/a.jsonl", first=2)
    assert counts(job.succeed(overwrite=True)) == (0, 8, 0)
    job.assert_each_row_once(8)


@pytest.mark.parametrize(
    "change", [{"checkpoint_config": {"resume_from_checkpoint": False}}, {"template": "Q {input}"}]
)
def test_nothing_is_reused_afresh_or_under_other_settings(job, change, caplog):
    job.write(4)
    job.succeed()
    job.write(5)
    assert counts(job.succeed(overwrite=True, **change)) == (5, 0, 0)
    assert "4 stored answer(s) leave the output, and 0 are reused" in caplog.text


def test_answers_outlive_a_run_that_never_finished_even_if_the_input_changes_back(job, samples):
    job.write(20)
    job.succeed()
    before = answers(job)
    job.write(15, first=10)
    job.fail(overwrite=True, backend=LocalBackend(room=0), timeouts={"resources": 0.01})
    job.write(20)
    assert counts(job.succeed(overwrite=True)) == (0, 20, 0)
    assert answers(job) == before


def test_reuse_from_takes_yesterdays_answers_and_leaves_them_as_they_are(job, samples, caplog):
    caplog.set_level("INFO")
    yesterday, job.output = job.output / "dt=1", job.output / "dt=2"
    job.write(10)
    job.succeed(output_path=yesterday, reuse_from=job.folder / "never")
    assert "no earlier output at" in caplog.text
    files = {file: file.read_bytes() for file in yesterday.rglob("*") if file.is_file()}
    job.write(10, first=3)
    assert counts(job.succeed(reuse_from=[yesterday, yesterday.parent])) == (3, 7, 0)
    assert [row["response"] for row in job.rows()[:7]] == [
        row["response"] for row in read_output(yesterday)[3:]
    ]
    assert files == {file: file.read_bytes() for file in yesterday.rglob("*") if file.is_file()}
    assert counts(job.succeed(reuse_from=yesterday)) == (0, 0, 10)


def test_keep_stands_in_nobodys_way_where_nothing_was_published(job):
    job.write(4)
    job.fail(missing_input="keep", backend=LocalBackend(room=0), timeouts={"resources": 0.01})
    (job.input / "a.jsonl").unlink()
    job.write(3, "b.jsonl")
    job.succeed(missing_input="keep", limit=2)
    (job.input / "b.jsonl").unlink()
    job.write(5, "c.jsonl")
    assert counts(job.succeed(missing_input="keep")) == (3, 2, 0)
    job.assert_each_row_once(5)


def test_a_kept_file_that_was_half_answered_and_comes_back_gets_all_its_rows(job):
    keep = {"missing_input": "keep", "overwrite": True, "rows_per_shard": 2}
    job.write(4)
    job.write(2, "b.jsonl", first=4)
    job.succeed(**keep)
    (job.output / "part-000001.rayllm.parquet").unlink()
    (job.input / "a.jsonl").rename(job.folder / "away")
    assert job.succeed(**keep).rows_total == 4
    (job.folder / "away").rename(job.input / "a.jsonl")
    assert counts(job.succeed(**keep)) == (2, 2, 2)
    job.assert_each_row_once(6)


def test_a_retry_keeps_what_the_last_run_was_told_to_keep(job):
    job.write(4)
    job.write(4, "b.jsonl", first=4)
    job.succeed()
    (job.input / "a.jsonl").unlink()
    job.succeed(missing_input="keep")
    assert job.retry(overwrite=True).state == "succeeded"
    job.assert_each_row_once(8)


def test_reuse_from_can_be_added_to_a_run_that_failed(job):
    job.write(10)
    job.succeed(output_path=job.folder / "old")
    job.fail(backend=LocalBackend(room=0), timeouts={"resources": 0.01})
    assert counts(job.succeed(reuse_from=job.folder / "old")) == (0, 10, 0)


@pytest.mark.slow
def test_reuse_from_is_looked_at_again_once_yesterday_has_caught_up(job):
    job.write(10)
    for day in ({"output_path": job.folder / "old"}, {"reuse_from": job.folder / "old"}):
        job.fail(**day, backend=LocalBackend(room=0), timeouts={"resources": 0.01})
    job.succeed(output_path=job.folder / "old")
    assert counts(job.succeed(reuse_from=job.folder / "old")) == (0, 10, 0)


def test_a_plain_resume_looks_nothing_up_again(job):
    job.write(5)
    job.succeed(output_path=job.folder / "old")
    job.write(10)
    job.fail(reuse_from=job.folder / "old", backend=LocalBackend(room=0), timeouts={"resources": 0.01})
    assert counts(job.succeed(reuse_from=job.folder / "old")) == (5, 0, 5)


def test_a_reused_answer_is_its_own_choice_where_other_rows_now_ask_for_several(job):
    rows = [{"question": "one", "how": {"top_k": 5}}]
    job.write(rows)
    job.succeed(sampling_column="how")
    job.write([*rows, {"question": "two", "how": {"n": 2}}])
    assert counts(job.succeed(sampling_column="how", overwrite=True)) == (1, 1, 0)
    reused, fresh = (row["response_choices"] for row in job.rows())
    assert (reused, len(fresh)) == (
        [{"text": "echo: one", "finish_reason": "stop", "generated_tokens": 2}],
        2,
    )


def test_reuse_from_says_what_differs_before_anything_is_spent(job, caplog):
    job.write(3)
    job.succeed(output_path=job.folder / "old", sampling_params={"temperature": 0.5})
    error = job.fail(reuse_from=job.folder / "old").error
    assert "sampling_params.temperature: was 0.5, is now the default" in error
    assert (job.model.starts(), job.output.exists()) == (1, False)
    assert counts(job.succeed(reuse_from=job.folder / "old", overwrite=True)) == (3, 0, 0)
    assert "was 0.5" in caplog.text
    assert "no job has written" in job.fail(output_path=job.folder / "new", reuse_from=job.input).error


def test_answers_whose_file_of_requests_is_lost_are_paid_for_again(job):
    job.write(4)
    job.succeed()
    shutil.rmtree(job.output / "_rayllm" / "requests")
    job.write(5)
    summary = job.succeed(overwrite=True)
    assert counts(summary) == (5, 0, 0)
    assert "4 answer(s)" in summary.warnings[0]


def test_the_answers_that_a_failed_retry_kept_are_reused(job):
    job.write([{"question": text} for text in ("a", None, "b", None)])
    settings = {"max_failed_rows": 2, "rows_per_shard": 2}
    job.succeed(**settings)
    job.model.configure(start_error="no GPU")
    assert job.retry(retry_failed_rows=True).state == "failed"
    job.model.configure(start_error=None)
    assert job.succeed(**settings, output_path=job.folder / "new", reuse_from=job.output).rows_reused == 2


def test_truncated_rows_alone_are_redone_and_the_daily_task_finds_the_output_finished(job):
    job.write([{"question": "short"}, {"question": "one two three four"}, {"question": None}])
    daily = {"sampling_params": {"max_tokens": 3}, "max_failed_rows": 1}
    assert job.succeed(**daily).rows_truncated == 1
    assert "above that" in job.retry(truncated_rows=True, max_tokens=3).error
    job.model.configure(start_error="no GPU")
    assert job.retry(truncated_rows=True, max_tokens=9).state == "failed"
    job.model.configure(start_error=None)
    summary = job.retry()  # the limit stays with the shard
    assert (summary.state, summary.rows_generated, summary.rows_truncated) == ("succeeded", 1, 0)
    assert job.rows()[1]["response"] == "echo: one two three four"
    assert counts(job.succeed(**daily)) == (0, 0, 3)


def test_a_retry_of_truncated_rows_never_shortens_an_answer_and_passes_over_a_file_that_is_gone(job, caplog):
    caplog.set_level("INFO")
    daily = {"sampling_params": {"max_tokens": 2}, "missing_input": "keep"}
    job.write([{"question": "a b c d e f"}], "a.jsonl")
    job.write([{"question": "u v w x y z"}], "b.jsonl")
    job.succeed(**daily)
    (job.input / "a.jsonl").unlink()
    assert job.retry(truncated_rows=True, max_tokens=5).rows_generated == 1
    assert "1 row(s) are answered again" in caplog.text
    assert "a.jsonl is gone" in caplog.text
    summary = job.retry(truncated_rows=True, max_tokens=3)
    assert (summary.state, summary.rows_generated) == ("succeeded", 0)
    assert [row["response"] for row in job.rows()] == ["echo: a", "echo: u v w x"]


def test_answers_stay_when_their_input_ages_out_if_the_user_says_so(job, caplog):
    job.write(4)
    job.write(4, "b.jsonl", first=4)
    keep = {"missing_input": "keep", "overwrite": True}
    job.succeed()
    (job.input / "a.jsonl").unlink()
    assert counts(job.succeed(missing_input="keep")) == (0, 0, 8)
    job.write(2, "c.jsonl", first=8)
    assert counts(job.succeed(**keep)) == (2, 0, 8)
    (job.input / "c.jsonl").rename(job.input / "d.jsonl")
    assert counts(job.succeed(**keep)) == (0, 2, 8)
    for change in ({"template": "Q {input}"}, {"keep_columns": ["id"]}):
        assert "a.jsonl is gone and missing_input='keep'" in job.fail(**keep, **change).error
    job.assert_each_row_once(10)

    assert job.succeed(overwrite=True).rows_total == 6
    assert "4 stored answer(s) leave the output" in caplog.text
    assert "a.jsonl is no longer in the input" in caplog.text


def test_labels_and_their_probabilities_outlive_a_trial_a_filter_and_a_new_day(job):
    settings = {"task": "classify", "labels": ["1", "2"], "filters": [("id", ">", 0)], "keep_columns": ["id"]}
    job.write(10)
    job.succeed(limit=4, **settings)
    assert counts(job.succeed(**settings)) == (5, 4, 0)
    assert counts(job.succeed(output_path=job.folder / "next", reuse_from=job.output, **settings)) == (
        0,
        9,
        0,
    )
    assert read_output(job.folder / "next") == job.rows()


def test_a_relative_image_of_another_days_folder_is_another_image(job):
    pytest.importorskip("PIL.Image").new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    png = file.getvalue()
    settings = {
        "prompt_config": {"type": "multimodal", "template": "{image}{input}", "image_column": "photo"}
    }
    for day, reused in (("dt=1", 0), ("dt=2", 1)):
        photos = ["a.png", "data:image/png;base64," + base64.b64encode(png).decode()]
        job.write([{"question": "What?", "photo": photo} for photo in photos], f"{day}/a.jsonl")
        (job.input / day / "a.png").write_bytes(png)
        paths = {"input_path": job.input / day, "output_path": job.output / day, "reuse_from": job.output}
        assert counts(job.succeed(**paths, **settings)) == (2 - reused, reused, 0)
    (job.input / day / "a.jsonl").rename(job.input / day / "b.jsonl")
    assert counts(job.succeed(**paths, **settings, overwrite=True)) == (0, 2, 0)


def test_each_parquet_file_says_what_made_it(job):
    job.write(2)
    job.succeed(sampling_params={"temperature": 0.5})
    made_by = json.loads(pq.read_metadata(next(Path(job.output).glob("*.parquet"))).metadata[b"rayllm"])
    assert (made_by["model"], made_by["settings"]["sampling_params.temperature"]) == (job.model.path, 0.5)
    assert (made_by["revision"], len(made_by["settings"]["model"])) == (None, 64)


@pytest.mark.parametrize(("template", "paid"), [("Q: {input} {id}", 4), ("Q: {input} {question}", 6)])
def test_a_renamed_input_column_costs_only_the_requests_that_differ(job, template, paid):
    job.write(3)
    job.succeed(template=template)
    texts = ["question 0", "question 1", "new"]
    job.write([{"id": number, "text": text, "question": "other"} for number, text in enumerate(texts)])
    job.succeed(template=template, input_column="text", overwrite=True)
    expected = [template.format(input=text, id=n, question="other") for n, text in enumerate(texts)]
    assert [row["response"] for row in job.rows()] == [f"echo: {text}" for text in expected]
    assert len(job.model.answered()) == paid


@pytest.mark.parametrize("rows_per_shard", [2, 100], ids=["staged files", "chunks"])
def test_reuse_from_takes_what_a_failed_rerun_has_paid_for_and_each_sample_once(job, samples, rows_per_shard):
    def ask(texts):
        job.write([{"question": text} for text in texts])

    ask("aab")
    job.succeed(rows_per_shard=rows_per_shard)
    ask("aacde")
    job.model.configure(die_after=2, die_always=True, max_sequences=1)
    job.fail(rows_per_shard=rows_per_shard, max_engine_restarts=0)
    job.model.configure(die_after=None, die_always=None)
    ask("aaabcde")
    assert counts(job.succeed(output_path=job.folder / "new", reuse_from=job.output)) == (2, 5, 0)
    assert sorted(job.model.answered()) == list("aaabcde")
    assert len({row["response"] for row in read_output(job.folder / "new")}) == 7


@pytest.mark.parametrize(("days_later", "paid"), [(6, 1), (8, 3)])
def test_reuse_from_takes_replaced_answers_for_as_long_as_they_are_kept(
    job, samples, mocker, days_later, paid
):
    def ask(texts):
        job.write([{"question": text} for text in texts])

    ask("aabc")
    job.succeed()
    ask("ac")
    job.succeed()
    mocker.patch("airflow_provider_rayllm.checkpoint.plan.time").time.return_value = (
        time.time() + days_later * 86_400
    )
    ask("aaabc")
    assert counts(job.succeed(output_path=job.folder / "new", reuse_from=job.output)) == (paid, 5 - paid, 0)
    assert len({row["response"] for row in read_output(job.folder / "new")}) == 5


def test_reuse_from_takes_a_sample_that_moved_to_another_partition_once(job, samples):
    job.write([{"question": "a"}, {"question": "b"}], "dt=1/a.jsonl")
    job.succeed()
    job.write([{"question": "b"}], "dt=1/a.jsonl")
    job.write([{"question": "a"}], "dt=2/a.jsonl")
    assert job.succeed().rows_generated == 0
    job.write([{"question": "a"}] * 2, "dt=2/a.jsonl")
    assert counts(job.succeed(output_path=job.folder / "new", reuse_from=job.output)) == (1, 2, 0)
