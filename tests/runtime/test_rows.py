"""What becomes of each row."""

import json

import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.checkpoint.plan import allowed_failures
from tests.support.jobs import job_status, questions


def test_the_output_has_every_input_column_and_the_answer_columns(job):
    job.write([{"id": 7, "question": "two words", "tags": ["a"]}])
    summary = job.succeed(output_column="reply")
    assert job.rows() == [
        {
            "id": 7,
            "question": "two words",
            "tags": ["a"],
            "reply": "echo: two words",
            "reply_finish_reason": "stop",
            "reply_prompt_tokens": 2,
            "reply_generated_tokens": 3,
            "reply_error": None,
        }
    ]
    assert (summary.prompt_tokens, summary.generated_tokens, summary.rows_generated) == (2, 3, 1)


def test_the_last_short_shard_is_written_too(job):
    job.write(105)
    summary = job.succeed(rows_per_shard=50)
    assert [pq.read_metadata(file).num_rows for file in sorted(job.output.glob("*.parquet"))] == [50, 50, 5]
    assert (summary.shards_total, summary.shards_done) == (3, 3)
    job.assert_each_row_once(105)


def test_no_checkpoint_file_matches_a_data_glob(job):
    job.write(3)
    job.succeed(checkpoint_config={"cleanup_checkpoint": False})
    found = [
        file.name for pattern in ("parquet", "jsonl", "json") for file in job.output.rglob(f"*.{pattern}")
    ]
    assert found == ["part-000000.rayllm.parquet"]


def test_each_bad_row_is_an_error_row_and_its_neighbours_are_answered(job):
    job.model.configure(max_prompt_words=5)
    values = ["ok", None, 42, "", [{"content": "no role"}], "word " * 9, "fine"]
    job.write([{"id": number, "question": value} for number, value in enumerate(values)])
    summary = job.succeed(max_failed_rows=5)
    rows = job.rows()
    assert [row["response"] for row in rows] == ["echo: ok", *[None] * 5, "echo: fine"]
    for row, cause in zip(rows[1:], ["null", "holds int", "empty", "no role", "too long"], strict=False):
        assert cause in row["response_error"]
    assert (summary.rows_generated, summary.rows_failed) == (2, 5)


def test_too_many_bad_rows_fail_the_task_for_good_and_a_higher_limit_costs_nothing(job):
    job.write([*questions(3), {"id": 3}, {"id": 4}])
    status = job_status(**job.settings())
    assert (status.summary.state, status.retryable) == ("failed", False)
    assert (
        "2 of 5 rows failed, and max_failed_rows allows 1:\n  2 x The column 'question' is null"
        in status.summary.error
    )
    assert not (job.output / "_SUCCESS").exists()

    assert job.fail().rows_resumed == 5
    job.succeed(max_failed_rows=0.4)
    assert (job.output / "_SUCCESS").exists()
    assert job.model.starts() == 1


@pytest.mark.parametrize(
    ("limit", "rows", "allowed"),
    [
        (None, 1, 0),
        (None, 5, 1),
        (None, 1000, 10),
        (0, 9, 0),
        (3, 9, 3),
        (0.29, 100, 29),
        (0.1, 5, 0),
        (1.0, 7, 7),
    ],
)
def test_max_failed_rows_is_a_count_or_a_share(limit, rows, allowed):
    assert allowed_failures(limit, rows) == allowed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_column": "qestion"}, "Did you mean 'question'?"),
        ({"template": "{input} {nmae}"}, "nmae"),
        ({"output_column": "ID"}, "already has 'id'"),
        ({"vllm_kwargs": {"max_model_length": 5}}, "Did you mean 'max_model_len'?"),
        ({"vllm_kwargs": {"hf_overrides": None}}, "hf_overrides is null. Give a dict"),
        ({"vllm_kwargs": {"structured_outputs_config": "{}"}}, "structured_outputs_config is of type str"),
        ({"vllm_kwargs": {"pooler_config": ["MEAN"]}}, "pooler_config is of type list"),
        ({"model": "/no/such/model"}, "no model at /no/such/model"),
    ],
)
def test_a_slip_is_refused_before_any_engine_or_write(job, settings, message):
    job.write(2)
    assert message in job.fail(**settings).error
    assert job.model.starts() == 0
    assert not job.output.exists()


def test_the_output_cannot_be_the_input(job):
    job.write(2)
    assert "output_path is the input" in job.fail(output_path=job.input).error


def test_an_output_inside_the_input_is_not_read_as_input(job):
    job.write(2)
    for _ in range(2):
        assert job.succeed(output_path=job.input / "answers").rows_total == 2


def test_equal_greedy_requests_are_computed_once_also_by_several_workers(job):
    job.write([{"id": number, "question": f"q{number % 7}"} for number in range(140)])
    summary = job.succeed(sampling_params={"temperature": 0}, num_workers=3)
    assert (summary.rows_generated, summary.rows_deduplicated, len(job.model.answered())) == (7, 133, 7)
    assert [row["response"] for row in job.rows()] == [f"echo: q{number % 7}" for number in range(140)]


def test_equal_sampled_requests_are_each_answered_with_a_seed_of_their_own(job):
    job.write([{"question": "same"}] * 6)
    assert job.succeed(sampling_params={"temperature": 0.8, "seed": 1}).rows_deduplicated == 0
    job.succeed(
        sampling_params={"temperature": 0.8, "seed": 1}, rows_per_shard=4, output_path=job.folder / "two"
    )
    seeds = [event["seed"] for event in job.model.events("answers")]
    assert len(set(seeds[:6])) == 6
    assert sorted(seeds[:6]) == sorted(seeds[6:])


def test_rows_with_a_common_start_reach_the_engine_together_and_keep_their_place_in_the_output(job):
    rows = [{"id": number, "question": f"{'abc'[number % 3] * 300} {number}"} for number in range(30)]
    job.write(rows)
    job.succeed()
    assert "".join(prompt[0] for prompt in job.model.answered()) == "a" * 10 + "b" * 10 + "c" * 10
    assert [row["id"] for row in job.rows()] == list(range(30))


def test_rows_allowed_the_longest_answers_start_first(job):
    job.write([{"question": f"q{limit}", "own": {"max_tokens": limit}} for limit in (5, 900, 40)])
    job.succeed(sampling_column="own")
    assert job.model.answered() == ["q900", "q40", "q5"]


@pytest.mark.parametrize("logprob", ["-inf", "nan"])
def test_a_logprob_that_json_lacks_is_written_as_strict_json(job, logprob):
    job.model.configure(logprob=logprob)
    job.write(1)
    job.succeed(sampling_params={"logprobs": 1}, output_format="jsonl")
    row = json.loads(next(job.output.glob("*.jsonl")).read_text(), parse_constant=pytest.fail)
    assert (row["response_logprobs"][0][0]["logprob"], row["response_logprobs"][0][0]["prob"]) == (
        -9999.0,
        0.0,
    )
