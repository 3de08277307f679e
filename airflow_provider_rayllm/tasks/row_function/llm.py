"""What a row function is given to ask the model with."""

import functools
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from airflow_provider_rayllm.engines.protocol import Message, ToolCall
from airflow_provider_rayllm.errors import RowError, did_you_mean
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.tasks.options import ROW_OPTIONS

Prompt = str | list[Message]

LABELS = "labels"
"""Among a call's overrides, it makes the call one of `LLM.classify`."""
NOT_IN_AN_ANSWER = frozenset(("n", "logprobs", "prompt_logprobs", "logprob_token_ids"))
_OVERRIDES = {*SamplingParams.model_fields, *ROW_OPTIONS, "chat_template_kwargs"} - NOT_IN_AN_ANSWER


@dataclass(slots=True)
class Answer:
    text: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str = "stop"
    parsed: Any = None
    """With ``output_schema``: an instance of that pydantic model, or the JSON value."""

    @property
    def message(self) -> Message:
        """The assistant's turn, to append to a conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})


class Label(str):
    """What `LLM.classify` gives."""

    probabilities: dict[str, float] | None
    """Of every label. An endpoint tells none."""


class LLM:
    """The job's model, for one row. A job makes it; a unit test calls `LLM.scripted`."""

    calls: list[tuple[Prompt, dict[str, Any]]]
    """Of a scripted one: each prompt so far, with its overrides."""

    def __init__(
        self,
        ask: Callable[[Prompt, dict[str, Any]], Awaitable[Answer]],
        tokenizer_file: str | None = None,
    ) -> None:
        self._ask, self._tokenizer_file = ask, tokenizer_file

    async def generate(self, prompt: Prompt, *, output_schema: Any = None, **overrides: Any) -> Answer:
        """Answer a text or a list of messages. ``overrides`` are sampling fields, or ``tools`` and its kin.

        ``output_schema`` is a pydantic model or a JSON schema, and fills `Answer.parsed`. Raises `RowError`
        where a plain job would write an error row.
        """
        for name in overrides.keys() - _OVERRIDES:
            raise TypeError(f"llm.generate takes no {name!r}. {did_you_mean(name, sorted(_OVERRIDES))}")
        if output_schema is None:
            return await self._ask(_checked(prompt), overrides and _plain(overrides))
        is_a_model = isinstance(output_schema, type) and issubclass(output_schema, BaseModel)
        is_a_schema = isinstance(output_schema, dict) and bool(output_schema)
        if "structured_outputs" in overrides or not (is_a_model or is_a_schema):
            raise TypeError(
                "output_schema takes a pydantic model or a JSON schema, and no structured_outputs beside it."
            )
        schema = _schema_of(output_schema) if is_a_model else _plain(output_schema)
        answer = await self._ask(
            _checked(prompt), _plain(overrides) | {"structured_outputs": {"json_schema": schema}}
        )
        if not answer.tool_calls:
            try:
                answer.parsed = (output_schema.model_validate_json if is_a_model else json.loads)(answer.text)
            except ValueError as error:  # the model's own validators run too
                raise RowError(f"The answer does not fit output_schema: {str(error)[:500]}") from None
        return answer

    async def classify(self, prompt: Prompt, labels: Iterable[str]) -> Label:
        """The label that ``task="classify"`` would give. Raises `RowError` where that writes an error row."""
        labels = [] if isinstance(labels, str) else list(labels)
        are_texts = all(isinstance(one, str) and one.strip() for one in labels)
        if not are_texts or len(set(labels)) < max(2, len(labels)):
            raise ValueError("llm.classify takes a list of at least two labels, each another text.")
        answer = await self._ask(_checked(prompt), {LABELS: _plain(labels)})
        if answer.text not in labels:
            raise RowError(f"The answer {answer.text!r:.80} is none of the labels.")
        label = Label(answer.text)
        label.probabilities = answer.parsed
        return label

    def split(self, text: str, max_tokens: int) -> list[str]:
        """Cuts between paragraphs, sentences or words. Joined, the parts are ``text``."""
        if not isinstance(text, str):
            raise TypeError(f"llm.split takes a text, not {type(text).__name__}.")
        if max_tokens < 1:
            raise ValueError("max_tokens must be at least 1.")
        from airflow_provider_rayllm.tasks.splitting import split  # loads numpy, which few functions need

        return split(text, max_tokens, self._tokenizer_file)

    @classmethod
    def scripted(cls, replies: Iterable[Any] | Callable[[Prompt], Any]) -> "LLM":
        """One that needs no model. It gives ``replies`` in turn, or what that function makes of each prompt.

        A reply is a text or a label, a mapping of an answer's fields, or an exception to raise.
        """
        left = iter(() if callable(replies) else replies)

        async def ask(prompt: Prompt, overrides: dict[str, Any]) -> Answer:
            llm.calls.append((prompt, overrides))
            none_left = AssertionError(f"The script has no reply for call {len(llm.calls)}: {prompt!r:.200}")
            return _as_answer(replies(prompt) if callable(replies) else next(left, none_left))

        llm = cls(ask)
        llm.calls = []
        return llm


def _checked(prompt: Prompt) -> Prompt:
    if not isinstance(prompt, str | list):
        raise TypeError(f"llm.generate takes a text or a list of messages, not {type(prompt).__name__}.")
    if isinstance(prompt, str) and not prompt.strip():
        raise ValueError("The prompt is empty.")
    return prompt if type(prompt) is str else cast(Prompt, _plain(prompt))


@functools.lru_cache(maxsize=64)  # it takes a millisecond
def _schema_of(model: type) -> Any:
    return _plain(model)


def _plain(value: Any) -> Any:
    """A plain copy: the caller may go on changing its list, and the worker cannot import its classes."""

    def schema_of(other: Any) -> Any:
        if isinstance(other, type) and issubclass(other, BaseModel):
            return other.model_json_schema()
        raise TypeError(f"llm.generate takes what JSON can hold, and no {type(other).__name__}.")

    return to_jsonable_python(value, fallback=schema_of)


def _as_answer(reply: Any) -> Answer:
    if isinstance(reply, Exception):
        raise reply
    if not isinstance(reply, Mapping):
        return Answer(reply)
    calls = [
        ToolCall(call.get("id", f"call_{number}"), call["name"], _as_json(call["arguments"]))
        for number, call in enumerate(reply.get("tool_calls", ()))
    ]
    return Answer(**{"finish_reason": "tool_calls" if calls else "stop", **reply, "tool_calls": calls})


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)
