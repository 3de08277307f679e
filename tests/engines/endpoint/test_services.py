"""Whole jobs against a server that plays the hosted services."""

import asyncio
import json
import time
from collections import deque
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from airflow_provider_rayllm.engines.endpoint import client as endpoint_client
from airflow_provider_rayllm.engines.endpoint.wire import OPENAI_FIELDS
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.snapshots import _identity
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.report.page import render_report
from tests.support.http_server import serve
from tests.support.jobs import attempt_for
from tests.support.replies import batch_line

REPLIES = json.loads((Path(__file__).parent / "cases/replies.json").read_text())
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}
PRICES = {"input": 100, "output": 1000}  # so a row costs 0.2
CLASSIFY = {"task": "classify", "labels": ["billing", "shipping"]}


def error(status, message, **fields):
    return status, {"error": {"message": message, **fields}}


def says(content, finish_reason="stop", **parts):
    choice = {"message": {"content": content, **parts}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": USAGE}


def is_strict(schema):
    """By OpenAI's rules."""
    if not isinstance(schema, dict):
        return not isinstance(schema, list) or all(map(is_strict, schema))
    if "properties" in schema and (
        schema.get("additionalProperties") is not False
        or set(schema["required"]) != set(schema["properties"])
    ):
        return False
    is_refused = schema.keys() & {"uniqueItems", "default"} or ("$ref" in schema and len(schema) > 1)
    return not is_refused and all(map(is_strict, schema.values()))


def as_openai(body, prompt):
    if unknown := body.keys() - OPENAI_FIELDS - {"input", "encoding_format", "dimensions"}:
        return error(400, f"Unrecognized request argument supplied: {unknown.pop()}")
    if "input" in body:
        texts = prompt if isinstance(prompt, list) else [prompt]
        data = [{"index": at, "embedding": [len(text), sum(text.encode())]} for at, text in enumerate(texts)]
        return 200, {"data": data[::-1], "usage": {"prompt_tokens": 7 * len(texts)}}
    wanted = body.get("response_format", {}).get("json_schema", {})
    if not wanted.get("strict"):
        return says(f"echo: {prompt}")
    if not is_strict(wanted["schema"]):
        return error(400, f"Invalid schema for response_format: {wanted['schema']}")
    if labels := wanted["schema"]["properties"].get("label", {}).get("enum"):
        return says(json.dumps({"label": next((one for one in labels if one in prompt), labels[0])}))
    return says('{"city": "Oslo", "tags": null, "note": null, "place": {"zip": null}}')


@pytest.fixture
def service(job, monkeypatch):
    """OpenAI, unless ``quirk(body, prompt)`` gives a reply."""
    monkeypatch.setattr(endpoint_client, "_FIRST_PAUSE_SECONDS", 0.002)
    monkeypatch.setattr("airflow_provider_rayllm.runtime.worker._REPORT_SECONDS", 0.02)

    def reply(request):
        if (body := request.body) is None:
            return running.models
        prompt = body["input"] if "input" in body else body["messages"][-1]["content"]
        return running.quirk(body, prompt) or as_openai(body, prompt)

    def settings(endpoint=(), **settings):
        return {"model": "served", "endpoint": {"url": url, **dict(endpoint)}, **settings}

    def rows(prompts, **others):
        job.write([{"question": prompt} for prompt in prompts])
        running.summary = job.succeed(**settings(max_failed_rows=1.0, **others))
        return job.rows()

    with serve(reply) as running:
        url = f"http://127.0.0.1:{running.port}/v1"
        running.models, running.quirk = (200, {"data": [{"id": "served"}]}), lambda body, prompt: None
        running.settings, running.rows = settings, rows
        yield running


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


@pytest.mark.parametrize(
    ("empty", "credit"),
    [
        (error(402, "Buy more."), 6),
        (error(400, "Your credit balance is too low to access the API."), 6),
        (error(400, "You have reached your specified API usage limits."), 6),
        (error(429, "You exceeded your current quota.", code="insufficient_quota"), 6),
        (error(429, "You exceeded your current quota.", type="insufficient_quota"), 0),
        (error(403, "Your team has no credits."), 0),
        (error(200, "Buy more.", code=402), 6),
    ],
)
def test_an_empty_account_fails_the_job_at_once_and_a_top_up_resumes_it(job, service, empty, credit):
    left, paid = list(range(credit)), []

    def charge(body, prompt):
        try:
            left.pop()
        except IndexError:
            return empty
        paid.append(prompt)
        return time.sleep(0.05)  # so that paid answers are under way at the first refusal

    service.quirk = charge
    job.write(12)
    summary = job.fail(**service.settings())
    assert (summary.error_code, summary.rows_failed) == ("out_of_credit", 0)
    assert (empty[1]["error"]["message"] in summary.error, len(service.requests) < 18) == (True, True)
    left += range(100)
    job.succeed(**service.settings())
    job.assert_each_row_once(12)
    assert sum(prompt != "Hello" for prompt in paid) == 12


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


@pytest.mark.parametrize("takes_a_temperature", [True, False])
def test_classify_asks_for_a_label_by_a_strict_schema(service, takes_a_temperature):
    def quirk(body, prompt):
        if "temperature" in body and not takes_a_temperature:
            return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return prompt == "odd" and says('{"label": "other"}')

    service.quirk = quirk
    rows = service.rows(["On shipping", "On billing", "odd"], **CLASSIFY)
    assert [
        (row["response"], row["response_probabilities"], bool(row["response_error"])) for row in rows
    ] == [
        ("shipping", None, False),
        ("billing", None, False),
        (None, None, True),
    ]
    assert service.requests[-1].body.get("temperature") == (0 if takes_a_temperature else None)


def test_classify_is_refused_by_a_server_that_ignores_schemas(job, service):
    service.quirk = lambda body, prompt: says("Hello! How can I help?")
    job.write(1)
    assert "ignores JSON schemas" in job.fail(**service.settings(**CLASSIFY)).error
    assert "question" not in str(service.requests)


def test_a_choice_needs_no_extension_of_vllms(service):
    sampling = {"structured_outputs": {"choice": CLASSIFY["labels"]}}
    (row,) = service.rows(["On shipping"], sampling_params=sampling)
    assert (row["response"], row["response_error"]) == ("shipping", None)


class Place(BaseModel):
    zip: str = "none"


def test_a_refusal_that_speaks_of_rules_leaves_the_schema_strict(service):
    service.quirk = lambda body, prompt: prompt == "odd" and says(None, refusal="That is restricted.")
    rows = service.rows(["odd", *(f"On billing {number}" for number in range(9))], **CLASSIFY)
    assert [row["response"] for row in rows] == [None] + ["billing"] * 9
    assert sum("odd" in str(request.body) for request in service.requests) == 1


@pytest.mark.parametrize(
    "body", [{"azure_ad_token": "a"}, {"x-virtual-key": "a"}, {"extra_headers": {"x": "a"}}]
)
def test_what_may_be_a_key_is_kept_out_of_the_stored_body(job, body):
    endpoint = {"url": "http://llm.test/v1", "extra_body": {"prompt_cache_key": "a"}}
    JobSpec.parse(job.settings(endpoint=endpoint))
    with pytest.raises(ConfigError, match="would be stored"):
        JobSpec.parse(job.settings(endpoint=endpoint | {"extra_body": body}))


class Ticket(BaseModel):
    city: str
    tags: list[str] = []
    note: str | None = None
    place: Place = Field(description="Where")


def test_a_schema_is_made_strict_and_its_answers_fit_the_one_that_was_written(service):
    (row,) = service.rows("a", sampling_params={"structured_outputs": {"json": Ticket}})
    assert (json.loads(row["response"]), row["response_error"]) == (
        {"city": "Oslo", "note": None, "place": {}},
        None,
    )


@pytest.mark.parametrize(
    ("field", "owner"),
    [
        ({"type": "object"}, "openai"),
        ({"type": "array", "uniqueItems": True}, "openai"),
        ({"type": "string"}, "vllm"),
    ],
)
def test_a_schema_goes_as_it_is_written_where_strict_is_refused_or_needless(service, field, owner):
    schema = {"type": "object", "properties": {"balance": field}}
    service.models = 200, {"data": [{"id": "served", "owned_by": owner}]}
    service.rows("a", sampling_params={"structured_outputs": {"json": schema}})
    assert service.requests[-1].body["response_format"]["json_schema"] == {"name": "answer", "schema": schema}
    assert ("strict" in str(service.summary.warnings)) == (owner != "vllm")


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
        _identity(JobSpec.parse(job.settings(**one)).as_job())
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


def test_the_cost_is_that_of_the_attempts_tokens(job, service):
    job.write(10)
    priced = service.settings({"token_prices": PRICES}, sampling_params={"n": 2})
    assert job.succeed(**priced, limit=2).projection.cost == pytest.approx(4)
    assert job.succeed(**priced).cost == pytest.approx(8 * 2 * 0.2)
    assert job.succeed(**priced).cost == 0
    assert "4.00" in render_report(Storage(), str(job.output))
    assert job.succeed(**service.settings(sampling_params={"n": 2})).cost is None


def test_prices_that_cannot_be_applied_are_refused_before_any_row(job, service):
    job.write(1)
    assert "needs output" in job.fail(**service.settings({"token_prices": {"input": 1}})).error
    service.quirk = lambda body, prompt: (200, {"choices": [REPLIES["context full"]]})
    assert "how many tokens" in job.fail(**service.settings({"token_prices": PRICES})).error


def test_max_cost_counts_over_the_tries_of_a_task_run_and_a_retry_raises_it(job, service):
    def run():
        settings = service.settings({"token_prices": PRICES, "max_concurrency": 2}, max_cost=3)
        request = JobRequest(run=JobSpec.parse(job.settings(**settings)), task_run="monday")
        return asyncio.run(attempt_for(request).run())

    job.write(60)
    first = run()
    assert (first.summary.error_code, first.retryable) == ("budget_spent", False)
    assert 3 <= first.summary.cost < 6
    calls, second = len(service.requests), run().summary
    assert ("1 earlier try" in second.error, len(service.requests)) == (True, calls)
    assert job.retry(overrides={"max_cost": 20}).state == "succeeded"
    job.assert_each_row_once(60)


def test_max_cost_counts_gpu_hours_too(job, mocker):
    mocker.patch("airflow_provider_rayllm.runtime.attempt._STATUS_SECONDS", 0.05)
    job.write(200)
    job.model.configure(delay=0.05, max_sequences=8)
    summary = job.fail(gpus_per_worker=1, gpu_hour_price=3600, max_cost=0.2)
    assert "max_cost allows 0.2" in summary.error
    assert summary.cost == pytest.approx(summary.gpu_seconds)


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
