"""Ordinary histories in which no paid answer may be lost, doubled or paid for again."""

import json
import shutil
import time

import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.checkpoint.claim import Claim
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from tests.support.http_server import serve
from tests.support.jobs import questions, read_output, write_jsonl

SHORT = {"sampling_params": {"max_tokens": 2}}
JSON = {
    "sampling_params": {
        "structured_outputs": {"json": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    }
}


def published(job):
    return {
        path: path.read_bytes()
        for path in job.output.rglob("*")
        if path.is_file() and "_rayllm" not in path.parts
    }


def set_aside(job):
    return list(job.output.rglob("*.answers"))


@pytest.mark.parametrize(
    "fault", [{"start_error": "no such model"}, {"max_prompt_words": 2}, {"die_after": 9, "die_always": True}]
)
def test_a_run_that_fails_replaces_nothing_and_undoing_its_change_is_free(job, fault):
    job.write(20)
    job.succeed(rows_per_shard=4)
    before = published(job)
    job.model.configure(**fault)
    job.fail(template="Q: {input}", overwrite=True, rows_per_shard=4, max_engine_restarts=0)
    assert published(job) == before
    assert "template" in job.fail(template="Other: {input}").error
    assert job.succeed().rows_generated == 0
    job.assert_each_row_once(20)
    assert not list(job.output.rglob("*.staged")) + list(job.output.rglob("*.part"))


def test_going_back_over_two_failed_runs_keeps_what_the_first_has_paid_for(job):
    job.write(2)
    job.succeed()
    job.write(6)
    job.model.configure(die_after=3, die_always=True)
    job.fail(max_engine_restarts=0)
    job.model.configure(die_after=None, start_error="no GPU")
    job.fail(template="Q: {input}", overwrite=True)
    job.model.configure(start_error=None)
    assert job.succeed().rows_generated == 1
    job.assert_each_row_once(6)
    assert not set_aside(job)  # which would be copies of the published ones


def test_a_replacement_resumes_and_is_published_at_its_end(job):
    job.write(20)
    job.succeed()
    settings = {"template": "Q: {input}", "overwrite": True, "rows_per_shard": 2}
    job.model.configure(die_after=9, die_always=True)
    job.fail(**settings, max_engine_restarts=0)
    job.model.configure(die_after=None)
    assert job.retry().state == "succeeded"
    assert [row["response"] for row in job.rows()] == [f"echo: Q: question {number}" for number in range(20)]
    assert len(job.model.answered()) == 40


def test_replaced_answers_count_for_a_week_and_hold_no_input(job, mocker):
    job.write([{"id": "a secret", "question": "q"}])
    job.succeed()
    job.succeed(template="Q: {input}", overwrite=True)
    assert job.succeed(overwrite=True).rows_generated == 0
    assert set_aside(job)
    assert not any(b"a secret" in path.read_bytes() for path in set_aside(job))
    mocker.patch("airflow_provider_rayllm.checkpoint.plan.time").time.return_value = time.time() + 8 * 86_400
    job.succeed()
    assert not set_aside(job)


def test_without_a_grace_period_they_go_once_their_replacement_is_complete(job):
    job.write(3)
    job.succeed()
    settings = {"overwrite": True, "keep_replaced_days": 0}
    job.model.configure(start_error="no GPU")
    job.fail(template="Q: {input}", **settings)
    job.model.configure(start_error=None)
    assert job.succeed(**settings).rows_generated == 0
    job.succeed(template="Q: {input}", **settings)
    assert not set_aside(job)
    assert job.succeed(**settings).rows_generated == 3


@pytest.mark.parametrize("comes_back_in", ["dt=a/late.jsonl", "dt=b/late.jsonl"])
def test_rows_that_are_deleted_and_inserted_again_are_not_paid_for(job, comes_back_in):
    job.write(10, "dt=a/a.jsonl")
    job.write(1, "dt=b/a.jsonl", first=10)
    job.succeed()
    job.write(1, "dt=a/a.jsonl")
    job.succeed()
    assert len(job.rows()) == 2
    job.write(9, comes_back_in, first=1)
    assert job.succeed().rows_generated == 0
    assert sorted(row["id"] for row in job.rows()) == list(range(11))


@pytest.mark.parametrize("is_killed_before_its_claim", [False, True])
def test_an_unfinished_shard_gets_the_answers_that_another_file_lets_go(
    job, mocker, is_killed_before_its_claim
):
    job.write(2, "dt=a/a.jsonl", first=5)
    job.succeed()
    job.write(7, "dt=b/a.jsonl")
    job.model.configure(die_after=2, die_always=True)
    job.fail(max_engine_restarts=0)
    job.model.configure(die_after=None)
    job.write(1, "dt=a/a.jsonl", first=7)
    if is_killed_before_its_claim:
        mocker.patch.object(Claim, "take", side_effect=RuntimeError("killed"))
        job.fail()
        mocker.stopall()
    summary = job.succeed()
    assert (summary.rows_resumed, summary.rows_reused, len(job.model.answered())) == (2, 2, 8)
    assert sorted((row["id"], row["response"]) for row in job.rows()) == [
        (number, f"echo: question {number}") for number in range(8)
    ]
    assert not set_aside(job)


@pytest.mark.parametrize("was_set_aside", [False, True])
@pytest.mark.parametrize("then", ["an edit", "another prompt"])
def test_answers_on_their_way_to_another_partition_outlive_a_kill_between_the_claims(
    job, mocker, then, was_set_aside
):
    job.write(3, "dt=a/a.jsonl")
    job.write(1, "dt=b/a.jsonl", first=3)
    job.succeed()
    job.write(1, "dt=a/a.jsonl")
    if was_set_aside:
        job.succeed()
        job.write(1, "dt=a/late.jsonl", first=9)
    job.write(3, "dt=b/a.jsonl", first=1)
    take, faults = Claim.take, iter([False, True])
    mocker.patch.object(Claim, "take", lambda claim: 1 / 0 if next(faults) else take(claim))
    job.fail()
    mocker.stopall()
    if then == "another prompt":
        job.succeed(template="Q: {input}", overwrite=True)
    job.write(4, "dt=b/a.jsonl", first=1)
    assert job.succeed(overwrite=True).rows_generated == 1 + was_set_aside


@pytest.mark.parametrize("fault", [{}, {"start_error": "no GPU"}], ids=str)
def test_an_answer_that_has_reached_another_partition_is_not_given_out_again(job, fault):
    job.write(2, "dt=a/a.jsonl")
    job.succeed()
    job.write(1, "dt=a/a.jsonl", first=2)
    job.write(2, "dt=b/a.jsonl")
    job.model.configure(**fault)
    assert job.run().rows_reused == 2
    job.model.configure(start_error=None)
    job.write(2, "dt=b/again.jsonl")
    assert job.succeed().rows_reused == 0
    assert not set_aside(job)


def test_answers_that_the_user_had_made_afresh_do_not_come_back(job):
    job.write(2)
    job.model.configure(answer="bad")
    job.succeed()
    job.model.configure(answer="good")
    job.succeed(checkpoint_config={"resume_from_checkpoint": False})
    job.write(2, "again.jsonl")
    job.succeed()
    assert {row["response"] for row in job.rows()} == {"good"}


@pytest.mark.parametrize(
    "change",
    [
        {"output_format": "jsonl"},
        {"output_format": "openai"},
        {"output_column": "reply"},
        {"typed_output": True},
        {"keep_columns": ["id"]},
        {"input_options": {"format": "jsonl"}},
        {"template_vars": {"unused": 1}},
        {"runtime_env": {"env_vars": {"TZ": "UTC"}}},
    ],
    ids=str,
)
def test_what_surrounds_a_request_changes_for_free_and_without_overwrite(job, change):
    job.write(4)
    job.model.configure(answer='{"n": 1}')
    job.succeed(**JSON)
    before = job.rows()
    job.succeed(**JSON, **change)
    (part,) = job.output.glob("part-*")
    text = json.dumps(pq.read_table(part).to_pylist()) if part.suffix == ".parquet" else part.read_text()
    assert text.replace(" ", "").count(r"{\"n\":1}") >= 4
    assert ('"response_parsed": {"n": 1}' in text) == ("typed_output" in change)
    assert ('"reply"' in text) == ("output_column" in change)
    job.succeed(**JSON)
    assert (job.rows(), len(job.model.answered())) == (before, 4)


def test_a_variable_that_the_prompt_names_changes_the_requests(job):
    job.write(1)
    settings = {"prompt_config": {"system_prompt": "It is {day.name}."}}
    job.succeed(**settings, template_vars={"day": {"name": "Monday"}})
    assert "template_vars" in job.fail(**settings, template_vars={"day": {"name": "Friday"}}).error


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
    before, summary = published(job), job.fail()
    assert (summary.error_code, published(job)) == ("input_missing", before)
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


def test_cut_off_answers_stay_if_the_server_refuses_the_longer_limit(job):
    pytest.importorskip("aiohttp")

    def reply(request):
        if not request.body:
            return 200, {"data": [{"id": "m"}]}
        if (limit := request.body.get("max_tokens") or request.body["max_completion_tokens"]) > 100:
            return 400, {"error": {"message": "That is more than this account may ask for."}}
        choice = {
            "index": 0,
            "message": {"content": str(limit)},
            "finish_reason": "length" if limit < 9 else "stop",
        }
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": limit}}

    job.write(10)
    with serve(reply) as server:
        settings = {**SHORT, "model": "m", "endpoint": f"http://127.0.0.1:{server.port}/v1"}
        job.succeed(**settings)
        summary = job.retry(truncated_rows=True, max_tokens=1000)
        assert "more than this account" in str([summary.error, summary.warnings])
        assert [row["response"] for row in job.rows()] == ["2"] * 10
        assert job.succeed(**settings).rows_truncated == 10
        assert job.retry(truncated_rows=True, max_tokens=50).state == "succeeded"
    assert [row["response"] for row in job.rows()] == ["50"] * 10


@pytest.mark.parametrize("first", ["a trial", "one file"])
def test_each_sample_of_another_output_is_used_once(job, first):
    same = [{"question": "Name a colour."}] * 5
    for number in range(10):  # each run adds one sample
        job.model.configure(answer=f"sample {number}")
        job.write(same[:1], f"{number}.jsonl")
        job.succeed()
    today = {"input_path": job.folder / "today", "output_path": job.folder / "new", "reuse_from": job.output}
    write_jsonl(today["input_path"] / "a.jsonl", same)
    job.succeed(**today, **({"limit": 3} if first == "a trial" else {}))
    write_jsonl(today["input_path"] / "b.jsonl", same)
    assert job.succeed(**today).rows_generated == 0
    assert len({row["response"] for row in read_output(today["output_path"])}) == 10


@pytest.mark.timeout(60)
def test_a_trial_that_was_killed_before_its_claim_ends_with_fewer_rows_of_a_file(job, mocker):
    job.write(8, "dt=b/a.jsonl")
    job.succeed()
    trial = {"limit": 5, "output_path": job.folder / "trial", "reuse_from": job.output}
    mocker.patch.object(Claim, "take", side_effect=RuntimeError("killed"))
    job.fail(**trial)
    mocker.stopall()
    job.write(2, "dt=a/a.jsonl", first=8)
    assert job.succeed(**trial).rows_done == len(read_output(trial["output_path"])) == 5


def test_a_trial_of_other_partitions_gets_its_whole_limit(job):
    job.write(8, "dt=a/a.jsonl")
    job.write(8, "dt=b/a.jsonl", first=8)
    job.succeed(limit=5)
    assert job.succeed(limit=5, partitions=["dt=b"]).rows_done == 5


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
