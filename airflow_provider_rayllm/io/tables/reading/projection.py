"""A data file's columns under the table's present names and types. Files outlive renames and drops."""

import json
from collections.abc import Sequence

import pyarrow as pa
from pyarrow import types

from airflow_provider_rayllm.io.storage.values import is_list
from airflow_provider_rayllm.io.tables.types import cast, plain

FIELD_ID = b"PARQUET:field_id"
_NAMES = b"names"


def known_as(field: pa.Field, field_id: bytes | None, names: Sequence[str]) -> pa.Field:
    """In a file that has ids the field is found by its id, and otherwise by any of ``names``."""
    metadata = {_NAMES: json.dumps([name.lower() for name in names])}
    return pa.field(field.name, field.type, metadata=metadata | ({FIELD_ID: field_id} if field_id else {}))


def is_stored_as(wanted: pa.Field, own: pa.Field) -> bool:
    if own_id := FIELD_ID in wanted.metadata and (own.metadata or {}).get(FIELD_ID):
        return bool(own_id == wanted.metadata[FIELD_ID])
    return own.name.lower() in json.loads(wanted.metadata[_NAMES])


def project(column: pa.ChunkedArray, wanted: pa.Field) -> pa.ChunkedArray:
    renamed = _renamed(column.type, wanted.type)
    if renamed != column.type:
        column = pa.chunked_array(
            [pa.concat_arrays([chunk]).view(renamed) for chunk in column.chunks], renamed
        )
    return cast(column, plain(wanted).type)


def _renamed(own: pa.DataType, wanted: pa.DataType) -> pa.DataType:
    """The same layout. A dropped field gets a name that the cast finds no use for."""

    def like(field: pa.Field, other: pa.Field) -> pa.Field:
        return field.with_type(_renamed(field.type, other.type))

    if types.is_struct(own) and types.is_struct(wanted):
        matches = [next((one for one in wanted if is_stored_as(one, field)), None) for field in own]
        return pa.struct(
            like(field, match).with_name(match.name) if match else field.with_name(f"dropped {field.name}")
            for field, match in zip(own, matches, strict=True)
        )
    if types.is_map(own) and types.is_map(wanted):
        return pa.map_(like(own.key_field, wanted.key_field), like(own.item_field, wanted.item_field))
    if is_list(own) and is_list(wanted):
        item = like(own.value_field, wanted.value_field)
        return (
            pa.large_list(item) if types.is_large_list(own) else pa.list_(item, getattr(own, "list_size", -1))
        )
    return own
