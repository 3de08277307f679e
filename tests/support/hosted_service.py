"""A server that plays the hosted services, for whole jobs."""

import json

import pytest

from airflow_provider_rayllm.engines.endpoint import client as endpoint_client
from airflow_provider_rayllm.engines.endpoint.wire import OPENAI_FIELDS
from tests.support.http_server import serve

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
