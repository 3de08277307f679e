"""OpenAI's batch results. A few extra keys, which its clients ignore, let us read the answers back whole."""

import hashlib
from typing import Any

from airflow_provider_rayllm.io.openai.response_results import asks_for_a_response, choices_in, response_of
from airflow_provider_rayllm.io.storage.values import as_text

Row = dict[str, Any]

_KEPT_IN_ERRORS = ("finish_reason", "prompt_tokens", "generated_tokens")
_REPLY_PARTS = ("reasoning", "tool_calls")
_KEPT_IF_THERE = (*_REPLY_PARTS, "choices", "logprobs", "prompt_logprobs")
_FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter", "function_call")


def result_of(row: Row, index: int, column: str, model: str) -> Row:
    custom_id = as_text(row.get("custom_id", row.get("id")))
    digest = hashlib.sha256(ascii((custom_id, index, row[column])).encode()).hexdigest()[:32]
    result: Row = {"id": f"batch_req_{digest}", "custom_id": custom_id, "response": None, "error": None}
    if row[f"{column}_error"] is not None:
        kept = {name: row.get(f"{column}_{name}") for name in _KEPT_IN_ERRORS}
        kept |= {name: row[f"{column}_{name}"] for name in _KEPT_IF_THERE if row.get(f"{column}_{name}")}
        result["error"] = {"code": "request_failed", "message": row[f"{column}_error"], "details": kept}
        return result
    prompt_tokens, generated = row[f"{column}_prompt_tokens"] or 0, row.get(f"{column}_generated_tokens") or 0
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
    }
    if isinstance(row[column], list):
        vectors = row.get(f"{column}_embeddings") or [row[column]]
        data = [{"object": "embedding", "index": at, "embedding": one} for at, one in enumerate(vectors)]
        kept = {name: row.get(f"{column}_{name}") for name in _KEPT_IN_ERRORS}
        body: Row = {"object": "list", "model": model, "data": data, "usage": usage, "details": kept}
    elif asks_for_a_response(row.get("url")):
        body = response_of(row, column, model, digest)
    else:
        is_chat = not str(row.get("url")).endswith("v1/completions")
        body = {
            "id": f"chatcmpl-{digest}" if is_chat else f"cmpl-{digest}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": 0,  # a time would make two attempts at one shard write different bytes
            "model": model,
            "choices": [_choice(number, one, is_chat) for number, one in enumerate(row[f"{column}_choices"])],
            "usage": usage,
        }
        if row.get(f"{column}_prompt_logprobs") is not None:
            body["prompt_logprobs"] = row[f"{column}_prompt_logprobs"]
    result["response"] = {"status_code": 200, "request_id": f"req_{digest}", "body": body}
    return result


def _choice(index: int, choice: Row, is_chat: bool) -> Row:
    thinking = {"reasoning": choice["reasoning"]} if choice.get("reasoning") else {}
    reason = choice["finish_reason"]
    return {
        "index": index,
        **({"message": _message(choice) | thinking} if is_chat else {"text": choice["text"], **thinking}),
        "logprobs": None if choice.get("logprobs") is None else _logprobs(choice["logprobs"], is_chat),
        **(
            {"finish_reason": reason}
            if reason in _FINISH_REASONS
            else {"finish_reason": "stop", "stop_reason": reason}
        ),
        "generated_tokens": choice["generated_tokens"],
    }


def _message(choice: Row) -> Row:
    message = {"role": "assistant", "content": choice["text"], "refusal": None}
    if calls := choice.get("tool_calls"):
        message["content"] = choice["text"] or None
        message["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": call["name"], "arguments": call["arguments"]},
            }
            for call in calls
        ]
    return message


def _logprobs(positions: list[list[Row]], is_chat: bool) -> Row:
    content = []
    for candidates in positions:
        top = [
            {**one, "bytes": None if one["token"] is None else list(one["token"].encode())}
            for one in candidates
        ]
        chosen = next((one for one in top if one["chosen"]), {})
        content.append(
            {**{key: chosen.get(key) for key in ("token", "logprob", "bytes")}, "top_logprobs": top}
        )
    if is_chat:
        return {"content": content, "refusal": None}
    return {
        "tokens": [position["token"] for position in content],
        "token_logprobs": [position["logprob"] for position in content],
        "top_logprobs": [{one["token"]: one["logprob"] for one in candidates} for candidates in positions],
        "content": content,
    }


def answer_of(result: Row, column: str) -> Row:
    """The answer's columns. Those that the job's schema lacks are dropped later."""
    if error := result["error"]:
        parts = {**error["details"], "error": error["message"]}
        value = parts["choices"][0]["text"] if parts.get("choices") else None
    elif "data" in (body := result["response"]["body"]):
        vectors = [one["embedding"] for one in body["data"]]
        value, parts = vectors[0], {**body["details"], "dimensions": len(vectors[0])}
        parts["embeddings"] = vectors if len(vectors) > 1 else None
    else:
        is_response, usage = body["object"] == "response", body["usage"]
        choices = choices_in(body) if is_response else [_read_choice(choice) for choice in body["choices"]]
        value = choices[0]["text"]
        parts = {
            **{name: choices[0].get(name) for name in ("finish_reason", "logprobs", *_REPLY_PARTS)},
            "prompt_tokens": usage["input_tokens" if is_response else "prompt_tokens"],
            "generated_tokens": usage["output_tokens" if is_response else "completion_tokens"],
            "prompt_logprobs": body.get("details", body).get("prompt_logprobs"),
            "choices": choices,
        }
    return {column: value, **{f"{column}_{name}": part for name, part in parts.items()}}


def _read_choice(choice: Row) -> Row:
    logprobs, message = choice["logprobs"], choice.get("message", choice)
    return {
        "text": message["content"] or "" if "message" in choice else choice["text"],
        "reasoning": message.get("reasoning"),
        "tool_calls": [{"id": call["id"], **call["function"]} for call in message.get("tool_calls", ())]
        or None,
        "finish_reason": choice.get("stop_reason", choice["finish_reason"]),
        "generated_tokens": choice["generated_tokens"],
        "logprobs": logprobs and [position["top_logprobs"] for position in logprobs["content"]],
    }
