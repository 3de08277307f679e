"""Rewrites a request for OpenAI's Responses API as the chat request that means the same."""

from typing import Any

from airflow_provider_rayllm.errors import RowError

OWN_FIELDS = frozenset(
    ("instructions", "max_output_tokens", "text", "reasoning", "include", "truncation", "max_tool_calls")
)
_KEPT_AT_OPENAI = ("previous_response_id", "conversation", "prompt")


def as_chat_request(body: dict[str, Any]) -> dict[str, Any]:
    for name in _KEPT_AT_OPENAI:
        if name in body:
            raise RowError(f"The request's {name} names what only OpenAI holds. Put all of it in input.")
    text, reasoning = body.get("text", {}), body.get("reasoning", {})
    if not (isinstance(text, dict) and isinstance(reasoning, dict)):
        raise RowError("The request's text and reasoning must be mappings.")
    shape = text.get("format")
    if isinstance(shape, dict) and shape.get("type") == "json_schema":
        shape = {"type": "json_schema", "json_schema": shape}
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    wants_logprobs = body.get("top_logprobs") or "message.output_text.logprobs" in str(body.get("include"))
    renamed = {
        "messages": [*system, *_messages(body["input"])],
        "max_tokens": body.get("max_output_tokens"),
        "response_format": shape,
        "verbosity": text.get("verbosity"),
        "reasoning_effort": reasoning.get("effort"),
        "logprobs": True if wants_logprobs else None,
    }
    alike = {name: value for name, value in body.items() if name != "input" and name not in OWN_FIELDS}
    return alike | {name: value for name, value in renamed.items() if value is not None}


def _messages(items: Any) -> list[dict[str, Any]]:
    if not items:
        raise RowError("The request's input is empty.")
    if not isinstance(items, list):
        return [{"role": "user", "content": items}]
    messages: list[dict[str, Any]] = []

    def assistants_turn() -> dict[str, Any]:
        """Its thinking, text and calls are items of their own here, and one message in a chat."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for number, item in enumerate(items, 1):
        match item:
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                assistants_turn().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output)})
            case {"type": "reasoning", "content": [{"text": str(thinking)}]}:
                assistants_turn()["reasoning"] = thinking
            case {"type": "reasoning"}:
                pass  # a summary, or encrypted: no other model can go on from it
            case {"role": "assistant", "content": content} if not assistants_turn()["content"]:
                messages[-1]["content"] = _content(content)
            case {"role": str(role), "content": content}:
                messages.append({"role": role, "content": _content(content)})
            case _:
                raise RowError(f"Item {number} of input is not a message, a function call or its output.")
    return messages


def _content(content: Any) -> Any:
    return [_part(part) for part in content] if isinstance(content, list) else content


def _part(part: Any) -> dict[str, Any]:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": text} | {
            "type": "refusal",
            "refusal": text,
        }:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
    raise RowError("A part of input is neither text nor an image with an image_url. Files cannot be sent.")
