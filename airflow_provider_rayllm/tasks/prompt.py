"""The prompt stage: a row becomes a request. It needs no model."""

import json
import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from airflow_provider_rayllm.engines.protocol import NO_OPTIONS, Message, Request
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.io.openai.requests import is_request, split_request
from airflow_provider_rayllm.spec.prompts import MultimodalConfig, RawPromptConfig, SharedPrefixConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.spec.template import Template, root_of
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.contract import Asked, Row
from airflow_provider_rayllm.tasks.conversations import (
    content_text,
    is_conversation,
    parts_in_text,
    read_messages,
    without_padding,
)
from airflow_provider_rayllm.tasks.options import NO_ROOM, has_room_for_calls
from airflow_provider_rayllm.tasks.placeholders import Placeholders
from airflow_provider_rayllm.tasks.request_keys import RequestKeys

# Stands for the images while the template is filled in. No cell can hold it.
_IMAGE_MARK = uuid.uuid4().hex
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*(\[\s*\{.{0,200}?["'](role|from)|\{.{0,400}?["']messages)["']\s*:""", re.S
)


class PromptBuilder:
    def __init__(
        self,
        spec: Step,
        answer_columns: Collection[str] | None = None,
        input_columns: Sequence[str] | None = None,
        input_folder: str = "",
    ) -> None:
        """Without ``input_columns``, the input is taken to have those that the settings name."""
        self._spec, self._config = spec, spec.prompt_config
        available = _named_columns(spec) if input_columns is None else input_columns
        self._placeholders = Placeholders(spec, available)
        self.keys = RequestKeys(spec, available, has_room_for_calls(spec, answer_columns), input_folder)
        self.columns = self.keys.columns
        """What `build` reads of a row."""
        self.warnings: set[str] = set()
        """About the rows so far."""
        self._is_bare = spec.prompt_template == "{input}"
        self._images = self._config if isinstance(self._config, MultimodalConfig) else None
        self._takes_template = spec.prompt_template != ("{image}" if self._images else "{input}")
        self._task, self._answer_columns = task_of(spec), answer_columns
        self._chat_template: str | None = getattr(self._config, "chat_template", None)
        self._chat_arguments: dict[str, Any] = getattr(self._config, "chat_template_kwargs", {})
        if self._task.pooling:  # as on vLLM's server
            self._chat_arguments = {"add_generation_prompt": False} | self._chat_arguments
        self._chats_by_default = self._config is None and not self._task.pooling
        texts = spec.prompt_texts
        self._prefix = self._placeholders.with_variables(texts.get("prefix", ""))
        self._system_prompt = texts.get("system_prompt") and self._placeholders.with_variables(
            texts["system_prompt"]
        )

    def build(
        self,
        row: Mapping[str, Any],
        name: str,
        is_from_arrow: bool = True,
        key: bytes | None = None,
        max_tokens: int | None = None,
    ) -> Asked:
        """``name`` and ``max_tokens`` are as in `Row`. ``key`` is the row's among `keys`."""
        if self._task.builds_its_prompts:
            return Row({column: row[column] for column in self.columns}, name, {}, max_tokens=max_tokens)
        spec, value, kind = self._spec, self._input_of(row), None
        overrides: dict[str, Any] = {}
        chat_arguments: dict[str, Any] = {}
        is_padded = is_from_arrow and not isinstance(row.get(spec.input_column), str)
        if self._is_batch_line(value):
            kind, value, overrides, chat_arguments = split_request(
                without_padding(value, is_padded), self._task.openai_prompts, row.get("url")
            )
        if spec.sampling_column:
            overrides |= _overrides_in(row.get(spec.sampling_column), is_from_arrow)
        request = self._task.request(Row(row, name, overrides, self._answer_columns))
        if max_tokens and max_tokens > (request.sampling.max_tokens or max_tokens):
            request.sampling = request.sampling.model_copy(update={"max_tokens": max_tokens})
        if request.options.may_call and not has_room_for_calls(spec, self._answer_columns):
            self.warnings.add(f"The output has no column for tool calls, so they stay in the text. {NO_ROOM}")
        request.chat_template = self._chat_template
        if request.options is not NO_OPTIONS:
            chat_arguments |= request.options.template_arguments
        request.chat_template_kwargs = self._chat_arguments | chat_arguments or None
        request.adapter_name, request.key = self._adapter_name(row), key

        if kind == "input" and isinstance(value, list):
            if len(value) > 1:
                texts = [self._prefix + self._render(one, row) for one in value]
                return Row(
                    row, name, overrides, requests=[replace(request, text=one, key=None) for one in texts]
                )
            (value,) = value
        if kind == "messages" or self._is_conversation(value):
            self._set_conversation(request, value if kind else without_padding(value, is_padded), row)
        elif self._images:
            content = self._with_images(request, self._images, self._render(value, row), row)
            request.messages = self._with_system_prompt([{"role": "user", "content": content}])
        else:
            text = self._prefix + self._render(value, row)
            if kind is not None or self._config is None or isinstance(self._config, RawPromptConfig):
                request.text = text
                request.chat_if_possible = kind is None and self._chats_by_default
                if self._system_prompt:
                    self.warnings.add(
                        "A batch line without messages is sent as it is, with no system_prompt."
                    )
            else:
                request.messages = self._with_system_prompt([{"role": "user", "content": text}])
        return request

    def warm_up(self) -> Request:
        """A request of the job's kind that needs no row, for an engine to check at its start."""
        request, config = self._task.request(Row({}, "", {})), self._config
        request.chat_template = self._chat_template
        request.chat_template_kwargs = self._chat_arguments | request.options.template_arguments
        if self._task.pooling or config is None or isinstance(config, RawPromptConfig | SharedPrefixConfig):
            request.text = "Hello"
            request.chat_if_possible = not (self._task.pooling or isinstance(config, RawPromptConfig))
        else:
            request.messages = [{"role": "user", "content": "Hello"}]
        return request

    def _input_of(self, row: Mapping[str, Any]) -> Any:
        column = self._spec.input_column
        value = row.get(column)
        if isinstance(value, str) and self._spec.input_is_json:
            try:
                return json.loads(value)
            except ValueError as error:
                raise RowError(
                    f"input_is_json is set, but the column {column!r} is not JSON: {error}."
                ) from None
        if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
            self._warn_of_messages_as_text()
        return value

    def _warn_of_messages_as_text(self) -> None:
        self.warnings.add(
            f"The column {self._spec.input_column!r} holds text that looks like messages in JSON, and it is "
            "sent as text. To read it as a conversation, set input_is_json=True."
        )

    def _is_batch_line(self, value: Any) -> bool:
        if isinstance(value, str) or not (isinstance(value, Mapping) and is_request(value)):
            return False
        # A template may also show a struct that merely has a field named prompt or input.
        is_surely_one = value.get("model") is not None or is_conversation(value.get("messages"))
        return not self._takes_template or (is_surely_one and self._placeholders.shows_the_whole_input)

    def _is_conversation(self, value: Any) -> bool:
        return isinstance(value, list) and (self._is_bare or is_conversation(value))

    def _adapter_name(self, row: Mapping[str, Any]) -> str | None:
        lora = self._spec.lora_config
        if lora is None:
            return None
        cell = row.get(lora.column) if lora.column else None
        return str(cell) if cell not in (None, "") else "" if lora.path else None

    def _render(self, value: Any, row: Mapping[str, Any]) -> str:
        if self._is_bare and isinstance(value, str) and value.strip():
            return value

        def text_of(name: str) -> str:
            return _IMAGE_MARK if name == "image" and self._images else placeholders.text_of(name, row, value)

        placeholders = self._placeholders
        text = placeholders.template.render(text_of)
        if self._is_bare and not isinstance(value, str | bytes):
            raise RowError(
                f"The column {self._spec.input_column!r} holds {type(value).__name__}, not text or a list of "
                "messages. To use such values, put {input} in a template."
            )
        if not text.strip():
            raise RowError("The prompt is empty.")
        return text

    def _with_images(
        self, request: Request, config: MultimodalConfig, text: str, row: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        column = config.image_column or self._spec.input_column
        cell = row.get(column)
        sources = cell if isinstance(cell, list) else [cell]
        if not sources or any(source is None or source in ("", b"") for source in sources):
            raise RowError(f"The column {column!r} holds no image.")
        parts: list[dict[str, Any]] = []
        for index, piece in enumerate(text.split(_IMAGE_MARK)):
            if index:
                parts += [{"type": "image"} for _ in sources]
                request.image_sources += sources
            if piece:
                parts.append({"type": "text", "text": piece})
        return parts

    def _set_conversation(self, request: Request, value: Any, row: Mapping[str, Any]) -> None:
        if isinstance(self._config, RawPromptConfig):
            raise RowError("The input is a conversation, which RawPromptConfig cannot send. Use ChatConfig.")
        for item in value if isinstance(value, list) else ():
            if isinstance(item, dict) and (parts := parts_in_text(item.get("content"))):
                if self._spec.input_is_json:
                    item["content"] = parts
                else:
                    self._warn_of_messages_as_text()
        messages = read_messages(value, request.image_sources)
        users = [message for message in messages if message["role"] == "user"]
        are_plain = users and all(isinstance(message["content"], str) for message in users)
        if (self._takes_template or self._prefix) and not are_plain:
            raise RowError("The template and the prefix need user messages of plain text.")
        if self._images:
            self._check_the_image_column(self._images, row)
        if self._takes_template:
            text = self._render(users[-1]["content"], row)
            users[-1]["content"] = (
                self._with_images(request, self._images, text, row) if self._images else text
            )
        if self._prefix:
            users[0]["content"] = self._prefix + users[0]["content"]
        request.messages = self._with_system_prompt(messages)

    def _check_the_image_column(self, config: MultimodalConfig, row: Mapping[str, Any]) -> None:
        if self._takes_template and config.image_column is None:
            raise RowError(
                "The input is a conversation, so {image} needs image_column. Or drop the template."
            )
        if not self._takes_template and config.image_column and row.get(config.image_column):
            raise RowError("The conversation has no place for image_column. Use the template {image}{input}.")

    def _with_system_prompt(self, messages: list[Message]) -> list[Message]:
        if self._system_prompt is None or messages[0]["role"] in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self._system_prompt}, *messages]


def check_prompt(spec: Step) -> None:
    """Raises `ConfigError` for what shows without the input and the model."""
    template = getattr(spec.prompt_config, "chat_template", None)
    # A plain word may name one of a tokenizer's several templates, which only our own engines can check.
    is_a_name = template and template.isidentifier() and not spec.endpoint
    if template and not (is_a_name or re.search(r"\{[{%].*\bmessages\b", template, re.S)):
        raise ConfigError(
            f"chat_template takes Jinja text that writes the messages, and {template!r:.200} does not, so it "
            "would be the whole prompt. For a file, give its content: Path(...).read_text()."
        )
    Placeholders(spec, _named_columns(spec)).with_variables(spec.prompt_template)
    PromptBuilder(spec)


def _named_columns(spec: Step) -> list[str]:
    roots = (root_of(name) for name in Template(spec.prompt_template).names if name != root_of(name))
    return [*spec.needed_columns, *(root for root in roots if root not in ("input", *spec.template_vars))]


def _overrides_in(cell: Any, is_from_arrow: bool) -> dict[str, Any]:
    """A struct, a map or JSON text. A null field keeps the job's value."""
    try:
        mapping = json.loads(cell) if isinstance(cell, str) and cell.strip() else cell or {}
        return dict(without_padding(dict(mapping), is_from_arrow and not isinstance(cell, str)))
    except (ValueError, TypeError):
        raise RowError('The sampling column must hold a mapping, such as {"max_tokens": 64}.') from None


def preview_text(request: Request) -> str:
    """The text before the chat template. A conversation has one paragraph for each message."""
    if request.messages is None:
        return request.text or ""
    turns = [message for message in request.messages if message["role"] != "system"]
    if len(turns) == 1:
        return content_text(turns[0])
    return "\n\n".join(f"{message['role']}: {content_text(message)}" for message in request.messages)
