"""The output's columns beside those that a table already has."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from pyarrow import types

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.values import is_list
from airflow_provider_rayllm.io.tables.types import cast


def merged(table: pa.Schema, output: pa.Schema) -> pa.Schema:
    """The table's columns keep their types, and new columns and fields follow them."""
    return pa.schema(_merged(pa.field("", pa.struct(table)), pa.field("", pa.struct(output)), "").type)


def _merged(theirs: pa.Field, ours: pa.Field, name: str) -> pa.Field:
    if types.is_struct(theirs.type) and types.is_struct(ours.type):
        fields = {field.name: field for field in theirs.type}
        for field in ours.type:
            known = fields.get(field.name)
            fields[field.name] = _merged(known, field, f"{name}.{field.name}") if known else field
        return theirs.with_type(pa.struct(fields.values()))
    if is_list(theirs.type) and is_list(ours.type):
        item = _merged(theirs.type.value_field, ours.type.value_field, name)
        return theirs if item == theirs.type.value_field else theirs.with_type(pa.list_(item))
    try:
        both = [pa.schema([("column", field.type)]) for field in (theirs, ours)]
        pa.unify_schemas(both, promote_options="permissive")
    except pa.ArrowException:
        raise ConfigError(
            f"output_table: the column {name[1:]!r} is {theirs.type} in the table, and {ours.type} in the "
            "output. Leave it out with keep_columns, or choose another table."
        ) from None
    return theirs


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
    columns = []
    for field in schema:
        name = field.name
        column = (
            cast(rows[name], field.type) if name in rows.column_names else pa.nulls(len(rows), field.type)
        )
        if name in partition:
            if set(column.unique().to_pylist()) - {None, partition[name]}:
                raise ConfigError(
                    f"output_table: the column {name!r} has other values than its partition, "
                    f"{partition[name]}, and the table has room for one. Rename the column."
                )
            column = pa.repeat(pa.scalar(partition[name], field.type), len(rows))
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=schema)
