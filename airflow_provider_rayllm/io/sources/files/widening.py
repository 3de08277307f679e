"""The one type that holds two files' versions of a column without changing a value."""

import pyarrow as pa
from pyarrow import types

from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.storage.values import is_list, is_text

EXACT_IN_FLOAT = 2**53
LONG = {b"rayllm.long": b"1"}
"""Marks an integer field with values that a float would round."""


def widen_field(first: pa.Field, second: pa.Field) -> pa.Field:
    if first.equals(second, check_metadata=True):
        return first
    is_long = LONG in (first.metadata, second.metadata)
    wider = _widen(first.type, second.type, is_long)
    return pa.field(first.name, wider, metadata=LONG if is_long and types.is_integer(wider) else None)


def _widen(first: pa.DataType, second: pa.DataType, is_long: bool) -> pa.DataType:
    both = (first, second)
    if types.is_null(first) or types.is_null(second):
        return second if types.is_null(first) else first
    if all(map(types.is_struct, both)):
        fields = {field.name: field.with_nullable(True) for field in first}
        for field in second:
            fields[field.name] = widen_field(fields.get(field.name, field), field).with_nullable(True)
        fits = len(fields) <= max(limits.MAX_TYPED_KEYS, first.num_fields, second.num_fields)
        return pa.struct(fields.values()) if fits else pa.string()
    if all(map(is_list, both)):
        item = widen_field(first.value_field, second.value_field)
        is_plain = item.metadata != LONG and item.type.num_fields == 0
        return first if first == second and is_plain else pa.list_(item)
    if first == second:
        return first
    if all(map(types.is_dictionary, both)) and first.value_type == second.value_type:
        return pa.dictionary(pa.int32(), first.value_type)
    if any(map(types.is_dictionary, both)):
        return _widen(_decoded(first), _decoded(second), is_long)
    if all(map(is_text, both)):
        return pa.string()
    if any(map(types.is_floating, both)):
        is_exact = not is_long and all(types.is_floating(one) or types.is_integer(one) for one in both)
        return pa.float64() if is_exact else pa.string()
    if is_long and pa.uint64() in both and any(map(types.is_signed_integer, both)):
        return pa.string()
    try:
        schemas = [pa.schema([("column", one)]) for one in both]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


def _decoded(data_type: pa.DataType) -> pa.DataType:
    return data_type.value_type if types.is_dictionary(data_type) else data_type


def holds(target: pa.DataType, field: pa.Field) -> bool:
    """Whether the field's values can be stored as ``target`` unchanged, or as JSON text."""
    target, own = _decoded(target), _decoded(field.type)
    if types.is_null(own) or own == target:
        return True
    if is_text(target):
        return not (types.is_binary(own) or types.is_large_binary(own))
    if types.is_struct(target) and types.is_struct(own):
        known = {child.name: child.type for child in target}
        return all(child.name in known and holds(known[child.name], child) for child in own)
    if is_list(target) and is_list(own) and not types.is_fixed_size_list(target):
        return holds(target.value_type, own.value_field)
    return bool(_widen(target, own, field.metadata == LONG) == target)


def settle(field: pa.Field) -> pa.Field:
    """A field that came from JSON, as it is written. What showed no type is text, which takes any value."""
    data_type = field.type
    if types.is_struct(data_type):
        data_type = pa.struct(map(settle, data_type)) if data_type.num_fields else pa.string()
    elif types.is_list(data_type):
        data_type = pa.list_(settle(data_type.value_field))
    elif types.is_null(data_type):
        data_type = pa.string()
    return pa.field(field.name, data_type)
