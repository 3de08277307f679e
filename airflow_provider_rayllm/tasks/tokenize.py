"""The tokenize stage: a request becomes the token ids that vLLM's own chat call would make."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from airflow_provider_rayllm.engines.protocol import PairIds, Request
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.spec.prompts import MultimodalConfig, RawPromptConfig, SharedPrefixConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from airflow_provider_rayllm.tasks.renderer import NoChatTemplateError, Renderer

TOOLS_ARE_HIDDEN = (
    "The model's chat template has no place for tools, so the model does not see them. Use a model that "
    "calls tools, or give a chat_template that writes them."
)
_PROBE = "rayllm probe"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}},
    },
}
# A tokenizer keeps the first 10,000 words that it meets and no others, which is few for a large input.
_CACHED_WORDS = 50_000

Text = str | tuple[str, str]
Prompt = tuple[Text | list[int], bool]
"""What the model is to read, and whether a chat template wrote it."""


class PromptTokenizer:
    """Threads may share it."""

    def __init__(self, renderer: Renderer, spec: Step, model_name: str) -> None:
        """Raises `ConfigError` for a chat template that cannot serve the job."""
        self._renderer, self._spec, self._model = renderer, spec, model_name
        self._generates, self._warm_up = not task_of(spec).pooling, PromptBuilder(spec).warm_up()
        self.needs_image_sizes = renderer.writes_ids
        self._can_chat = True
        try:
            self._probe(_PROBE)
        except RowError as error:
            self._can_chat = not isinstance(error, NoChatTemplateError)
        self._check_the_template()

    def prepare(self) -> None:
        """Does now what the first rows would have to wait for."""
        self._ids([_PROBE], is_chat=False)

    def _probe(self, content: Any, **arguments: Any) -> str | list[int]:
        system = self._spec.prompt_texts.get("system_prompt")
        messages = [{"role": "system", "content": system}] if system else []
        arguments = {
            **(self._warm_up.chat_template_kwargs or {}),
            "continue_final_message": False,
            **arguments,
        }
        request = replace(self._warm_up, chat_template_kwargs=arguments)
        return self._renderer.chat([*messages, {"role": "user", "content": content}], request)

    def _check_the_template(self) -> None:
        config = self._spec.prompt_config
        if config is None or isinstance(config, RawPromptConfig):
            return
        if not self._can_chat:
            if config.type == "shared_prefix" and config.system_prompt is None:
                return
            raise ConfigError(str(self._no_template()))
        try:
            rendered = self._probe(_PROBE)
            if config.chat_template and (rendered == self._probe("other") or self._ignores_templates()):
                raise ConfigError(
                    f"chat_template has no effect, or leaves out the message: {config.chat_template!r:.80}. "
                    "Give Jinja text that writes the messages, for a model that has a tokenizer.json."
                )
        except RowError as error:
            raise ConfigError(str(error)) from None
        if isinstance(config, MultimodalConfig):
            try:
                self._probe([{"type": "image"}, {"type": "text", "text": _PROBE}])
            except RowError as error:
                raise ConfigError(
                    f"The chat template of {self._model} has no place for images. Use a vision model, "
                    f"or give a chat_template that has. {error}"
                ) from None

    def _ignores_templates(self) -> bool:
        request = replace(self._warm_up, chat_template=_PROBE, chat_template_kwargs=None)
        return self._renderer.chat([{"role": "user", "content": "Hello"}], request) != _PROBE

    def shows_tools(self) -> bool:
        try:
            return self._probe(_PROBE, tools=[_PROBE_TOOL]) != self._probe(_PROBE, tools=None)
        except RowError as error:  # any other refusal is a row's error, which says enough
            return not isinstance(error, NoChatTemplateError)

    def _no_template(self) -> RowError:
        return RowError(f"{self._model} has no chat template. Use RawPromptConfig, or give chat_template.")

    def encode(
        self, requests: Sequence[Request], max_model_len: int | None = None
    ) -> list[list[int] | RowError]:
        """Each request's ids, or why it has none. Lengths are checked only given ``max_model_len``."""
        results: dict[int, list[int] | RowError] = {}
        texts: dict[bool, dict[int, Text]] = {True: {}, False: {}}
        for index, request in enumerate(requests):
            try:
                prompt, is_chat = self._prompt_of(request)
                if isinstance(prompt, list):
                    results[index] = prompt
                else:
                    (prompt if isinstance(prompt, str) else "".join(prompt)).encode()
                    texts[is_chat][index] = prompt
            except UnicodeEncodeError:
                results[index] = RowError("The prompt is not valid Unicode: it has half of a surrogate pair.")
            except RowError as error:
                results[index] = error
        for is_chat, batch in texts.items():
            results.update(zip(batch, self._ids(list(batch.values()), is_chat), strict=True))
        for index, ids in results.items():
            try:
                if max_model_len and not isinstance(ids, RowError):
                    results[index] = self._fit(requests[index], ids, max_model_len)
            except RowError as error:
                results[index] = error
        return [results[index] for index in range(len(requests))]

    def text_of(self, request: Request, ids: list[int]) -> str:
        """What the ids stand for. Decoding can alter spaces and case, so it is the last resort."""
        prompt, is_chat = self._prompt_of(request)
        if is_chat and isinstance(prompt, str) and self._spec.truncate_prompts is None:
            return prompt
        return str(self._renderer.tokenizer.decode(ids, skip_special_tokens=False))

    def _prompt_of(self, request: Request, without_input: bool = False) -> Prompt:
        if request.query is not None:
            if request.text is None:
                raise RowError("The input is a conversation, but a query is scored against plain text.")
            return (request.query, " " if without_input else request.text), False
        messages = request.messages or [{"role": "user", "content": request.text}]
        has_only_a_prefix = isinstance(self._spec.prompt_config, SharedPrefixConfig) and len(messages) == 1
        if without_input:  # Mistral's format refuses an empty message
            messages = [
                *messages[:-1],
                {**messages[-1], "content": "\0" if self._renderer.writes_ids else ""},
            ]
        is_optional = request.chat_if_possible or (
            has_only_a_prefix and isinstance(messages[0]["content"], str)
        )
        if not (self._can_chat if is_optional else request.messages is not None):
            return messages[-1]["content"], False
        if not self._can_chat:
            raise self._no_template()
        return self._renderer.chat(messages, request), True

    def _ids(self, texts: Sequence[Text], is_chat: bool) -> list[list[int]]:
        if not texts:
            return []
        renderer = self._renderer
        adds = renderer.adds_special_tokens and not is_chat  # a chat template writes its own
        if renderer.lowers_case:
            texts = [
                one.lower() if isinstance(one, str) else (one[0].lower(), one[1].lower()) for one in texts
            ]
        inputs = getattr(renderer.tokenizer, "model_input_names", ())
        is_typed = isinstance(texts[0], tuple) and "token_type_ids" in inputs
        if self._backend:
            found = self._backend.encode_batch_fast(texts, add_special_tokens=adds)
            batch = [_pair(one.ids, one.type_ids) if is_typed else one.ids for one in found]
        else:
            parts = ((text, None) if isinstance(text, str) else text for text in texts)
            found = [renderer.tokenizer(first, second, add_special_tokens=adds) for first, second in parts]
            batch = [
                _pair(one["input_ids"], one["token_type_ids"]) if is_typed else list(one["input_ids"])
                for one in found
            ]
        if not adds:
            return batch
        twice = [renderer.tokenizer.bos_token_id] * 2  # the text had one already
        return [ids[1:] if ids[:2] == twice else ids for ids in batch]

    @cached_property
    def _backend(self) -> Any:
        backend = _rust_part_of(self._renderer.tokenizer)
        if forget := backend and getattr(backend.model, "_clear_cache", None):
            forget()  # the words of the job before
        return backend

    def save(self, file: str) -> bool:
        """For the `tokenizers` package. ``False`` for a tokenizer of another kind."""
        if self._backend:
            self._backend.save(file, pretty=False)
        return bool(self._backend)

    def _fit(self, request: Request, ids: list[int], max_model_len: int) -> list[int]:
        generates, side = self._generates, self._spec.truncate_prompts
        if not ids:
            raise RowError("The prompt has no tokens.")
        if side is None:
            if len(ids) + generates > max_model_len:
                raise RowError(
                    f"The prompt is too long: {len(ids)} tokens, and max_model_len is {max_model_len}. "
                    "Shorten it, raise max_model_len in vllm_kwargs, or set truncate_prompts."
                )
            return ids
        for_the_answer = (
            min(request.sampling.max_tokens or max_model_len, max_model_len // 2) if generates else 0
        )
        excess = len(ids) + for_the_answer - max_model_len
        if excess <= 0:
            return ids
        # Only the last message is cut: without the template around it, the model would not answer.
        empty, is_chat = self._prompt_of(request, without_input=True)
        frame = empty if isinstance(empty, list) else self._ids([empty], is_chat)[0]
        start = _equal_length(ids, frame)
        stop = len(ids) - _equal_length(ids[::-1], frame[start:][::-1])
        if request.image_sources or excess >= stop - start:
            raise RowError(
                f"The prompt is too long: {len(ids)} tokens, and cutting its last text does not make it fit "
                f"max_model_len, {max_model_len}. Raise that, or lower max_tokens."
            )
        cut = start if side == "left" else stop - excess
        del ids[cut : cut + excess]
        return ids


def _pair(ids: list[int], token_types: list[int]) -> PairIds:
    pair = PairIds(ids)
    pair.second_at = token_types.count(0)
    return pair


@lru_cache(maxsize=1)  # a copy takes up to a second, so a warm engine keeps it
def _rust_part_of(tokenizer: Any) -> Any:
    """The Rust part of vLLM's tokenizer, if the class adds nothing to it. Alone, it is twice as fast.

    Threads can share it, since nothing changes its settings again.
    """
    wrappers = ("vllm.tokenizers.hf", "transformers.tokenization_utils")
    own = (vars(kind) for kind in type(tokenizer).__mro__ if not kind.__module__.startswith(wrappers))
    if any({"__call__", "_encode_plus", "_batch_encode_plus"} & names.keys() for names in own):
        return None
    backend: Any = copy.deepcopy(getattr(tokenizer, "backend_tokenizer", None))
    if not hasattr(backend, "encode_batch_fast"):
        return None
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    if resize := getattr(backend.model, "_resize_cache", None):
        resize(_CACHED_WORDS)
    return backend


def _equal_length(one: list[int], other: list[int]) -> int:
    unequal = (index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(unequal, min(len(one), len(other)))
