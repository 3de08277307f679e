"""Postgres's types beside Arrow's."""

from dataclasses import dataclass

import pyarrow as pa
from psycopg import sql
from pyarrow import types

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.values import is_list

_PLAIN = {
    "bool": pa.bool_(),
    "int2": pa.int16(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "text": pa.string(),
    "bytea": pa.binary(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
}
_CREATED_AS = {kind: name for name, kind in _PLAIN.items()} | {pa.int8(): "int2"}
_READ_AS = _PLAIN | {"varchar": pa.string(), "uuid": pa.string()}
_HEADER_BYTES = 4  # which Postgres counts into the modifier of a varchar and a numeric


@dataclass(frozen=True)
class Column:
    """As the catalog has it."""

    name: str
    declared: str
    type: str
    """In an array, that of the items."""
    item_oid: int | None
    """Only of an array."""
    modifier: int
    send_function: list[str]
    """Gives a value in the binary form that COPY takes."""
    is_required: bool
    has_default: bool
    comment: str | None

    @property
    def most_characters(self) -> int | None:
        return self.modifier - _HEADER_BYTES if self.type == "varchar" and self.modifier > 0 else None

    @property
    def vector_size(self) -> int | None:
        return self.modifier if self.type == "vector" and self.modifier > 0 else None

    @property
    def takes_only_some_texts(self) -> bool:
        return bool(self.most_characters) or self.type == "uuid"

    def holding(self, own: pa.Field) -> pa.Field:
        """The output's field, with the type that it has in this column."""
        if self.item_oid:
            item = self._item_type(own.type.value_type) if is_list(own.type) else None
            kind = item and pa.list_(pa.field("element", item))
        elif self.type == "vector":
            is_of_floats = is_list(own.type) and types.is_floating(own.type.value_type)
            kind = pa.list_(pa.field("element", pa.float32())) if is_of_floats else None
        elif self.type in ("json", "jsonb"):
            kind = own.type if types.is_nested(own.type) else None
        else:
            kind = self._item_type(own.type)
        if kind is None:
            raise self.refusal(f"the output has {own.type}")
        return pa.field(own.name, kind, nullable=not self.is_required)

    def _item_type(self, own: pa.DataType) -> pa.DataType | None:
        if self.type != "numeric":
            return _READ_AS.get(self.type)
        if self.modifier < 0:
            return own if types.is_decimal(own) else pa.decimal128(38, 0)
        precision, scale = divmod(self.modifier - _HEADER_BYTES, 2**16)
        return pa.decimal128(min(precision, 38), scale) if scale <= 38 else None

    def refusal(self, cause: str) -> ConfigError:
        return ConfigError(
            f"output_table: the column {self.name!r} is {self.declared} in the table, and {cause}. Change "
            "its type. Or name a new table, which the job fills without paying for any answer again."
        )


def declaration(kind: pa.DataType) -> sql.Composable:
    """For a new column that is no vector."""
    if is_list(kind) and not types.is_nested(kind.value_type):
        return sql.SQL("{}[]").format(declaration(kind.value_type))
    if types.is_decimal(kind):
        return sql.SQL("numeric({}, {})").format(kind.precision, kind.scale)
    if types.is_fixed_size_binary(kind):
        return sql.Identifier("bytea")
    return sql.Identifier("jsonb" if types.is_nested(kind) else _CREATED_AS[kind])
