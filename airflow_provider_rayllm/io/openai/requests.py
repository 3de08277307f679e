"""Reads the ``body`` of a line in an OpenAI batch file."""

from collections.abc import Mapping
from typing import Any

from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.openai.response_requests import OWN_FIELDS, as_chat_request

# The job decides these, or they mean nothing in a batch.
_IGNORED = {"model", "stream", "stream_options", "user", "metadata", "store", "service_tier"}
_IGNORED |= {"encoding_format", "prompt_cache_key", "prompt_cache_retention", "safety_identifier"}
_IGNORED |= {"background", "prediction"}
_PROMPT_FIELDS = ("messages", "prompt", "input")


def is_request(value: Any) -> bool:
    return isinstance(value, Mapping) and any(value.get(name) is not None for name in _PROMPT_FIELDS)


def split_request(
    body: Mapping[str, Any], accepted: tuple[str, ...], url: Any = None
) -> tuple[str, Any, dict[str, Any], dict[str, Any]]:
    """The prompt's field and value, the row's own settings, and the chat template's arguments."""
    fields = {name: value for name, value in body.items() if value is not None and name not in _IGNORED}
    if "input" in fields and _asks_for_a_response(fields, url):
        if "input" in accepted:
            raise RowError("The request asks for a response. Run it in a job without task='embed'.")
        fields = as_chat_request(fields)
    kind = next(name for name in _PROMPT_FIELDS if name in fields)
    prompt = fields.pop(kind)
    if kind not in accepted:
        raise RowError("The request asks for an embedding. Run it in a job with task='embed'.")
    if kind == "input" and isinstance(prompt, list):
        if not (prompt and all(isinstance(text, str) for text in prompt)):
            raise RowError("The request's input must be text, or a list of texts. Token ids cannot be sent.")
    elif kind == "prompt" and isinstance(prompt, list):
        if len(prompt) != 1:
            raise RowError(f"The request's {kind} is a list. Give each text a line of its own.")
        prompt = prompt[0]

    template_arguments = dict(fields.pop("chat_template_kwargs", {}))
    if fields.pop("modalities", ["text"]) != ["text"]:
        raise RowError("The request's modalities ask for more than text, which is all that can be written.")
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    top_logprobs = fields.pop("top_logprobs", 0)
    if isinstance(fields.get("logprobs"), bool) and fields.pop("logprobs"):
        fields["logprobs"] = top_logprobs
    if structured := _structured_outputs(fields.pop("response_format", {"type": "text"})):
        fields["structured_outputs"] = structured
    return kind, prompt, fields, template_arguments


def _asks_for_a_response(fields: dict[str, Any], url: Any) -> bool:
    """An embedding's request has ``input`` too."""
    if isinstance(url, str) and url.rstrip("/").endswith(("/responses", "/embeddings")):
        return url.rstrip("/").endswith("/responses")
    has_items = isinstance(fields["input"], list) and any(
        isinstance(item, Mapping) for item in fields["input"]
    )
    return has_items or not OWN_FIELDS.isdisjoint(fields) or "tools" in fields


def _structured_outputs(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"json": schema}
    raise RowError("response_format must be of type text, json_object, or json_schema with a schema.")
