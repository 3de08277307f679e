"""The Arrow type for the values of a JSON schema."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.spec.output_schema import DECIMAL, EMPTY_DEFAULT

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_BY_PYTHON_TYPE = {str: "string", int: "integer", float: "number", bool: "boolean"}
# Parquet has no unions and no recursion, so such parts are kept as JSON text.
_JSON_TEXT = pa.large_string()
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")


class _Digits(str):
    """A number in JSON text that keeps its digits."""


class _Float(float):
    """It knows how it was written."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_json(text: str) -> Any:
    return json.loads(text, parse_float=_Float)


def arrow_type(schema: dict[str, Any]) -> pa.DataType:
    return _convert(schema, schema, ())


def _convert(node: Any, root: dict[str, Any], references: tuple[str, ...]) -> pa.DataType:
    if not isinstance(node, dict):
        return _JSON_TEXT
    if reference := node.get("$ref"):
        if reference in references:
            return _JSON_TEXT
        return _convert(_resolve(reference, root), root, (*references, reference))
    if options := node.get("anyOf") or node.get("oneOf") or node.get("allOf"):
        types = {_convert(option, root, references) for option in options if option != {"type": "null"}}
        return types.pop() if len(types) == 1 else _JSON_TEXT
    kinds = _kinds(node)
    if kinds == {"object"} and node.get("properties"):
        return pa.struct(
            {name: _convert(item, root, references) for name, item in node["properties"].items()}
        )
    if kinds == {"array"} and "prefixItems" not in node:
        return pa.list_(_convert(node.get("items"), root, references))
    if kinds == {"integer", "number"}:
        return pa.float64()
    return _SCALARS.get(kinds.pop(), _JSON_TEXT) if len(kinds) == 1 else _JSON_TEXT


def _kinds(node: dict[str, Any]) -> set[str]:
    if "type" in node:
        return ({node["type"]} if isinstance(node["type"], str) else set(node["type"])) - {"null"}
    if "properties" in node:
        return {"object"}
    values = node.get("enum", [node["const"]] if "const" in node else [])
    return {_BY_PYTHON_TYPE.get(type(value), "any") for value in values if value is not None}


def _resolve(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def enum_at(path: Sequence[str], node: Any, root: dict[str, Any]) -> list[str]:
    """All texts that the text field at ``path`` can hold, or none if it can hold any."""
    if not isinstance(node, dict):
        return []
    options = node.get("anyOf") or node.get("oneOf") or node.get("allOf") or ()
    options = [one for one in options if one != {"type": "null"}]
    if reference := node.get("$ref"):
        values = enum_at(path, _resolve(reference, root), root)
    elif options:
        each = [enum_at(path, one, root) for one in options]
        values = [value for some in each for value in some] if all(each) else []
    elif path:
        values = enum_at(path[1:], node.get("properties", {}).get(path[0]), root)
    else:
        values = node.get("enum", [node["const"]] if "const" in node else [])
    default = node.get("default")
    for name in path:
        default = default.get(name) if isinstance(default, dict) else None
    return list(dict.fromkeys(one for one in [*values, default] if isinstance(one, str))) if values else []


def as_validated(value: Any, node: Any, root: dict[str, Any]) -> Any:
    """A value that its schema accepts, as pydantic reads it: with defaults, and a Decimal as a number."""
    if not isinstance(node, dict) or value is None:
        return value
    if reference := node.get("$ref"):
        return as_validated(value, _resolve(reference, root), root)
    options = node.get("anyOf") or node.get("oneOf") or node.get("allOf") or ()
    options = [one for one in options if isinstance(one, dict) and one != {"type": "null"}]
    if len(options) == 1:
        return as_validated(value, options[0], root)
    if [one.get("type") for one in options] == ["number", "string"]:
        text = value.text if isinstance(value, _Float) else str(value)
        digits = f"{Decimal(text):f}" if _NUMBER.fullmatch(text) else None
        if DECIMAL in options[1] and not digits:
            raise RowError(f"The answer has {text!r:.100} in the place of a Decimal.")
        # Without the mark it may be float | str, whose "007" is text.
        return _Digits(digits) if digits and (digits == text or DECIMAL in options[1]) else value
    if isinstance(value, list):
        return [as_validated(item, node.get("items"), root) for item in value]
    if isinstance(value, dict):
        fields = {name: one for name, one in node.get("properties", {}).items() if isinstance(one, dict)}
        keywords = ("default", EMPTY_DEFAULT)
        value = {name: one[word] for name, one in fields.items() for word in keywords if word in one} | value
        return {name: as_validated(item, fields.get(name), root) for name, item in value.items()}
    return value


def fit_to_type(value: Any, kind: pa.DataType) -> Any:
    """``value``, which its JSON schema accepts, as Arrow takes it for ``kind``."""
    if value is None:
        return None
    if kind == _JSON_TEXT:
        return str(value) if isinstance(value, _Digits) else json.dumps(value, ensure_ascii=False)
    if pa.types.is_struct(kind):
        return {field.name: fit_to_type(value.get(field.name), field.type) for field in kind}
    if pa.types.is_list(kind):
        return [fit_to_type(item, kind.value_type) for item in value]
    if pa.types.is_integer(kind):
        return int(value)
    return float(value) if pa.types.is_floating(kind) else value
