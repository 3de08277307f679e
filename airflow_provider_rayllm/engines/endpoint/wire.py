"""Our requests and completions in OpenAI's wire format."""

import base64
import io
import json
from collections.abc import Iterable
from typing import Any

from airflow_provider_rayllm.engines.calls import new_call_id, settle
from airflow_provider_rayllm.engines.protocol import (
    Candidate,
    Choice,
    Completion,
    Logprobs,
    Message,
    Request,
    ToolCall,
)
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.spec.sampling import SamplingParams

LIMITS = ("max_tokens", "max_completion_tokens")
OPENAI_FIELDS = frozenset(
    (
        *("model", "messages", "prompt", "max_tokens", "temperature", "top_p", "seed", "stop", "logit_bias"),
        *("presence_penalty", "frequency_penalty", "logprobs", "top_logprobs", "response_format", "tools"),
        *("max_completion_tokens", "tool_choice", "parallel_tool_calls", "reasoning_effort", "verbosity"),
    )
)
_NOT_OVER_HTTP = (
    "detokenize",
    "skip_reading_prefix_cache",
    "routed_experts_prompt_start",
    "logprob_token_ids",
    "disable_any_whitespace",
    "disable_additional_properties",
    "whitespace_pattern",
)
_MOST_TOP_LOGPROBS = 20
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
# A list of the good ones, since each service has words of its own for what went wrong.
_FINISHED = {"stop", "tool_calls", "function_call", "repetition", "eos", "eos_token", "stop_sequence"}
_FINISHED |= {"end_turn", "tool_use", "complete", "completed", "normal"}


def unsupported_fields(sampling: SamplingParams) -> list[str]:
    changed = sampling.changed_fields()
    changed |= changed.get("structured_outputs", {})
    return [name for name in _NOT_OVER_HTTP if name in changed] + ["DRY"] * sampling.uses_dry


def sampling_fields(sampling: SamplingParams, is_chat: bool) -> dict[str, Any]:
    """For one answer. Only what the user set is sent, so that a plain OpenAI server takes a plain job."""
    if unsupported := unsupported_fields(sampling):
        raise RowError(f"An endpoint offers no {', '.join(unsupported)}.")
    fields = {
        name: value
        for name, value in sampling.changed_fields().items()
        if name not in ("n", "seed", "max_tokens") and not name.startswith("dry_")
    }
    if sampling.max_tokens is not None:
        fields["max_tokens"] = sampling.max_tokens
    if "extra_args" in fields:
        fields["vllm_xargs"] = fields.pop("extra_args")
    if (count := sampling.logprobs) is not None:
        # vLLM lets the chosen token take one of the places, even when it is not among the best.
        count += 0 < count < _MOST_TOP_LOGPROBS
        fields.update({"logprobs": True, "top_logprobs": count} if is_chat else {"logprobs": count})
    structured = fields.pop("structured_outputs", {})
    if structured.keys() == {"json_schema"}:
        schema = {"name": "answer", "schema": structured["json_schema"]}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif structured.keys() == {"json_object"}:
        fields["response_format"] = {"type": "json_object"}
    elif structured:
        fields["structured_outputs"] = {
            name.removesuffix("_schema"): item for name, item in structured.items()
        }
    return fields


def messages_of(request: Request) -> list[Message]:
    if request.messages is None:
        return [{"role": "user", "content": request.text}]
    images = iter(request.images)

    def with_image(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") != "image":
            return part
        next(images).save(file := io.BytesIO(), "PNG", compress_level=1)
        uri = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": uri}}

    return [
        {**message, "content": [with_image(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in request.messages
    ]


def completion_of(replies: list[dict[str, Any]], request: Request) -> Completion:
    """Each reply holds one of the request's answers."""
    first, usage = replies[0], replies[0].get("usage") or {}
    completion = Completion(
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        choices=[_choice_of(reply, request) for reply in replies],
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
    )
    if request.sampling.prompt_logprobs is not None:
        holder = first if first.get("prompt_logprobs") else first["choices"][0]
        completion.prompt_logprobs = [
            [
                Candidate(
                    int(token),
                    item.get("decoded_token"),
                    item["logprob"],
                    item.get("rank"),
                    int(token) == actual,
                )
                for token, item in (position or {}).items()
            ]
            for position, actual in zip(holder["prompt_logprobs"], holder["prompt_token_ids"], strict=True)
        ]
    return completion


def _choice_of(reply: dict[str, Any], request: Request) -> Choice:
    (choice,) = reply["choices"]
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    reason, top_count = str(choice["finish_reason"] or "stop"), request.sampling.logprobs
    reason = "length" if reason.lower() in _CUT_OFF else reason
    text, thinking, refusal = _parts_of(message.get("content"))
    reasoning = message.get("reasoning") or message.get("reasoning_content") or thinking
    calls, problem = [_call_of(call) for call in message.get("tool_calls") or ()], None
    if refusal := message.get("refusal") or refusal:
        problem = f"The model refused to answer: {refusal!s:.500}"
    elif reason != "length" and reason.lower() not in _FINISHED:
        problem = f"The endpoint filtered or broke off the answer, with the finish reason {reason!r}."
    if text is None and not (calls or reasoning) and reason != "length":
        raise RowError(problem or f"The endpoint gave no text, with the finish reason {reason!r}.")
    text = text or ""
    if request.options.separate_reasoning:
        if not reasoning and (text.lstrip().startswith("<think>") or "</think>" in text):
            # The server has no parser for the thinking.
            reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
        if reasoning is not None:
            text = text.lstrip("\n")
    tokens = int((reply.get("usage") or {}).get("completion_tokens") or 0)
    logprobs = None if top_count is None or problem else _logprobs_of(choice["logprobs"], top_count)
    answer = Choice(text, reason, tokens, logprobs, (reasoning or "").strip() or None, calls, problem=problem)
    return settle(answer, request.options)


def _parts_of(content: Any) -> tuple[str | None, str | None, str | None]:
    """The text, the thinking and the refusal."""
    if content is None or isinstance(content, str):
        return content, None, None
    found = {"text": "", "thinking": "", "refusal": ""}
    for part in content:
        match part:
            case {"type": "thinking" | "reasoning" as kind}:
                found["thinking"] += _parts_of(part.get(kind) or part.get("text"))[0] or ""
            case {"type": "refusal", "refusal": str(text)}:
                found["refusal"] += text
            case {"text": str(text)}:
                found["text"] += text
            case {"type": "reference" | "redacted_thinking"}:
                pass
            case _:
                raise ValueError(f"the content has a part that is not text: {part!r:.100}")
    return found["text"], found["thinking"] or None, found["refusal"]


def _call_of(call: dict[str, Any]) -> ToolCall:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
    as_text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return ToolCall(str(call.get("id") or new_call_id()), str(name), as_text)


def _logprobs_of(found: dict[str, Any], top_count: int) -> Logprobs:
    if "content" in found:
        return [
            _candidates(
                (item["token"], item["logprob"]),
                [(other["token"], other["logprob"]) for other in item.get("top_logprobs") or []],
                top_count,
            )
            for item in found["content"]
        ]
    positions = zip(found["tokens"], found["token_logprobs"], found["top_logprobs"], strict=True)
    return [
        _candidates((token, logprob), (top or {}).items(), top_count) for token, logprob, top in positions
    ]


def _candidates(
    chosen: tuple[str, float], others: Iterable[tuple[str, float]], count: int
) -> list[Candidate]:
    best = sorted(others, key=lambda other: -other[1])[: None if count < 0 else count]
    found = [Candidate(None, *other, rank, other == chosen) for rank, other in enumerate(best, 1)]
    return found if chosen in best else [*found, Candidate(None, *chosen, None, True)]
