"""Arrow values as Python values and as strict JSON."""

import base64
import datetime
import json
import math
from array import array
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

_ROWS_IN_AN_ARRAY = 1024


class Float32(float):
    """A cell that knows its precision. It has its exact value, on which stored keys depend."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)  # a row function's process is spared the import of pyarrow


def as_float32(number: float) -> float:
    return array("f", [number])[0]


def plain_numbers(value: Any) -> Any:
    """As people write them: 19.99 for a float32's 19.989999771118164, and no decimal such as 0E-9."""
    if isinstance(value, Float32):
        shorter = (float(f"{value:.{digits}g}") for digits in range(6, 10))
        return next((one for one in shorter if as_float32(one) == value), value)
    if isinstance(value, Decimal) and "E" in str(value):
        return f"{value:f}"
    if isinstance(value, dict):
        return {name: plain_numbers(item) for name, item in value.items()}
    return list(map(plain_numbers, value)) if isinstance(value, list) else value


def is_text(data_type: pa.DataType) -> bool:
    return bool(
        types.is_string(data_type) or types.is_large_string(data_type) or types.is_string_view(data_type)
    )


def is_list(data_type: pa.DataType) -> bool:
    return bool(
        types.is_list(data_type) or types.is_large_list(data_type) or types.is_fixed_size_list(data_type)
    )


def repeated_rows(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """``take`` for rising numbers, whose result may be more than the 2 GB that one array of text holds."""
    parts = (rows[at : at + _ROWS_IN_AN_ARRAY] for at in range(0, len(rows), _ROWS_IN_AN_ARRAY))
    taken = [table.slice(part[0], part[-1] + 1 - part[0]).take(part - part[0]) for part in parts]
    return pa.concat_tables(taken or [table.slice(0, 0)])


def python_values(column: pa.Array | pa.ChunkedArray, *, times_as_text: bool = False) -> list[Any]:
    """Like ``to_pylist``, but a map is a dict. As text, times keep nanoseconds and years past 9999."""
    if isinstance(column, pa.ChunkedArray):
        return [
            value for chunk in column.chunks for value in python_values(chunk, times_as_text=times_as_text)
        ]
    data_type = column.type
    if types.is_dictionary(data_type):
        return python_values(column.dictionary_decode(), times_as_text=times_as_text)
    if types.is_struct(data_type) and data_type.num_fields:
        names = [field.name for field in data_type]
        children = [python_values(child, times_as_text=times_as_text) for child in column.flatten()]
        rows = zip(column.is_valid().to_pylist(), *children, strict=True)
        return [dict(zip(names, row, strict=True)) if is_valid else None for is_valid, *row in rows]
    if types.is_map(data_type):
        entries = column.cast(pa.list_(pa.struct([data_type.key_field, data_type.item_field])))
        return [_as_dict(pairs) for pairs in python_values(entries, times_as_text=times_as_text)]
    if is_list(data_type):
        items, start = python_values(column.flatten(), times_as_text=times_as_text), 0
        lists: list[Any] = []
        for length in pc.list_value_length(column).to_pylist():
            lists.append(None if length is None else items[start : start + length])
            start += length or 0
        return lists
    if times_as_text and (
        types.is_timestamp(data_type) or types.is_date(data_type) or types.is_time(data_type)
    ):
        return list(pc.replace_substring(column.cast(pa.string()), " ", "T").to_pylist())
    if types.is_float32(data_type):
        return [None if value is None else Float32(value) for value in column.to_pylist()]
    return list(column.to_pylist())


def _as_dict(entries: list[dict[str, Any]] | None) -> Any:
    if entries is None:
        return None
    pairs = [list(entry.values()) for entry in entries]
    mapping = {as_text(key): value for key, value in pairs}
    return mapping if len(mapping) == len(pairs) else pairs


def strict_json(value: Any) -> str:
    """One line that any JSON parser takes. NaN and the infinities, which JSON lacks, become null."""
    try:
        return _STRICT.encode(value)
    except ValueError:
        return _STRICT.encode(_finite(value))


def json_line(value: Any) -> str:
    # Some line readers, such as str.splitlines, break at these three.
    text = strict_json(value)
    return text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029") + "\n"


def as_text(value: Any) -> str | None:
    """A value of a column that widened to text: a string as it is, anything else as JSON."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | int | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=_spell)
    return str(_spell(value))


def _spell(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


_STRICT = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_spell)
