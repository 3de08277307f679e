"""A JSON record's fields, or why it has none."""

import json
import re
from collections import Counter
from typing import Any

from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.json_values import STRING
from airflow_provider_rayllm.io.sources.files.scan import TextRecord
from airflow_provider_rayllm.io.sources.files.stream import BLANK, Span

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


class _RepeatedKeyError(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise _RepeatedKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return fields


# NaN is not JSON. It is what Python writes for a value that pandas is missing, in text columns too.
_CONSTANTS = {"NaN": None, "Infinity": float("inf"), "-Infinity": float("-inf")}
_PARSER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_CONSTANTS.get)


def json_record(span: Span) -> TextRecord | None:
    """None for a blank line."""
    if not (text := span.text.removeprefix("\ufeff").rstrip(BLANK)):
        return None
    values = _count_values(text)
    if values > limits.MAX_RECORD_VALUES:
        values = _count_values(re.sub(STRING, "", text))
    error = span.error or (limits.TOO_MANY_VALUES if values > limits.MAX_RECORD_VALUES else None)
    fields, error = (None, error) if error else _parse(text, values)
    return TextRecord(span.offset, span.size, span.line, fields, error, values)


def _count_values(text: str) -> int:
    """Too many, if strings hold these marks."""
    return text.count(",") + text.count("[") + text.count("{")


def _parse(text: str, values: int) -> tuple[dict[str, Any] | None, str | None]:
    try:
        value = _decode(text)
    except json.JSONDecodeError as error:
        return None, f"not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}."
    except _RepeatedKeyError as error:
        return None, f"the key {error.args[0][:100]!r} appears twice, so its value is ambiguous."
    except RecursionError:
        return None, limits.TOO_DEEP
    except ValueError:
        return None, "a number has too many digits. Write it as a string."
    if not isinstance(value, dict):
        kind = _KINDS.get(type(value), "a number")
        return None, f'the record is {kind}, but it must be an object such as {{"prompt": "..."}}.'
    if values > limits.MAX_NESTING and _is_too_deep(value):
        return None, limits.TOO_DEEP
    if "\\u" in text and _SURROGATE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            return None, f"{error.object[error.start]!a} is half of a surrogate pair, and not a character."
    return value, None


def _decode(text: str) -> Any:
    """`decode` spends a third of its time on looking for spaces round the value."""
    if text[0] == "{":
        value, end = _PARSER.raw_decode(text)
        if end == len(text):
            return value
    return _PARSER.decode(text)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
