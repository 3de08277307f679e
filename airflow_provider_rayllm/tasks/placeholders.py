"""What each placeholder of a job's prompt stands for, given the input's columns."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.errors import ConfigError, RowError, did_you_mean
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.storage.values import is_list, plain_numbers
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.spec.template import Template, names_an_item, paths_of, root_of

_INDEX = re.compile(r"-?\d+")
_NAMES_AN_IMAGE = re.compile(r'^data:image/|\.(avif|bmp|gif|jpe?g|png|tiff?|webp)([?"]|$)', re.IGNORECASE)
_TO_SHOW_AN_IMAGE = "To show the model an image, set prompt_config=MultimodalConfig(template)."
_DOUBLE_BRACES = re.compile(r"\{\{-?\s*(?P<name>[^\W\d][\w. \-]*\w|[^\W\d])[^{}]*\}\}")
_AIRFLOWS_NAMES = re.compile(
    r"(params|var|conn|ti|task|task_instance|dag|dag_run|run_id|macros|logical_date|execution_date|map_index"
    r"|partition_key|try_number|ds|ts|(ds|ts|prev|data_interval|triggering)_\w+)\b"
)


class Placeholders:
    """Raises `ConfigError` for a template that cannot mean anything with these columns."""

    def __init__(self, spec: Step, available: Sequence[str]) -> None:
        self._spec, self._available = spec, available
        self.template = Template(spec.prompt_template)
        for name in spec.template_vars:
            if column := find_column(name, available):
                raise ConfigError(
                    f"template_vars has {name!r}, and the input a column {column!r}. Rename it."
                )
        self._other_input = None if spec.row_function else self._column_named_input()
        names_its_own = any(root_of(name) == spec.input_column for name in self.template.names)
        self.reads_column_named_input = bool(self._other_input and names_its_own) and any(
            root_of(name) == "input" for name in self.template.names
        )
        self.paths = {
            name: path
            for name in self.template.names
            if root_of(name) not in spec.template_vars and (path := self._path_of(name))
        }
        """The column, and then the fields within it."""
        self._unknown = [
            name
            for name in self.template.names
            if name not in self.paths and root_of(name) not in spec.template_vars
        ]
        if not self.paths:
            root = root_of(self._unknown[0])
            raise ConfigError(f"The input has no column {root!r}. {did_you_mean(root, available)}")

    def _column_named_input(self) -> str | None:
        own = find_column(self._spec.input_column, self._available)
        return next((name for name in self._available if name.casefold() == "input" and name != own), None)

    def _path_of(self, name: str) -> tuple[str, ...] | None:
        """The longest start that is a column counts, since a flattened table has dots in its names."""
        paths = paths_of(name)
        root, *fields = paths[-1]
        if root == "input":
            return ((self.reads_column_named_input and self._other_input) or self._spec.input_column, *fields)
        return next((path for path in paths if not fields or find_column(path[0], self._available)), None)

    @property
    def columns(self) -> list[str]:
        """All that a request is made from."""
        needed = self._spec.needed_columns
        if self._spec.row_function:
            return list(dict.fromkeys([*self._available, *needed]))
        others = (path[0] for name, path in self.paths.items() if name != root_of(name) or name == "input")
        return list(dict.fromkeys([*needed, *others]))

    @property
    def shows_the_whole_input(self) -> bool:
        return (self._spec.input_column,) in self.paths.values()

    def check_fields(self, schema: pa.Schema) -> None:
        for name, (column, *fields) in self.paths.items():
            kind = schema.field(real).type if (real := find_column(column, schema.names)) else pa.null()
            for field in fields:
                if is_list(kind) and _INDEX.fullmatch(field):
                    kind = kind.value_type
                    continue
                if not pa.types.is_struct(kind):
                    break  # a map and JSON text show their fields only row by row
                if field not in (known := [one.name for one in kind]):
                    raise ConfigError(
                        f"The template has {{{name}}}, but there is no field {field!r}. "
                        + did_you_mean(field, known)
                    )
                kind = kind.field(field).type

    def written_anew(self, schema: pa.Schema) -> str | None:
        """A placeholder for which release 7d99990 may have written other text."""
        for name, (column, *_) in self.paths.items() if self._spec.prompt_template != "{input}" else ():
            real = find_column(column, schema.names)
            if real and (names_an_item(name) or _may_be_respelled(schema.field(real).type)):
                return name
        return None

    def respelled(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The values for which it did. With them, a row's key cannot find the answer to the old prompt."""
        found = {}
        for name, (column, *fields) in self.paths.items() if self._spec.prompt_template != "{input}" else ():
            with suppress(RowError):
                plain = plain_numbers(cell := _field_of(row.get(column), fields, name))
                if (plain is not cell and plain != cell) or (fields and names_an_item(name)):
                    found[name if fields else column] = plain
        return found

    def text_of(self, name: str, row: Mapping[str, Any], the_input: Any) -> str:
        """``the_input`` stands for the input column's cell, such as a conversation's last user message."""
        if name not in self.paths:
            return f"{{{name}}}" if name in self._unknown else self._variable(name)
        column, *fields = self.paths[name]
        is_the_input = column == self._spec.input_column and not fields
        cell = the_input if is_the_input else _field_of(row.get(column), fields, name)
        what = f"The field {name!r}" if fields else f"The column {column!r}"
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            raise RowError(f"{what} is null.")
        try:
            text = _as_text(cell)
        except UnicodeDecodeError:
            raise RowError(f"{what} holds bytes that are not UTF-8 text. {_TO_SHOW_AN_IMAGE}") from None
        if name == "image" and self._spec.prompt_config is None and _NAMES_AN_IMAGE.search(text):
            raise RowError(
                f"In template, {{image}} would be only the image's name. {_TO_SHOW_AN_IMAGE} "
                "If you mean that, use ChatConfig(template=...) or RawPromptConfig."
            )
        if is_the_input and not text.strip():
            raise RowError(f"{what} is empty.")
        return text

    def with_variables(self, text: str) -> str:
        """For the system prompt and the prefix, which are the same for every row."""
        return Template(text).render(self._variable, self._spec.template_vars)

    def _variable(self, name: str) -> str:
        value = None
        with suppress(RowError):
            value = _field_of(self._spec.template_vars, paths_of(name)[-1], name)
        if value is None:
            raise ConfigError(f"The prompt has {{{name}}}, but template_vars has no such field.")
        return _as_text(value)

    def warnings(self) -> Iterator[str]:
        """About what reaches the model as it is written, and was probably meant otherwise."""
        spec, column = self._spec, self._spec.input_column
        if self._other_input and "input" in self.paths and not self.reads_column_named_input:
            yield (
                f"{{input}} stands for input_column, {column!r}, so the data's own column "
                f"{self._other_input!r} is not in the prompt. To use both, write {{{column}}} and {{input}}."
            )
        for name in self._unknown:
            yield (
                f"{{{name}}} reaches the model as it is, since there is no column {root_of(name)!r}. "
                f"If it is meant as text, write \\{{{name}}}. {did_you_mean(root_of(name), self._available)}"
            )
        used = set()
        for setting, text in spec.prompt_texts.items():
            names = Template(text).names
            used |= set(map(root_of, names))
            yield from filter(None, (self._advice(setting, one) for one in _DOUBLE_BRACES.finditer(text)))
            for name in names if setting != "template" else ():
                if self._is_a_column(name):
                    yield f"{{{name}}} in {setting} reaches the model as it is. Only template takes columns."
        for name, value in spec.template_vars.items():
            if name not in used:
                yield f"template_vars has {name!r}, but the prompt has no {{{name}}}."
            elif value == "None":
                yield f"template_vars gives {{{name}}} the text 'None'. Is its parameter or XCom missing?"
            elif (found := _DOUBLE_BRACES.search(str(value))) and _AIRFLOWS_NAMES.match(found["name"]):
                yield f"template_vars gives {{{name}}} the text {found[0]}. Only the operator renders that."

    def _is_a_column(self, name: str) -> bool:
        return any(find_column(one, ["input", *self._available]) for one in (name, root_of(name)))

    def _advice(self, setting: str, found: re.Match[str]) -> str | None:
        name, start = found["name"], f"{found[0]} in {setting} reaches the model as it is."
        if root_of(name) in self._spec.template_vars:
            return f"{start} For the variable, write {{{name}}}."
        if self._is_a_column(name):
            return f"{start} For the column, write {{{name}}} in template."
        if _AIRFLOWS_NAMES.match(name):
            short = name.rpartition(".")[2].split()[0]
            variables = {short: found[0]}
            return f"{start} For Airflow's value, write {{{short}}}, and set template_vars={variables}."
        return None


def _field_of(cell: Any, fields: Sequence[str], name: str) -> Any:
    for field in fields:
        if cell is None:
            break
        with suppress(ValueError):  # CSV files and untyped answers hold their structs as JSON text
            cell = json.loads(cell) if isinstance(cell, str) else cell
        if isinstance(cell, list) and _INDEX.fullmatch(field):
            if not -len(cell) <= int(field) < len(cell):
                raise RowError(f"The template has {{{name}}}, but the list has {len(cell)} item(s).")
            cell = cell[int(field)]
        elif isinstance(cell, Mapping) and cell:
            cell = cell.get(field)
        else:
            kind = "list" if _INDEX.fullmatch(field) else "struct"
            raise RowError(f"The template has {{{name}}}, but the row has no {kind} there.")
    return cell


def _may_be_respelled(kind: pa.DataType) -> bool:
    if pa.types.is_decimal(kind):
        return not 0 <= kind.scale <= 6  # only then does Python write an exponent
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_float32(kind) or any(map(_may_be_respelled, inner))


def _as_text(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode()
    cell = plain_numbers(cell)
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else str(cell)
