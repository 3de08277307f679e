"""The endpoint engine against a scripted server that knows OpenAI's fields only."""

import asyncio
import time
from contextlib import contextmanager

import pytest

from airflow_provider_rayllm.engines.endpoint import client as endpoint_client
from airflow_provider_rayllm.engines.endpoint.engine import EndpointEngine
from airflow_provider_rayllm.engines.protocol import EngineSetup, Request
from airflow_provider_rayllm.errors import ConfigError, RayLLMError, RowError
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.spec.access import Access, Secrets
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from tests.support.http_server import serve

KEY = "sk-not-for-logs"


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(endpoint_client, "_FIRST_PAUSE_SECONDS", 0.002)


@contextmanager
def server(fault=lambda prompt: None):
    def reply(request):
        if request.headers["Authorization"] != f"Bearer {KEY}":
            return 401, {}
        if request.path == "/v1/models":
            return 200, {"data": [{"id": "served"}]}
        if not request.path.startswith("/v1/") or request.body["model"] != "served":
            return 404, b"Not found"
        prompt = request.body["messages"][-1]["content"]
        choice = {"message": {"content": f"echo: {prompt}"}, "finish_reason": "stop"}
        return fault(prompt) or (
            200,
            {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}},
        )

    with serve(reply) as running:
        yield running


def ask(running, prompts, *, key=KEY, path="/v1", model="served", sampling=None, **endpoint):
    url = f"http://127.0.0.1:{running.port}{path}"
    spec = InferenceSpec(
        model=model, input_column="q", endpoint={"url": url, **endpoint}, sampling_params=sampling
    )

    async def run():
        engine = EndpointEngine(EngineSetup(spec, Access(secrets=Secrets(endpoint_api_key=key))))
        await engine.start(PromptBuilder(spec).warm_up())
        requests = [Request(spec.sampling_params, text=text, chat_if_possible=True) for text in prompts]
        results = await asyncio.gather(*map(engine.answer, requests), return_exceptions=True)
        await engine.close()
        return [result if isinstance(result, Exception) else result.choices[0].text for result in results]

    return asyncio.run(run())


def test_concurrency_is_bounded():
    active, seen = set(), []

    def slow(prompt):
        active.add(prompt)
        seen.append(len(active))
        time.sleep(0.02)
        active.remove(prompt)

    with server(slow) as running:
        assert ask(running, "abcdefghij", max_concurrency=3) == [f"echo: {text}" for text in "abcdefghij"]
    assert 2 <= max(seen) <= 3


def test_a_busy_server_gets_the_pause_that_it_asks_for(monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    faults = [(503, {}), (502, {}), (500, {}), (429, {}, {"Retry-After": "7"})]
    with server(lambda prompt: prompt == "a" and faults and faults.pop(0)) as running:
        assert ask(running, "a") == ["echo: a"]
    assert pauses[0] <= pauses[1] <= pauses[2] < pauses[3] == 7


@pytest.mark.parametrize(
    ("fault", "tries", "kind", "reason"),
    [
        ((400, {"error": {"message": f"bad prompt for {KEY}"}}), 1, RowError, "400: bad prompt for ***"),
        ((200, {"choices": []}), 1, RowError, "lacks what was asked for"),
        ((200, b"<html>"), 1, RowError, "<html>"),
        ((500, {}), 3, RowError, "500"),
        ((503, {}), 3, RowError, "answers others, but 3 times answered 503"),
    ],
)
def test_only_a_fault_of_the_row_becomes_an_error_row(fault, tries, kind, reason):
    with server(lambda prompt: prompt == "b" and fault) as running:
        first, failed, last = ask(running, "abc", max_retries=2)
    assert (first, last, isinstance(failed, kind)) == ("echo: a", "echo: c", True)
    assert reason in str(failed)
    assert sum("'b'" in str(request.body) for request in running.requests) == tries


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"key": "wrong"}, "endpoint_conn_id"),
        ({"path": ""}, "usually ends in /v1"),
        ({"model": "serve"}, "Did you mean 'served'"),
        ({"sampling": {"top_k": 5}}, "would ignore top_k"),
        ({"sampling": {"structured_outputs": {"regex": "a+"}}}, "would ignore structured_outputs"),
        ({"sampling": {"logprobs": 2}}, "lacks what was asked for"),
    ],
)
def test_what_the_server_lacks_is_refused_before_any_row(settings, reason):
    with server() as running, pytest.raises(ConfigError, match=reason):
        ask(running, "a", **settings)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"sampling_params": {"dry_multiplier": 0.8}}, "DRY"),
        ({"lora_config": {"path": "adapter"}}, "lora_config"),
        ({"vllm_kwargs": {"dtype": "half"}}, "vllm_kwargs"),
        ({"truncate_prompts": "left"}, "truncate_prompts"),
    ],
)
def test_what_no_server_offers_is_refused_without_a_call(settings, name):
    with pytest.raises(ConfigError, match=name):
        resolve_model(
            InferenceSpec(model="m", input_column="q", endpoint="http://llm.test/v1", **settings), Access()
        )


@pytest.mark.parametrize("status", [429, 500, 503])
def test_when_nothing_gets_through_no_row_is_blamed_and_no_engine_has_died(status):
    with server(lambda prompt: len(running.requests) > 2 and (status, {"message": "away"})) as running:
        errors = ask(running, "abc", max_retries=2)
    assert {(type(error), error.retryable) for error in errors} == {(RayLLMError, True)}
    assert f"{status}: away" in str(errors[0])


def test_a_429_is_never_the_rows_fault():
    with server(lambda prompt: prompt == "b" and (429, {})) as running:
        first, refused = ask(running, "ab", max_retries=2)
    assert (first, type(refused)) == ("echo: a", RayLLMError)


def test_a_busy_server_is_waited_for_while_it_answers_others():
    refusals = [(429, {})] * 5

    def busy(prompt):
        if prompt == "b":
            return refusals and refusals.pop()
        time.sleep(0.3 if prompt == "a" else 0)

    with server(busy) as running:
        assert ask(running, "ab", max_retries=1) == ["echo: a", "echo: b"]


@pytest.mark.parametrize("failures", range(1, 7))
def test_an_outage_that_ends_at_any_moment_blames_no_row(failures):
    with server(lambda prompt: 2 < len(running.requests) <= 2 + failures and (503, {})) as running:
        (result,) = ask(running, "a", max_retries=2)
    assert not isinstance(result, RowError)


def endpoint_job(job, running, questions, settings=None, **endpoint):
    job.write([{"id": question, "question": question} for question in questions])
    return job.succeed(
        access=Access(secrets=Secrets(endpoint_api_key=KEY)),
        model="served",
        endpoint={"url": f"http://127.0.0.1:{running.port}/v1", **endpoint},
        **(settings or {}),
    )


@pytest.mark.slow
def test_the_last_request_never_returns_and_is_an_error_row_without_a_stall(job):
    with server(lambda prompt: time.sleep(0.6) if prompt == "b" else None) as running:
        summary = endpoint_job(job, running, "ab", {"timeouts": {"stall": 0.1}}, request_timeout=0.4)
    answered, silent = job.rows()
    assert (answered["response"], summary.engine_restarts) == ("echo: a", 0)
    assert "3 times gave no reply: request_timeout is 0.4 s" in silent["response_error"]


HALF = "\ud83d"


def reply_with(text, token="x"):
    logprobs = {"content": [{"token": token, "logprob": -1.0}]}
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop", "logprobs": logprobs}]}


@pytest.mark.parametrize("output_format", ["parquet", "openai"])
def test_half_a_surrogate_pair_is_at_worst_an_error_row(job, output_format):
    replies = {
        "text": reply_with(f'{{"a": "{HALF}"}}'),
        "token": reply_with("{}", HALF),
        "key in the json": reply_with('{"\\ud83d": 1}'),
        "message": (400, {"error": {"message": HALF}}),
    }
    schema = {"type": "object", "additionalProperties": {"type": "string"}}
    settings = {
        "sampling_params": {"logprobs": 0, "structured_outputs": {"json": schema}},
        "output_format": output_format,
        "max_failed_rows": 4,
    }
    with server(lambda prompt: replies.get(prompt, reply_with("{}"))) as running:
        summary = endpoint_job(job, running, [*replies, "good"], settings)
    assert (summary.rows_done, summary.rows_failed) == (5, 4)
