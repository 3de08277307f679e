"""Which of vLLM's parsers read a model's answers. Its server leaves that to the user."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.errors import ConfigError, describe, did_you_mean

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.tokenizers import TokenizerLike

HARMONY_REASONING, HARMONY_TOOLS = "openai_gptoss", "openai"

# By the start of the model's type. DeepSeek's V3 and R1 share one, so they go by their tokens.
_REASONING_BY_FAMILY = {
    "gpt_oss": HARMONY_REASONING,
    "qwen3": "qwen3",
    "glm4_moe": "glm45",
    "gemma4": "gemma4",
    "olmo3": "olmo3",
    "seed_oss": "seed_oss",
    "minimax_m2": "minimax_m2",
}
_REASONING_BY_TOKEN = {"</think>": "deepseek_r1", "[/THINK]": "mistral"}
# By how the chat template writes a call. The first that fits counts.
_TOOLS_BY_TEMPLATE = {
    ("<tool_call>", "<function="): "qwen3_coder",
    ("<tool_call>", "<arg_key>"): "glm45",
    ("<tool_call>",): "hermes",
    ("[TOOL_CALLS]",): "mistral",
    ("<|start_header_id|>ipython",): "llama3_json",
}


def reasoning_parser_for(wanted: bool | str, arguments: dict[str, Any]) -> str:
    """``arguments`` are the engine's."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.reasoning import ReasoningParserManager
    from vllm.tokenizers import cached_tokenizer_from_config

    given = arguments.get("reasoning_parser") or getattr(
        arguments.get("structured_outputs_config"), "reasoning_parser", None
    )
    if given and wanted not in (True, given):
        raise ConfigError(f"reasoning is {wanted!r}, but vllm_kwargs names the parser {given!r}. Keep one.")
    if plugin := arguments.get("reasoning_parser_plugin"):
        ReasoningParserManager.import_reasoning_parser(plugin)
    known, model = (
        ReasoningParserManager.list_registered(),
        AsyncEngineArgs(**arguments).create_model_config(),
    )
    tokenizer = cached_tokenizer_from_config(model)
    name = given or (wanted if isinstance(wanted, str) else _usual_reasoning(model, tokenizer))
    if name is None:
        raise ConfigError(
            "reasoning=True, but it is not known how this model marks its thinking. Remove reasoning if it "
            f"does not think, or set it to one of vLLM's parsers: {', '.join(known)}."
        )
    if name not in known:
        raise ConfigError(f"reasoning: vLLM has no parser {name!r}. {did_you_mean(name, known)}")
    try:
        ReasoningParserManager.get_reasoning_parser(name)(tokenizer)
    except (RuntimeError, KeyError) as error:
        raise ConfigError(
            f"reasoning: the parser {name!r} does not fit this model. {describe(error)}"
        ) from None
    return name


def _usual_reasoning(model: ModelConfig, tokenizer: TokenizerLike) -> str | None:
    family, vocabulary = model.hf_config.model_type, tokenizer.get_vocab()
    fitting = [name for start, name in _REASONING_BY_FAMILY.items() if family.startswith(start)]
    fitting += [name for token, name in _REASONING_BY_TOKEN.items() if token in vocabulary]
    return fitting[0] if fitting else None


def tool_parser_for(request: Request, config: VllmConfig, tokenizer: TokenizerLike) -> str | None:
    from vllm.tool_parsers import ToolParserManager

    if name := request.options.tool_parser:
        if name not in (known := ToolParserManager.list_registered()):
            raise ConfigError(f"tool_parser: vLLM has no parser {name!r}. {did_you_mean(name, known)}")
        return name
    if config.structured_outputs_config.reasoning_parser == HARMONY_REASONING:
        return HARMONY_TOOLS
    template = str(request.chat_template or getattr(tokenizer, "chat_template", None))
    return next(
        (name for marks, name in _TOOLS_BY_TEMPLATE.items() if all(mark in template for mark in marks)), None
    )


@cache
def plain_json_parser() -> str:
    """The base of vLLM's tool parsers forces a call as plain JSON, which any model can write."""
    from vllm.tool_parsers import ToolParser, ToolParserManager

    ToolParserManager.register_module("plain_json", module=ToolParser)
    return "plain_json"
