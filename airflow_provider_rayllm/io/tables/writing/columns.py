"""The output's columns beside those that a table already has."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from pyarrow import types

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.columns import align
from airflow_provider_rayllm.io.storage.values import is_list
from airflow_provider_rayllm.io.tables.types import cast, renamed, with_children
from airflow_provider_rayllm.io.tables.writing.exact import cast_exactly

_WAY_OUT = "Leave it out with keep_columns, or choose another table."


def merged(table: pa.Schema, output: pa.Schema, widens: bool = False) -> pa.Schema:
    """The table's columns keep their names and, unless it ``widens``, their types. New ones follow them."""
    theirs, ours = (pa.field("", pa.struct(one)) for one in (table, output))
    return pa.schema(_merged(theirs, ours, "", widens).type)


def _merged(theirs: pa.Field, ours: pa.Field, name: str, widens: bool) -> pa.Field:
    kind, own = theirs.type, ours.type
    if types.is_struct(kind) and types.is_struct(own):
        fields, known = {field.name: field for field in kind}, align(own.names, kind.names)
        for field in own:
            as_known, path = known.get(field.name, field.name), f"{name}.{field.name}"
            if field.name not in known and field.name.lower() in map(str.lower, fields):
                raise ConfigError(
                    f"output_table: {path[1:]!r} differs from another column only in its case, and a table "
                    f"cannot tell them apart. {_WAY_OUT}"
                )
            fields[as_known] = _merged(fields.get(as_known, _bare(field)), field, path, widens)
        return theirs.with_type(pa.struct(fields.values()))
    if is_list(kind) and is_list(own):
        item = _merged(kind.value_field, own.value_field, name, widens)
        return theirs if item == kind.value_field else theirs.with_type(pa.list_(item))
    if types.is_map(kind) and types.is_map(own):
        key = _merged(kind.key_field, own.key_field, name, widens)
        return theirs.with_type(pa.map_(key, _merged(kind.item_field, own.item_field, name, widens)))
    if types.is_duration(own) or types.is_decimal256(own):
        raise ConfigError(
            f"output_table: the column {name[1:]!r} is {own}, which no table can hold. Convert it in the "
            "input, or leave it out with keep_columns."
        )
    try:
        both = [pa.schema([("column", one)]) for one in (kind, own)]
        wider = pa.unify_schemas(both, promote_options="permissive").types[0]
    except pa.ArrowException:
        raise ConfigError(
            f"output_table: the column {name[1:]!r} is {kind} in the table, and {own} in the output. "
            f"{_WAY_OUT}"
        ) from None
    return theirs.with_type(wider) if widens else theirs


def _bare(field: pa.Field) -> pa.Field:
    """Without the fields of its structs, so that each of those is checked as it is added."""
    return field.with_type(pa.struct([]) if types.is_struct(field.type) else with_children(field.type, _bare))


def typed_values(partition: Mapping[str, str | None], schema: pa.Schema) -> dict[str, Any]:
    values = {}
    for key, text in partition.items():
        kind = schema.field(key).type
        try:
            values[key] = pa.scalar(text, pa.string()).cast(kind).as_py()
        except pa.ArrowException:
            raise ConfigError(
                f"output_table: the partition {key}={text} does not fit the table, where {key} is {kind}."
            ) from None
    return values


def conformed(rows: pa.Table, schema: pa.Schema, partition: Mapping[str, Any]) -> pa.Table:
    """Raises rather than change a value."""
    own, columns = {theirs: ours for ours, theirs in align(rows.column_names, schema.names).items()}, []
    for field in schema:
        name = field.name
        column = rows[own[name]] if name in own else pa.chunked_array([pa.nulls(len(rows), field.type)])
        if name in partition:
            if not _has_only(column, partition[name], field.type):
                raise ConfigError(
                    f"output_table: the column {name!r} has other values than its partition, "
                    f"{partition[name]}, and the table has room for one. Rename the column."
                )
            columns.append(pa.repeat(pa.scalar(partition[name], field.type), len(rows)))
        else:
            columns.append(cast_exactly(renamed(column, field.type, _counterparts), field))
    return pa.Table.from_arrays(columns, schema=schema)


def _has_only(column: pa.ChunkedArray, value: Any, kind: pa.DataType) -> bool:
    try:
        return set(cast(column, kind).unique().to_pylist()) <= {None, value}
    except pa.ArrowException:
        return False


def _counterparts(own: pa.StructType, wanted: pa.StructType) -> list[pa.Field | None]:
    names = align(own.names, wanted.names)
    return [wanted.field(names[name]) if name in names else None for name in own.names]
