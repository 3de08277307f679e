"""Arrow's types, cut down to those that tables have."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_provider_rayllm.io.storage.values import is_list, is_text

_Match = Callable[[pa.StructType, pa.StructType], list[pa.Field | None]]
"""For each field of the first, its counterpart in the second."""


def with_children(kind: pa.DataType, change: Callable[[pa.Field], pa.Field]) -> pa.DataType:
    if types.is_struct(kind):
        return pa.struct(map(change, kind))
    if types.is_map(kind):
        return pa.map_(change(kind.key_field).with_nullable(False), change(kind.item_field))
    return pa.list_(change(kind.value_field).with_name("element")) if is_list(kind) else kind


def plain(field: pa.Field) -> pa.Field:
    """Without metadata, and without what says only how the values lie in memory."""
    kind = field.type.value_type if types.is_dictionary(field.type) else field.type
    if is_text(kind) or types.is_null(kind):
        kind = pa.string()
    elif types.is_large_binary(kind) or types.is_binary_view(kind):
        kind = pa.binary()
    return pa.field(field.name, with_children(kind, plain))


def storable(field: pa.Field) -> pa.Field:
    """The nearest type that both Delta and Iceberg have."""
    kind = plain(field).type
    if types.is_unsigned_integer(kind):
        kind = pa.decimal128(20, 0) if kind == pa.uint64() else pa.int64()
    elif types.is_timestamp(kind):
        kind = pa.timestamp("us", kind.tz and "UTC")
    elif types.is_time(kind):
        kind = pa.string()
    elif types.is_float16(kind):
        kind = pa.float32()
    elif types.is_date(kind):
        kind = pa.date32()
    elif types.is_decimal(kind) and kind.precision <= 38:
        kind = pa.decimal128(kind.precision, kind.scale)
    elif isinstance(kind, pa.BaseExtensionType):
        return storable(field.with_type(kind.storage_type))
    return pa.field(field.name, with_children(kind, storable))


def cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Structs are matched by name, and a table's times end at microseconds."""
    return pc.cast(column, options=pc.CastOptions(kind, allow_time_truncate=True))


def renamed(column: pa.ChunkedArray, wanted: pa.DataType, match: _Match) -> pa.ChunkedArray:
    """With the names that ``wanted`` has for the fields of its structs."""
    kind = _renamed(column.type, wanted, match)
    if kind == column.type:
        return column
    return pa.chunked_array([pa.concat_arrays([chunk]).view(kind) for chunk in column.chunks], kind)


def _renamed(own: pa.DataType, wanted: pa.DataType, match: _Match) -> pa.DataType:
    """The same layout. A dropped field gets a name that the cast finds no use for."""

    def like(field: pa.Field, other: pa.Field) -> pa.Field:
        return field.with_type(_renamed(field.type, other.type, match))

    if types.is_struct(own) and types.is_struct(wanted):
        return pa.struct(
            like(field, other).with_name(other.name) if other else field.with_name(f"dropped {field.name}")
            for field, other in zip(own, match(own, wanted), strict=True)
        )
    if types.is_map(own) and types.is_map(wanted):
        return pa.map_(like(own.key_field, wanted.key_field), like(own.item_field, wanted.item_field))
    if is_list(own) and is_list(wanted):
        item = like(own.value_field, wanted.value_field)
        return (
            pa.large_list(item) if types.is_large_list(own) else pa.list_(item, getattr(own, "list_size", -1))
        )
    return own
