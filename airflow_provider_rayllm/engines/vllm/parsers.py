"""Has vLLM's parsers take the thinking and the tool calls out of an answer, as its server does."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, TypedDict, cast

from airflow_provider_rayllm.engines.calls import new_call_id, settle
from airflow_provider_rayllm.engines.protocol import Choice, Request, ToolCall
from airflow_provider_rayllm.engines.vllm.parser_names import (
    HARMONY_REASONING,
    HARMONY_TOOLS,
    plain_json_parser,
    tool_parser_for,
)
from airflow_provider_rayllm.errors import ConfigError, describe

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.entrypoints.generate.base.protocol import FunctionCall
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import Parser
    from vllm.tokenizers import TokenizerLike

_NO_PARSER = "The format of this model's tool calls is not known"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_PROMPT_END_TOKENS = 16

_Parts = tuple[str | None, str | None, "list[FunctionCall] | None"]
"""The thinking, the answer and the calls."""


class ReasoningArguments(TypedDict, total=False):
    """Of vLLM's ``generate``."""

    reasoning_ended: bool
    reasoning_parser_kwargs: dict[str, Any]


def needs_parsing(request: Request, config: VllmConfig) -> bool:
    """An engine with a reasoning parser lets the model think before a structured answer."""
    options = request.options
    thinks_first = request.sampling.structured_outputs and config.structured_outputs_config.reasoning_parser
    return bool(options.separate_reasoning or options.may_call or thinks_first)


def check_parsers(warm_up: Request, config: VllmConfig, tokenizer: TokenizerLike) -> None:
    """So that a parser that does not fit fails the job once, and not each of its rows."""
    if warm_up.options.may_call and not (
        warm_up.options.forces_a_call or tool_parser_for(warm_up, config, tokenizer)
    ):
        raise ConfigError(f"{_NO_PARSER}. Set tool_parser to the name that vLLM has for it.")
    try:
        parser = AnswerParser(warm_up, config, tokenizer)
        parser.adjust({})
        if parser.is_harmony:
            from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

            get_encoding()  # its vocabulary may have to be downloaded
    except ConfigError:
        raise
    except Exception as error:  # parsers raise many kinds
        raise ConfigError(
            f"vLLM's parsers cannot serve this model. Check reasoning and tool_parser. {describe(error)}"
        ) from error


class AnswerParser:
    """For one request: `adjust`, then `split`.

    Use it from one thread, since vLLM keeps some parsers' settings in their classes.
    """

    def __init__(self, request: Request, config: VllmConfig, tokenizer: TokenizerLike) -> None:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        self._options = options = request.options
        self._config, self._tokenizer, self._prompt = config, tokenizer, request.token_ids or []
        self._reasoning: str | None = config.structured_outputs_config.reasoning_parser or None
        self.is_harmony = self._reasoning == HARMONY_REASONING
        self._markers: tuple[str | None, str | None] = None, None
        self.warnings: list[str] = []
        self._calls = tool_parser_for(request, config, tokenizer)
        if not (options.may_call or self.is_harmony):
            self._calls = None  # some parsers would take a call out of the text, and drop it
        elif self._calls is None and options.forces_a_call:
            self._calls = plain_json_parser()
        elif self._calls is None:
            self.warnings.append(f"{_NO_PARSER}, so they stay in the answer's text. Set tool_parser.")

        self._template_arguments = dict(request.chat_template_kwargs or {})
        self._template_arguments.pop("tools", None)
        if effort := self._template_arguments.get("reasoning_effort"):
            self._template_arguments.setdefault("enable_thinking", effort != "none")
        tools = copy.deepcopy(options.tools)  # vLLM changes their schemas in place
        for tool in tools or ():
            tool["function"]["parameters"] = tool["function"].get("parameters") or dict(_NO_PARAMETERS)
            if options.forces_a_call:  # after 0.26, vLLM's grammar leaves the arguments free without this
                tool["function"].setdefault("strict", True)
        self._request = ChatCompletionRequest(
            messages=[],
            chat_template_kwargs=self._template_arguments,
            parallel_tool_calls=options.parallel_tool_calls is not False,
            **({"tools": tools, "tool_choice": options.tool_choice or "auto"} if tools else {}),
        )

    def _parser(self, reasoning: str | None, calls: str | None) -> Parser | None:
        from vllm.parser import ParserManager

        kind = ParserManager.get_parser(
            calls, reasoning, enable_auto_tools=True, is_harmony=calls == HARMONY_TOOLS
        )
        if kind is None:
            return None
        return kind(
            self._tokenizer,
            list(self._request.tools) if self._request.tools else None,
            chat_template_kwargs=self._template_arguments,
            model_config=self._config.model_config,
        )

    def adjust(self, sampling: dict[str, Any]) -> ReasoningArguments:
        """Adds the grammar of a forced call to ``sampling``. Returns further arguments for ``generate``."""
        if not (parser := self._parser(self._reasoning, self._calls)):
            return {}
        shared = ("structured_outputs", "skip_special_tokens", "spaces_between_special_tokens")
        for name in sampling.keys() & shared:
            setattr(self._request, name, sampling[name])
        self._request = request = cast("ChatCompletionRequest", parser.adjust_request(self._request))
        sampling.update({name: value for name in shared if (value := getattr(request, name)) is not None})
        if not parser.reasoning_parser:
            return {}
        self._markers = parser.reasoning_parser.reasoning_start_str, parser.reasoning_parser.reasoning_end_str
        # Mistral's grammar has a rule for the thinking. The flag was renamed after vLLM 0.26.
        covers_thinking = any(
            getattr(request, flag, False) for flag in ("_grammar_from_tool_parser", "_grammar_from_parser")
        )
        return {
            "reasoning_ended": covers_thinking or parser.is_reasoning_end(self._prompt),
            "reasoning_parser_kwargs": {"chat_template_kwargs": self._template_arguments},
        }

    def split(self, choice: Choice, token_ids: list[int]) -> Choice:
        choice.whole_text = choice.text
        try:
            reasoning, text, calls = self._parse(choice.text, token_ids)
        except Exception as error:  # parsers raise many kinds
            choice.problem = f"vLLM's parser could not read the answer. {describe(error)}"
            return choice
        choice.tool_calls = [
            ToolCall(call.id or new_call_id(), call.name, call.arguments) for call in calls or ()
        ]
        choice.reasoning = (reasoning or "").strip() or None
        choice.text = text or ""
        if self._reasoning and choice.text != choice.whole_text:
            choice.text = choice.text.lstrip("\n")  # templates put an empty line after the thinking
        return settle(choice, self._options)

    def _parse(self, text: str, token_ids: list[int]) -> _Parts:
        def parts(text: str, reasoning: str | None, calls: str | None) -> _Parts:
            if not (parser := self._parser(reasoning, calls)):
                return None, text, None
            if hasattr(parser, "set_prompt_token_ids"):  # after vLLM 0.26
                parser.set_prompt_token_ids(self._prompt)
            return parser.parse(text, self._request, True, token_ids)

        reasoning = self._reasoning if self._has_thought(text) else None
        thinking, answer, calls = parts(text, reasoning, self._calls)
        if calls or not self._calls:
            return thinking, answer, calls
        if not self.is_harmony:
            return parts(text, reasoning, None)  # a tool parser may have swallowed a broken call
        if answer and self._options.forces_a_call:
            # vLLM 0.26 has gpt-oss write a forced call as JSON in its final channel.
            calls = parts(answer, None, plain_json_parser())[2]
        return thinking, None if calls else answer, calls

    def _has_thought(self, text: str) -> bool:
        """Many parsers take all of a text without markers for thinking, even if the prompt opened none."""
        start, end = self._markers
        if not (start and end) or start in text or end in text:
            return True
        prompt_end = self._tokenizer.decode(self._prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False)
        return bool(prompt_end.rfind(start) > prompt_end.rfind(end))
