"""The tokenize stage: a request becomes the token ids that vLLM's own chat call would make."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from airflow_provider_rayllm.engines.protocol import Message, PairIds, Request, TokenIds
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.spec.prompts import MultimodalConfig, RawPromptConfig, SharedPrefixConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.answer_start import NO_THINKING, AnswerStart
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from airflow_provider_rayllm.tasks.renderer import NoChatTemplateError, Renderer, template_arguments
from airflow_provider_rayllm.tasks.rulers import CountingRuler, Ruler, TokenRuler
from airflow_provider_rayllm.tasks.truncation import RowTexts, may_cut_the_end, span_beside
from airflow_provider_rayllm.tasks.word_cache import WordCache

TOOLS_ARE_HIDDEN = (
    "The model's chat template has no place for tools, so the model does not see them. Use a model that "
    "calls tools, or give a chat_template that writes them."
)
INPUT_IS_CUT = (
    "truncate_prompts has cut the text of some rows to fit a context of {} tokens, so the model did not read "
    "all of it. The summary counts them in rows_input_cut. To have it all read, split long texts into "
    "several rows, or use a longer context."
)
_PROBE, _PROBE_ANSWER = "rayllm probe", "rayllm answer"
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

    def __init__(self, renderer: Renderer, spec: Step, model_name: str, default_prompt: str = "") -> None:
        """Raises `ConfigError` for a chat template or labels that cannot serve the job."""
        self._default_prompt = default_prompt
        self._renderer, self._spec, self._model = renderer, spec, model_name
        self._generates, self._warm_up = not task_of(spec).pooling, PromptBuilder(spec).warm_up()
        self.needs_image_sizes = renderer.writes_ids
        self._can_chat = True
        try:
            self._probe(_PROBE)
        except RowError as error:
            self._can_chat = not isinstance(error, NoChatTemplateError)
        self._check_the_template()
        self._starts = lru_cache(maxsize=256)(self._find_the_starts)  # a row function's calls bring their own
        if labels := self._labels_of(self._warm_up):
            self._starts(labels)

    def _labels_of(self, request: Request) -> tuple[str, ...]:
        return request.options.labels if self._generates else ()

    def _find_the_starts(self, labels: tuple[str, ...]) -> tuple[AnswerStart, AnswerStart]:
        """After a text, and in a chat."""
        after_text = AnswerStart.after(
            PromptBuilder(self._spec).words[-1] or "\n", "", labels, self._plain_ids
        )
        return after_text, self._start_in_a_chat(labels) if self._can_chat else after_text

    def prepare(self) -> None:
        """Does now what the first rows would have to wait for."""
        self._ids([_PROBE], is_chat=False)

    def _probe(self, content: Any, *later: Message, **arguments: Any) -> str | list[int]:
        system = self._spec.prompt_texts.get("system_prompt")
        messages = [{"role": "system", "content": system}] if system else []
        arguments = {
            **(self._warm_up.chat_template_kwargs or {}),
            "continue_final_message": False,
            **arguments,
        }
        request = replace(self._warm_up, chat_template_kwargs=arguments)
        return self._renderer.chat([*messages, {"role": "user", "content": content}, *later], request)

    def _start_in_a_chat(self, labels: tuple[str, ...]) -> AnswerStart:
        def ending(*later: Message) -> str:
            chat = self._probe(_PROBE, *later, **NO_THINKING, add_generation_prompt=not later)
            text = chat if isinstance(chat, str) else self._decode(chat)
            return text.rpartition(_PROBE)[2]

        prompt = answered = ""
        if not self._renderer.writes_ids:  # Mistral's format encodes an answer alone
            with suppress(RowError):  # not every template takes a chat that ends in an answer
                prompt = ending()
                answered = ending({"role": "assistant", "content": _PROBE_ANSWER})
        return AnswerStart.after(prompt, answered.rpartition(_PROBE_ANSWER)[0], labels, self._plain_ids)

    def _start_after(self, request: Request, is_chat: bool) -> AnswerStart:
        opens_a_turn = is_chat and template_arguments(request)["add_generation_prompt"]
        try:
            return self._starts(request.options.labels)[bool(opens_a_turn)]
        except ConfigError as error:
            raise RowError(str(error)) from None

    def reads_labels_plainly(self) -> bool:
        """Whether each label, encoded alone, follows the prompt as any other job would send it."""
        _, is_chat = self._prompt_of(self._warm_up)
        start = self._start_after(self._warm_up, is_chat)
        if start.opening or start.labels != tuple(
            tuple(self._plain_ids(one)) for one in self._warm_up.options.labels
        ):
            return False
        return not is_chat or self._probe(_PROBE) == self._probe(_PROBE, **NO_THINKING) != self._probe(
            "other"
        )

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
        starts: dict[int, AnswerStart] = {}
        for index, request in enumerate(requests):
            try:
                prompt, is_chat = self._prompt_of(request)
                if self._labels_of(request):
                    starts[index] = self._start_after(request, is_chat)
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
            if isinstance(ids, RowError):
                continue
            start = starts.get(index)
            try:
                if max_model_len:
                    ids = self._fit(requests[index], ids, max_model_len, len(start.space) if start else 0)
                if start:
                    ids = _with_notes(ids)
                    ids.labels = start.labels
                results[index] = ids
            except RowError as error:
                results[index] = error
        return [results[index] for index in range(len(requests))]

    def text_of(self, request: Request, ids: list[int]) -> str:
        """What the ids stand for. Decoding can alter spaces and case, so it is the last resort."""
        prompt, is_chat = self._prompt_of(request)
        if is_chat and isinstance(prompt, str) and self._spec.truncate_prompts is None:
            return prompt
        return self._decode(ids)

    def _decode(self, ids: list[int]) -> str:
        return str(self._renderer.tokenizer.decode(ids, skip_special_tokens=False))

    def ruler(self) -> Ruler:
        if self._backend:
            return TokenRuler(self._backend.to_str(), self._renderer.lowers_case)
        lowers = self._renderer.lowers_case
        return CountingRuler(lambda text: len(self._plain_ids(text.lower() if lowers else text)))

    def _plain_ids(self, text: str) -> list[int]:
        return list(self._renderer.tokenizer.encode(text, add_special_tokens=False))

    def _prompt_of(self, request: Request, last_text: str | None = None) -> Prompt:
        """``last_text`` takes the place of the request's text, or of its last message."""
        if request.query is not None:
            if request.text is None:
                raise RowError("The input is a conversation, but a query is scored against plain text.")
            return (
                self._default_prompt + request.query,
                request.text if last_text is None else last_text or " ",
            ), False
        messages = request.messages or [{"role": "user", "content": request.text}]
        has_only_a_prefix = isinstance(self._spec.prompt_config, SharedPrefixConfig) and len(messages) == 1
        if last_text is not None:  # Mistral's format refuses an empty message
            content = last_text or ("\0" if self._renderer.writes_ids else "")
            messages = [*messages[:-1], {**messages[-1], "content": content}]
        is_optional = request.chat_if_possible or (
            has_only_a_prefix and isinstance(messages[0]["content"], str)
        )
        if not (self._can_chat if is_optional else request.messages is not None):
            opening = self._start_after(request, False).opening if self._labels_of(request) else ""
            return self._default_prompt + messages[-1]["content"] + opening, False
        if not self._can_chat:
            raise self._no_template()
        if not self._labels_of(request):
            return self._renderer.chat(messages, request), True
        request = replace(request, chat_template_kwargs=(request.chat_template_kwargs or {}) | NO_THINKING)
        chat, opening = self._renderer.chat(messages, request), self._start_after(request, True).opening
        return (chat + opening if isinstance(chat, str) else chat + self._plain_ids(opening)), True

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
        if adds and self._words is not None and (by_words := self._words.encode(texts)):
            batch = by_words
        elif self._backend:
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

    @cached_property
    def _words(self) -> WordCache | None:
        return WordCache.of(self._backend) if self._backend else None

    def save(self, file: str) -> bool:
        """For the `tokenizers` package. ``False`` for a tokenizer of another kind."""
        if self._backend:
            self._backend.save(file, pretty=False)
        return bool(self._backend)

    def _fit(self, request: Request, ids: list[int], max_model_len: int, before_the_answer: int) -> list[int]:
        generates, side = self._generates, self._spec.truncate_prompts
        if not ids:
            raise RowError("The prompt has no tokens.")
        if side is None:
            if len(ids) + before_the_answer + generates > max_model_len:
                raise RowError(
                    f"The prompt is too long: {len(ids)} tokens, and max_model_len is {max_model_len}. "
                    "Shorten it, raise max_model_len in vllm_kwargs, or set truncate_prompts."
                )
            return ids
        for_the_answer = (
            min(request.sampling.max_tokens or max_model_len, max_model_len // 2) if generates else 0
        )
        room = max_model_len - before_the_answer - for_the_answer
        if len(ids) <= room:
            return ids
        if request.image_sources or not (shorter := self._cut(request, ids, room, side)):
            raise RowError(
                f"The prompt is too long: {len(ids)} tokens, and cutting the row's text does not make it fit "
                f"max_model_len, {max_model_len}. Raise that, or lower max_tokens."
            )
        shorter = _with_notes(shorter)
        shorter.is_cut = True
        return shorter

    def _cut(self, request: Request, ids: list[int], room: int, side: str) -> list[int] | None:
        def ids_with(last_text: str) -> list[int]:
            prompt, is_chat = self._prompt_of(request, last_text)
            return prompt if isinstance(prompt, list) else self._ids([prompt], is_chat)[0]

        # Only the last message is cut: without the template around it, the model would not answer.
        (start, stop), excess = span_beside(ids, ids_with("")), len(ids) - room
        if excess >= stop - start:
            return None
        if may_cut_the_end(request.pieces, side, stop - start - excess):
            cut = start if side == "left" else stop - excess
            del ids[cut : cut + excess]
            return ids
        # As text, since one token can hold the row's last character and the template's first.
        texts = RowTexts(request.pieces, side, self._token_starts)
        while text := texts.without(excess):
            if len(ids := ids_with(text)) <= room:
                return ids
            excess += len(ids) - room
        return None

    def _token_starts(self, text: str) -> list[int]:
        if self._backend:
            return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]
        count = len(self._plain_ids(text))
        return [number * len(text) // count for number in range(count)]


def _with_notes(ids: list[int]) -> TokenIds:
    return ids if isinstance(ids, TokenIds) else TokenIds(ids)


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
