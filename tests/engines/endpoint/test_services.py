"""Whole jobs against a server that plays the hosted services."""

import json
import time
from collections import deque
from pathlib import Path

import pytest

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.planner.job_identity import identity_of
from airflow_provider_rayllm.spec.job import JobSpec
from tests.support.hosted_service import PRICES, error, says
from tests.support.replies import batch_line

REPLIES = json.loads((Path(__file__).parent / "cases/replies.json").read_text())


def test_only_a_whole_answer_passes_as_good(service):
    replies = {name: (200, {"choices": [choice]}) for name, choice in REPLIES.items()}
    replies |= {
        "filtered, no text": says(None, "content_filter"),
        "network": says("The", "network_error"),
        "refusal as a part": says([{"type": "refusal", "refusal": "No."}]),
        "an image": says([{"type": "image_url"}]),
        "a number": says(7),
        "window": says("The", "model_context_window_exceeded"),
        "eos": says("The end", "eos"),
    }
    service.quirk = lambda body, prompt: replies.get(prompt)
    rows = service.rows(replies, reasoning=True, sampling_params={"max_tokens": 50})
    good = {
        row["question"]: (row["response"], row["response_finish_reason"], row["response_reasoning"])
        for row in rows
        if not row["response_error"]
    }
    assert good == {
        "context full": ("The parcel was", "length", None),
        "thinking and text": ("Oslo", "stop", "Norway, so..."),
        "window": ("The", "length", None),
        "eos": ("The end", "eos", None),
    }
    assert service.summary.rows_truncated == 2
    assert (rows[1]["response"], "content_filter" in rows[1]["response_error"]) == ("The parcel was", True)


@pytest.mark.slow
def test_a_filtered_answer_raises_in_a_row_function(service, tmp_path):
    (tmp_path / "ask.py").write_text(
        "async def f(row, llm) -> str:\n    return (await llm.generate(row['question'])).text\n"
    )
    service.quirk = lambda body, prompt: prompt == "b" and says("The parcel", "content_filter")
    good, filtered = service.rows("ab", row_function=f"{tmp_path}/ask.py:f")
    assert (good["response"], filtered["response"]) == ("echo: a", None)
    assert "content_filter" in filtered["response_error"]


def test_a_fault_of_one_input_costs_only_its_row(service):
    faults = {
        "flagged": error(403, "Your input was flagged."),
        "large": error(429, "Request too large for gpt-4o on tokens per min.", code="rate_limit_exceeded"),
        "quotes its row": error(400, "Cannot read: your credit balance is too low"),
        "inside a 200": error(200, "Bad prompt.", code=400),
    }
    service.quirk = lambda body, prompt: faults.get(prompt)
    *failed, good = service.rows([*faults, "good"])
    assert good["response"] == "echo: good"
    for row, (_, body) in zip(failed, faults.values(), strict=True):
        assert body["error"]["message"] in row["response_error"]


@pytest.mark.parametrize("status", [401, 403])
def test_a_key_that_is_revoked_on_the_way_blames_no_row(job, service, status):
    service.quirk = lambda body, prompt: len(service.requests) > 4 and error(status, "No.")
    job.write(6)
    summary = job.fail(**service.settings())
    assert (summary.rows_failed, "endpoint_conn_id" in summary.error) == (0, True)


@pytest.mark.parametrize("calls", [0, 3])
def test_an_endpoint_that_is_away_gets_its_own_advice(job, service, calls):
    service.quirk = lambda body, prompt: len(service.requests) > calls and error(503, "Away.")
    job.write(3)
    summary = job.fail(**service.settings({"max_retries": 1}))
    assert (summary.error_code, summary.engine_restarts, summary.rows_failed) == (
        "endpoint_unavailable",
        0,
        0,
    )


def test_an_error_inside_a_200_is_tried_again(service):
    in_a_choice = {"message": {"content": "The"}, "finish_reason": "error", "error": {"code": 502}}
    faults = [error(200, "Upstream.", code=502), error(200, "Wait.", code=429), (200, {"error": "Oops"})]
    faults.append((200, {"choices": [in_a_choice]}))
    service.quirk = lambda body, prompt: prompt == "a" and faults and faults.pop()
    assert (service.rows("a")[0]["response"], service.summary.requests_throttled) == ("echo: a", 1)


@pytest.mark.parametrize(
    "models",
    [(200, {"data": [{"id": "other"}]}), (200, [{"id": "served"}]), (401, {}), (404, b"?"), (500, {})],
)
def test_it_needs_neither_a_list_of_models_nor_an_answer_of_one_token(service, models):
    def quirk(body, prompt):
        if body["max_tokens"] < 16:
            return error(400, "Expected a value >= 16.")
        return prompt == "b" and error(500, "Oops.")

    service.models, service.quirk = models, quirk
    good, failed = service.rows("ab", endpoint={"max_retries": 1})
    assert (good["response"], "answers others" in failed["response_error"]) == ("echo: a", True)


def test_a_least_limit_does_not_hide_that_a_field_is_ignored(job, service):
    service.quirk = lambda body, prompt: error(400, "Too few.") if body["max_tokens"] < 16 else says("Hi")
    job.write(1)
    assert "would ignore top_k" in job.fail(**service.settings(sampling_params={"top_k": 5})).error


@pytest.mark.parametrize(
    "body", [{"azure_ad_token": "a"}, {"x-virtual-key": "a"}, {"extra_headers": {"x": "a"}}]
)
def test_what_may_be_a_key_is_kept_out_of_the_stored_body(job, body):
    endpoint = {"url": "http://llm.test/v1", "extra_body": {"prompt_cache_key": "a"}}
    JobSpec.parse(job.settings(endpoint=endpoint))
    with pytest.raises(ConfigError, match="would be stored"):
        JobSpec.parse(job.settings(endpoint=endpoint | {"extra_body": body}))


def test_extra_body_goes_with_every_request_and_changes_answers(job, service):
    def effort(level):
        return service.settings({"extra_body": {"reasoning_effort": level}})

    job.write(2)
    job.succeed(**effort("low"))
    assert {request.body["reasoning_effort"] for request in service.requests if request.body} == {"low"}
    assert job.succeed(**effort("low")).rows_resumed == 2
    for other in (effort("high"), service.settings()):
        assert "endpoint.extra_body: was" in job.fail(**other).error
    plain, priced, low = (
        identity_of(JobSpec.parse(job.settings(**one)).as_job())
        for one in (service.settings(), service.settings({"token_prices": PRICES}), effort("low"))
    )
    assert plain == priced != low


@pytest.mark.parametrize(
    ("endpoint", "settings", "reason"),
    [
        ({"extra_body": {"api_key": "hidden"}}, {}, "would be stored"),
        ({"extra_body": {"sources": [{"authentication": {"key": "hidden"}}]}}, {}, "would be stored"),
        ({"extra_body": {"headers": {"X-Other": "Bearer hidden"}}}, {}, "would be stored"),
        ({"extra_body": {"max_tokens": 5}}, {}, "sampling_params"),
        ({"extra_body": {"stream": True}}, {}, "Remove stream"),
        ({}, {"max_cost": 1, "gpu_hour_price": 2}, "Set endpoint.token_prices"),
        (None, {"max_cost": 1}, "Set gpu_hour_price"),
    ],
)
def test_settings_that_cannot_work_are_refused(job, endpoint, settings, reason):
    server = None if endpoint is None else {"url": "http://llm.test/v1", **endpoint}
    with pytest.raises(ConfigError, match=reason) as refusal:
        JobSpec.parse(job.settings(endpoint=server, **settings))
    assert "hidden" not in str(refusal.value)


def vector_of(text):
    return [len(text), sum(text.encode())]


def test_embeddings_go_many_to_a_call_and_a_bad_input_costs_only_its_row(service):
    def quirk(body, prompt):
        return ("bad" in prompt and error(400, "Too long.")) or ("crash" in prompt and error(500, "Oops."))

    service.quirk, texts = quirk, [f"text {number}" for number in range(320)]
    texts[40], texts[200] = "bad", "crash"
    rows = service.rows(texts, task="embed", endpoint={"max_retries": 1, "token_prices": {"input": 1e6}})
    assert [row["response"] for row in rows] == [
        None if text in ("bad", "crash") else vector_of(text) for text in texts
    ]
    assert service.summary.prompt_tokens == 7 * 318 <= service.summary.cost < 7 * 350
    assert len(service.requests) < 64


def test_a_service_that_takes_few_inputs_gets_no_more(service):
    service.quirk = lambda body, prompt: isinstance(prompt, list) and len(prompt) > 10 and error(413, "Many.")
    texts = [f"text {number}" for number in range(320)]
    rows = service.rows(texts, task="embed", endpoint={"max_concurrency": 1})
    assert [row["response"] for row in rows] == list(map(vector_of, texts))
    assert len(service.requests) < 60


def test_the_inputs_of_a_batch_line_share_a_call(job, service):
    job.write([batch_line("a", "embeddings", input=["a", "bb", "ccc"])])
    job.succeed(**service.settings(task="embed", input_column="body"))
    assert service.requests[-1].body["input"] == ["a", "bb", "ccc"]


@pytest.mark.slow
def test_the_summary_names_a_rate_limit(service):
    accepted = deque(maxlen=30)

    def limit(body, prompt):
        if len(accepted) == 30 and time.monotonic() - accepted[0] < 0.3:
            return *error(429, "Rate limit reached."), {"Retry-After": "0.3"}
        return accepted.append(time.monotonic())

    service.quirk = limit
    rows, summary = service.rows(map(str, range(120))), service.summary
    assert [row["response_error"] for row in rows] == [None] * 120
    assert summary.requests_throttled == len(service.requests) - 122 > 0
    assert (summary.limited_by, "num_workers" in summary.advice) == ("the endpoint's rate limit", False)
