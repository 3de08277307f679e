"""The body of a result for a request to OpenAI's Responses API, and the answer back from it."""

import json
from contextlib import suppress
from typing import Any

Row = dict[str, Any]

_ECHOED = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools")
_WHY_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def asks_for_a_response(url: Any) -> bool:
    return str(url).rstrip("/").endswith("/responses")


def response_of(row: Row, column: str, model: str, digest: str) -> Row:
    choices = row[f"{column}_choices"]
    why = _WHY_INCOMPLETE.get(choices[0]["finish_reason"])
    status = "incomplete" if why else "completed"
    prompt_tokens, generated = row[f"{column}_prompt_tokens"] or 0, row[f"{column}_generated_tokens"] or 0
    details = {"finish_reason": choices[0]["finish_reason"]}
    if len(choices) > 1 or choices[0].get("logprobs") is not None:  # a Response has no place for these
        details["choices"] = choices
    if row.get(f"{column}_prompt_logprobs") is not None:
        details["prompt_logprobs"] = row[f"{column}_prompt_logprobs"]
    return {
        "id": f"resp_{digest}",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": status,
        "error": None,
        "incomplete_details": why and {"reason": why},
        "output": _output(choices[0], status, digest),
        **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": []} | _echo(row.get("body")),
        "usage": {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt_tokens + generated,
        },
        "details": details,
    }


def _echo(request: Any) -> Row:
    with suppress(ValueError):
        request = json.loads(request) if isinstance(request, str) else request
    if not isinstance(request, dict):
        return {}
    return {name: _without_nulls(request[name]) for name in _ECHOED if request.get(name) is not None}


def _without_nulls(value: Any) -> Any:
    """A struct column gives each tool the fields of all tools."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _output(choice: Row, status: str, digest: str) -> list[Row]:
    items: list[Row] = []
    if choice.get("reasoning"):
        content = [{"type": "reasoning_text", "text": choice["reasoning"]}]
        items.append({"type": "reasoning", "id": f"rs_{digest}", "summary": [], "content": content})
    if choice["text"] or not choice.get("tool_calls"):
        content = [{"type": "output_text", "text": choice["text"], "annotations": []}]
        items.append(
            {
                "type": "message",
                "id": f"msg_{digest}",
                "role": "assistant",
                "status": status,
                "content": content,
            }
        )
    for number, call in enumerate(choice.get("tool_calls") or ()):
        items.append(
            {
                "type": "function_call",
                "id": f"fc_{digest}{number}",
                "status": status,
                "call_id": call["id"],
                "name": call["name"],
                "arguments": call["arguments"],
            }
        )
    return items


def choices_in(response: Row) -> list[Row]:
    texts = {item["type"]: item["content"][0]["text"] for item in response["output"] if "content" in item}
    calls = [
        {"id": item["call_id"], "name": item["name"], "arguments": item["arguments"]}
        for item in response["output"]
        if item["type"] == "function_call"
    ]
    only = {
        "text": texts.get("message", ""),
        "reasoning": texts.get("reasoning"),
        "tool_calls": calls or None,
        "finish_reason": response["details"]["finish_reason"],
        "generated_tokens": response["usage"]["output_tokens"],
        "logprobs": None,
    }
    choices: list[Row] = response["details"].get("choices", [only])
    return choices
