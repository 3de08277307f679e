"""vLLM's own renderer and tokenizer, without an engine or weights."""

from __future__ import annotations

import base64
import copy
import functools
import io
import logging
import os
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, cast

from airflow_provider_rayllm.engines.protocol import EngineSetup, Message, Request
from airflow_provider_rayllm.engines.vllm.arguments import engine_arguments
from airflow_provider_rayllm.engines.vllm.install import is_untested
from airflow_provider_rayllm.errors import ConfigError, RowError, describe
from airflow_provider_rayllm.tasks.conversations import content_text

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.renderers import BaseRenderer
    from vllm.renderers.chat_utils.types import ChatCompletionMessageParam
    from vllm.tokenizers import TokenizerLike

Loaded = TypeVar("Loaded")

_ANY_IMAGE_SIZE = (64, 64)
_latest: list[tuple[Any, Any]] = []

# vLLM logs a traceback for each conversation that a template refuses. Here that is the row's error.
for _name in ("vllm.renderers.hf", "vllm.renderers.mistral"):
    logging.getLogger(_name).addFilter(lambda record: not record.exc_info)


class NoChatTemplateError(RowError):
    """The model has no way to write a conversation."""


class Renderer:
    """Threads may share it."""

    def __init__(self, setup: EngineSetup, model: str, has_own_template: bool) -> None:
        from vllm.tokenizers.mistral import MistralTokenizer

        if token := setup.hub_token:
            os.environ["HF_TOKEN"] = token
        self._renderer = _once(setup, has_own_template, lambda: _load(setup, model, has_own_template))
        self._shortcut: tuple[Any, Callable[[list[Message]], str]] | None = None
        # The work is Python's, so threads gain nothing, and vLLM would copy the tokenizer for each.
        self._lock = threading.Lock()
        self.tokenizer: TokenizerLike = self._renderer.get_tokenizer()
        self.writes_ids = isinstance(self.tokenizer, MistralTokenizer)
        """Mistral's format has no text form, and its ids depend on each image's size."""
        for_text = self._renderer.default_cmpl_tok_params
        self.lowers_case: bool = for_text.do_lower_case
        self.adds_special_tokens: bool = for_text.add_special_tokens
        """To a text that is not a chat."""

    def chat(self, messages: list[Message], request: Request) -> str | list[int]:
        """What ``LLM.chat`` makes of the messages, with the request's template, arguments and images."""
        from vllm.renderers.hf import ChatTemplateResolutionError

        try:
            with self._lock:
                return self._render(messages, request)
        except ChatTemplateResolutionError:
            raise NoChatTemplateError from None
        except Exception as error:  # templates raise whatever they like
            if request.image_sources and not self._renderer.model_config.is_multimodal_model:
                raise RowError(
                    "The prompt has an image, but the model takes none. Use a vision model."
                ) from None
            raise RowError(f"The chat template refused the messages. {describe(error)}") from None

    def _render(self, messages: list[Message], request: Request) -> str | list[int]:
        """vLLM converts the messages and looks for the template anew each time, which doubles the work.

        Once it has passed plain text on unchanged, such messages go straight to the template that it found.
        """
        arguments = template_arguments(request) | {"tokenize": self.writes_ids}
        asked, renderer = (request.chat_template, arguments), self._renderer
        is_plain = "tools" not in arguments and all(map(_is_plain_text, messages))
        if is_plain and self._shortcut and self._shortcut[0] == asked:
            return self._shortcut[1](messages)
        from vllm.renderers import ChatParams, hf
        from vllm.tokenizers import cached_tokenizer_from_config

        sizes = iter([image.size for image in request.images])
        converted, prompt = renderer.render_messages(
            [cast("ChatCompletionMessageParam", _for_vllm(message, sizes)) for message in messages],
            ChatParams(chat_template=request.chat_template, chat_template_kwargs=arguments),
        )
        is_unchanged = is_plain and list(map(dict, converted)) == messages
        if is_unchanged and type(renderer) is hf.HfRenderer and not is_untested():
            config = renderer.model_config
            tokenizer = cached_tokenizer_from_config(config)
            found = hf.resolve_chat_template(tokenizer, request.chat_template, None, model_config=config)
            apply = functools.partial(tokenizer.apply_chat_template, chat_template=found, **arguments)
            self._shortcut = asked, apply
        # Some renderers give ids unasked, so that a row's text cannot hold their special tokens.
        return cast("str | list[int]", prompt.get("prompt_token_ids") or prompt.get("prompt", ""))


def _is_plain_text(message: Message) -> bool:
    return len(message) == 2 and message["role"] in ("system", "user") and isinstance(message["content"], str)


def template_arguments(request: Request) -> dict[str, Any]:
    arguments = {"add_generation_prompt": True, **(request.chat_template_kwargs or {})}
    arguments.pop("chat_template", None)  # a row can never supply a template of its own
    if arguments.get("continue_final_message"):
        arguments["add_generation_prompt"] = False
    if effort := arguments.get("reasoning_effort"):  # as on vLLM's server
        arguments.setdefault("enable_thinking", effort != "none")
    return arguments


def _once(setup: EngineSetup, variant: bool | None, load: Callable[[], Loaded]) -> Loaded:
    """Loading a tokenizer takes seconds, which the next job on a warm engine is spared."""
    key = (setup.settings, setup.fingerprint, setup.needs.pooling, setup.needs.max_images, variant)
    for known, loaded in _latest:
        if setup.fingerprint and known == key:
            return cast(Loaded, loaded)
    loaded = load()
    _latest[:] = [(key, loaded)]
    return loaded


def _load(setup: EngineSetup, model: str, has_own_template: bool) -> BaseRenderer[TokenizerLike]:
    from vllm.config import ObservabilityConfig, ParallelConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.renderers import renderer_from_config

    # The engine's own renderer processes the images.
    arguments: dict[str, Any] = {**engine_arguments(setup, model, None), "mm_processor_cache_gb": 0}
    if has_own_template:  # vLLM's other tokenizers have their format built in, and ignore a template
        arguments.setdefault("tokenizer_mode", "hf")
    try:
        model_config = AsyncEngineArgs(**arguments).create_model_config()
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ConfigError(f"vLLM refused the model or vllm_kwargs. {describe(error)}") from error
    # This is all that a renderer reads. A whole VllmConfig needs a device, and sets the process up for it.
    config = SimpleNamespace(
        model_config=model_config,
        parallel_config=ParallelConfig(),
        observability_config=ObservabilityConfig(),
    )
    renderer: BaseRenderer[TokenizerLike] = renderer_from_config(cast("VllmConfig", config))
    return renderer


def _for_vllm(message: Message, image_sizes: Iterator[tuple[int, int]]) -> Message:
    if "tool_calls" in message:
        message = copy.deepcopy(message)  # vLLM parses the arguments in place
    if "reasoning_content" in message:  # as on vLLM's server
        message = {"reasoning": message["reasoning_content"], **message}
    if not isinstance(message["content"], list):
        return message
    # vLLM gets a blank in place of each image, so that it never opens an address that a row names.
    parts = [
        {"type": "image_url", "image_url": {"url": _blank(next(image_sizes, _ANY_IMAGE_SIZE))}}
        if part["type"] == "image"
        else part
        for part in message["content"]
    ]
    return {**message, "content": parts}


@functools.lru_cache(maxsize=64)
def _blank(size: tuple[int, int]) -> str:
    from PIL import Image

    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


class TransformersRenderer(Renderer):
    """For the encoder engine, which never loads vLLM, and for a preview on a machine without it."""

    def __init__(self, setup: EngineSetup, model: str, has_own_template: bool) -> None:
        from transformers import AutoTokenizer

        arguments = engine_arguments(setup, model, None)
        load = functools.partial(
            AutoTokenizer.from_pretrained,
            arguments.get("tokenizer") or model,
            revision=arguments.get("tokenizer_revision", setup.revision),
            token=setup.access.secrets.hf_token,
            trust_remote_code=arguments.get("trust_remote_code", False),
        )
        self.tokenizer = self._transformers = _once(setup, None, load)
        self.writes_ids, self.adds_special_tokens = False, True
        self.lowers_case = bool(setup.encoder and setup.encoder.lowers_case)

    def chat(self, messages: list[Message], request: Request) -> str:
        if not (request.chat_template or self._transformers.chat_template):
            raise NoChatTemplateError
        arguments = template_arguments(request) | {"chat_template": request.chat_template, "tokenize": False}
        plain = [{**message, "content": content_text(message)} for message in messages]
        try:
            return str(self._transformers.apply_chat_template(plain, **arguments))
        except Exception as error:
            raise RowError(f"The chat template refused the messages. {describe(error)}") from None
