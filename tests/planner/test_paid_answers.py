"""Ordinary histories in which no paid answer may be lost, doubled or paid for again."""

import json
import time

import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.checkpoint.claim import Claim
from tests.support.http_server import serve
from tests.support.jobs import read_output, write_jsonl

SHORT = {"sampling_params": {"max_tokens": 2}}
JSON = {
    "sampling_params": {
        "structured_outputs": {"json": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    }
}


def set_aside(job):
    return list(job.output.rglob("*.answers"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [{"start_error": "no such model"}, {"max_prompt_words": 2}, {"die_after": 9, "die_always": True}]
)
def test_a_run_that_fails_replaces_nothing_and_undoing_its_change_is_free(job, fault):
    job.write(20)
    job.succeed(rows_per_shard=4)
    before = job.published()
    job.model.configure(**fault)
    job.fail(template="Q: {input}", overwrite=True, rows_per_shard=4, max_engine_restarts=0)
    assert job.published() == before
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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
