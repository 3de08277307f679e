"""Arrow's types, cut down to those that tables have."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_provider_rayllm.io.storage.values import is_list, is_text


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
    elif isinstance(kind, pa.BaseExtensionType):
        return storable(field.with_type(kind.storage_type))
    return pa.field(field.name, with_children(kind, storable))


def cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Structs are matched by name. No value may change, but that a table's times end at microseconds."""
    return pc.cast(column, options=pc.CastOptions(kind, allow_time_truncate=True))
