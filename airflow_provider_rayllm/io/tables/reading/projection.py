"""A data file's columns under the table's present names and types. Files outlive renames and drops."""

import json
from collections.abc import Sequence

import pyarrow as pa

from airflow_provider_rayllm.io.tables.types import cast, plain, renamed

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
    return cast(renamed(column, wanted.type, _counterparts), plain(wanted).type)


def _counterparts(own: pa.StructType, wanted: pa.StructType) -> list[pa.Field | None]:
    return [next((one for one in wanted if is_stored_as(one, field)), None) for field in own]
