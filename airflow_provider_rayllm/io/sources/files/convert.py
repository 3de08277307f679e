"""Puts a file's values into the types of the shared schema."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_provider_rayllm.io.storage.values import as_text, is_list, is_text, python_values


def from_python(values: list[Any], target: pa.DataType) -> pa.Array:
    if types.is_dictionary(target):
        return from_arrow(from_python(values, target.value_type), target)
    if is_text(target):
        return pa.array([as_text(value) for value in values], target)
    if types.is_nested(target):
        values = [_with_text(value, target) for value in values]
    return pa.array(values, target)


def _with_text(value: Any, target: pa.DataType) -> Any:
    if value is None:
        return None
    if is_text(target):
        return as_text(value)
    if isinstance(value, dict) and types.is_struct(target):
        return {key: _with_text(item, target.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and is_list(target):
        item_type = target.value_type
        return [_with_text(item, item_type) for item in value]
    return value


def from_arrow(column: pa.Array | pa.ChunkedArray, target: pa.DataType) -> pa.Array | pa.ChunkedArray:
    own = column.type
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array([from_arrow(chunk, target) for chunk in column.chunks], target)
    if own == target:
        return column
    if types.is_null(own):
        return pa.nulls(len(column), target)
    if types.is_dictionary(own):
        return from_arrow(column.dictionary_decode(), target)
    if types.is_dictionary(target):
        return from_arrow(column, target.value_type).dictionary_encode().cast(target)
    if is_text(target) and not is_text(own):
        return from_python(python_values(column, times_as_text=True), target)
    if types.is_struct(target) and types.is_struct(own):
        children = dict(zip((field.name for field in own), column.flatten(), strict=True))
        arrays = [from_arrow(children.get(field.name, pa.nulls(len(column))), field.type) for field in target]
        return pa.StructArray.from_arrays(arrays, fields=list(target), mask=column.is_null())
    if is_list(own) and (types.is_list(target) or types.is_large_list(target)):
        ends = pc.cumulative_sum(pc.list_value_length(column).fill_null(0).cast(pa.int64()))
        offsets = pa.concat_arrays([pa.array([0], pa.int64()), ends])
        items = from_arrow(column.flatten(), target.value_type)
        return pa.LargeListArray.from_arrays(offsets, items, mask=column.is_null()).cast(target)
    return column.cast(target)
