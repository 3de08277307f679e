"""The key of a row's request, by which equal ones are paid for once: within a run, and in later ones."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from json.encoder import encode_basestring_ascii
from typing import Any

from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.keys import content_key, short_hash
from airflow_provider_rayllm.io.openai.response_results import asks_for_a_response
from airflow_provider_rayllm.spec.prompts import MultimodalConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.conversations import is_conversation, parts_in_text, without_padding
from airflow_provider_rayllm.tasks.placeholders import Placeholders

_ABSOLUTE = re.compile(r"/|data:|\w+://")
_TEXT = frozenset([str])


class RequestKeys:
    """A key is a hash of the cells that a request is made from, and of what else gives them their meaning."""

    def __init__(
        self,
        spec: Step,
        available: Sequence[str],
        has_room_for_calls: bool = True,
        input_folder: str = "",
    ) -> None:
        self._spec, self._has_room_for_calls = spec, has_room_for_calls
        self._placeholders = placeholders = Placeholders(spec, available)
        urls = ["url"] if "url" in available else []  # they tell the kinds of batch line apart
        self.columns = list(dict.fromkeys([*placeholders.columns, *urls]))
        self._whole = placeholders.columns if spec.row_function else spec.needed_columns
        paths = {name: path for name, path in placeholders.paths.items() if path[0] in placeholders.columns}
        by_text = [name for name, (column, *fields) in paths.items() if fields or column not in self._whole]
        self._fields = [] if spec.row_function else by_text
        has_a_template = spec.prompt_template != "{input}"
        self._shown = {column for column, *fields in paths.values() if has_a_template and not fields}
        media = spec.media_config  # a recording counts as an image does
        own_column = media.image_column if isinstance(media, MultimodalConfig) else None
        self._media_column = media and (own_column or spec.input_column)
        self._shows_the_path = has_a_template and any(
            paths[name][0] == "path" for name in paths.keys() - {"image"}
        )
        self._shown.discard(self._media_column or "")
        self._media_folders = (media and media.allowed_folders) or input_folder
        self._is_plain = not (self._media_column or spec.input_is_json)
        self._texts = {} if spec.row_function else self._only_shown(paths)
        names = (encode_basestring_ascii(name).replace("%", "%%") for name in self._whole)
        self._as_json = "{" + ", ".join(f"{name}: %s" for name in names) + "}"

    def _only_shown(self, paths: dict[str, tuple[str, ...]]) -> dict[str, str]:
        """The columns that reach a request only as text in the template, each with its placeholder."""
        spec, lora = self._spec, self._spec.lora_config
        others = (self._media_column, spec.query_column, spec.sampling_column, lora and lora.column)
        return {
            column: name
            for name, (column, *fields) in paths.items()
            if not fields and column in self._whole and column not in others
        }

    def of(self, cells: Mapping[str, Any], is_from_arrow: bool) -> bytes:
        return self.with_former(cells, is_from_arrow)[0]

    def of_a_file(self, cells: Mapping[str, Any], content: str) -> bytes:
        """For a row that stands for a file. A name that is only used to load it does not count."""
        if self.named_media(cells) == [cells.get("path")] and not self._shows_the_path:
            cells = {**cells, "path": content}
        return content_key({"(row)": self.of(cells, True), "(file)": content})

    def with_former(self, cells: Mapping[str, Any], is_from_arrow: bool) -> tuple[bytes, bytes | None]:
        """The key, and the one that release 7d99990 stored if that is another.

        That went by a cell's type, and by an image's name. The key of a row with `named_media` finds no
        answer until `shard_keys` has completed it.
        """
        if self._is_plain and not self._fields:
            try:  # `content_key` for cells of text, in a fifth of its time
                text = self._as_json % tuple([encode_basestring_ascii(cells[name]) for name in self._whole])
                return short_hash(text.encode()), None
            except TypeError:
                pass
        asked = self._asked(cells)
        if self._is_plain and _TEXT.issuperset(map(type, asked.values())):
            return content_key(asked), None
        asked |= {
            name: one for name, one in self._placeholders.respelled(cells).items() if name in self._whole
        }
        key = former = self._key(asked, cells, is_from_arrow)
        if texts := self._as_texts(asked):
            key = self._key(asked | texts, cells, is_from_arrow)
        if self.named_media(cells):
            key = content_key({"(without versions)": key})
        return key, None if key == former else former

    def named_media(self, cells: Mapping[str, Any]) -> list[str]:
        """Paths and addresses. What a row function makes of its cells is not known."""
        if self._spec.row_function:
            return []
        the_input, is_json = cells[self._spec.input_column], self._spec.input_is_json
        if is_json and isinstance(the_input, str):
            the_input = _parsed(the_input)
        sources = [self._media_column and cells[self._media_column], *_images_in(the_input, is_json)]
        names = (name.strip() for name in _names_of(sources))
        return [name for name in names if name and name[:5].lower() != "data:"]

    def _key(self, asked: dict[str, Any], cells: Mapping[str, Any], is_from_arrow: bool) -> bytes:
        if self._is_plain and not any(isinstance(cell, dict | list) for cell in asked.values()):
            return content_key(asked)
        meaning = {name: one for name, one in self._meaning(asked, cells, is_from_arrow).items() if one}
        return content_key({"(cells)": asked, **meaning} if meaning else asked)

    def _as_texts(self, asked: dict[str, Any]) -> dict[str, str]:
        """The cells that are not text, as the request has them. A CSV file holds just that."""
        texts, lora = {}, self._spec.lora_config
        for column, name in self._texts.items():
            cell = asked[column]
            if not isinstance(cell, str) and (column != self._spec.input_column or self._is_a_text(cell)):
                with suppress(RowError):  # a null must not pass for any text
                    texts[column] = self._placeholders.text_of(name, asked, cell)
        if lora and lora.column and not self._spec.row_function and type(asked[lora.column]) is int:
            texts[lora.column] = str(asked[lora.column])
        return texts

    def _is_a_text(self, the_input: Any) -> bool:
        """Otherwise it may be messages or a batch line, or an error that its text would not be."""
        if self._spec.input_is_json or isinstance(the_input, Mapping | list):
            return False
        return isinstance(the_input, bytes) or self._spec.prompt_template != "{input}"

    def is_sampled(self, cells: Mapping[str, Any], unreadable_at: int | None, share: float) -> bool:
        """By the cells alone, so that neither the file's format nor its folder changes a sample."""
        key = content_key(self._asked(cells)) if unreadable_at is None else unreadable_key(unreadable_at)
        return int.from_bytes(key[:8]) < share * 2**64

    def _asked(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        asked = {name: cells[name] for name in self._whole}
        for name in self._fields:  # the other fields of their structs do not count
            try:
                asked[name] = self._placeholders.text_of(name, cells, None)
            except RowError:
                asked[name] = False
        return asked

    def _meaning(
        self, asked: dict[str, Any], cells: Mapping[str, Any], is_from_arrow: bool
    ) -> dict[str, Any]:
        the_input = asked.get(self._spec.input_column)
        if self._spec.input_is_json and isinstance(the_input, str):
            the_input = _parsed(the_input)
        body = the_input if isinstance(the_input, dict) else {}
        images = _names_of(
            [asked[self._media_column] if self._media_column else None, *_images_in(the_input)]
        )
        seen = (self._as_it_is_seen(name, cell, is_from_arrow) for name, cell in asked.items())
        return {
            # A call that had to stay in the text is no answer for an output that has a column for it.
            "(calls in the text)": not self._has_room_for_calls and bool(body.get("tools")),
            "(a response)": bool(body) and asks_for_a_response(cells.get("url")),
            "(no generation prompt)": is_conversation(body.get("messages", the_input)) and self._pools_bare,
            "(nulls)": [json.dumps(cell, default=str) for cell in seen if _has_null_fields(cell)],
            "(images in)": not all(map(_ABSOLUTE.match, images)) and self._media_folders,
        }

    @cached_property
    def _pools_bare(self) -> bool:
        """Release 7d99990 gave such a conversation a generation prompt, and no setting tells of that."""
        return self._spec.prompt_config is None and bool(task_of(self._spec).pooling)

    def _as_it_is_seen(self, name: str, cell: Any, is_from_arrow: bool) -> Any:
        """A template and a row function get a struct's null fields. A conversation is rid of most."""
        has_messages = is_conversation(cell.get("messages") if isinstance(cell, dict) else cell)
        is_read_as_messages = has_messages and name == self._spec.input_column
        if self._spec.row_function or (name in self._shown and not is_read_as_messages):
            return cell
        return without_padding(cell, is_from_arrow)


def unreadable_key(row: int) -> bytes:
    """Such a record has no cells, and must not get the answer to a row of nulls."""
    return content_key({"(unreadable)": row})


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _has_null_fields(value: Any) -> bool:
    if isinstance(value, dict):
        return any(item is None or _has_null_fields(item) for item in value.values())
    return isinstance(value, list) and any(map(_has_null_fields, value))


def _names_of(source: Any) -> Iterator[str]:
    if isinstance(source, dict) and not source.get("bytes"):
        yield from _names_of(source.get("url") or source.get("path"))
    elif isinstance(source, list):
        for one in source:
            yield from _names_of(one)
    elif isinstance(source, str):
        yield source


def _images_in(value: Any, may_be_text: bool = False) -> Iterator[Any]:
    if isinstance(value, dict) and value.get("type") in ("image", "image_url", "input_image"):
        yield value.get("image_url") or value.get("image")
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _images_in((may_be_text and parts_in_text(item)) or item, may_be_text)
