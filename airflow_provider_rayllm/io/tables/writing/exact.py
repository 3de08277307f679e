"""Whether a table's column holds a value as it is. Arrow's safe cast still rounds floats and decimals."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.columns import align
from airflow_provider_rayllm.io.storage.values import is_list
from airflow_provider_rayllm.io.tables.types import cast, plain, storable, with_children


class Risk(NamedTuple):
    """A column, or a field inside one, that does not take every value of the output's type."""

    name: str
    values: pa.Array
    field: pa.Field
    is_narrower: bool
    """Otherwise it only takes no null."""
    has_gaps: bool
    """Whether there is a null where it takes none."""

    def refusal(self, cause: str) -> ConfigError:
        return ConfigError(
            f"output_table: the column {self.name!r} is {self.field.type} in the table and "
            f"{self.values.type} in the output, and {cause}. Change its type in the table. Or name a new "
            "table and run all partitions as one job with overwrite=True, which pays for no answer again."
        )


def risks(values: pa.Array, field: pa.Field, above: str = "", null_structs: int = 0) -> Iterator[Risk]:
    kind, name = field.type, f"{above}.{field.name}" if above and field.name else above or field.name
    if isinstance(values, pa.ExtensionArray) and values.type != kind:
        values = values.storage
    own, is_narrower = values.type, False
    if types.is_struct(kind) and types.is_struct(own):
        parts, names = dict(zip(own.names, values.flatten(), strict=True)), align(kind.names, own.names)
        for child in kind:
            part = parts[names[child.name]] if child.name in names else pa.nulls(len(values))
            yield from risks(part, child, name, values.null_count)
    elif is_list(kind) and is_list(own):
        yield from risks(values.flatten(), kind.value_field.with_name(""), name)
    elif types.is_map(kind) and types.is_map(own):
        keys, items = values.cast(pa.list_(pa.struct([own.key_field, own.item_field]))).flatten().flatten()
        yield from risks(keys, pa.field("", kind.key_type), name)
        yield from risks(items, kind.item_field.with_name(""), name)
    else:
        is_narrower = not _holds_all(plain(field).type, pa.field("", own))
    if is_narrower or not field.nullable:
        yield Risk(name, values, field, is_narrower, not field.nullable and values.null_count > null_structs)


def _holds_all(kind: pa.DataType, ours: pa.Field) -> bool:
    own = storable(ours).type
    if types.is_null(ours.type) or kind in (own, plain(ours).type):
        return True
    if types.is_decimal(kind) and types.is_decimal(own):
        return bool(kind.scale >= own.scale and kind.precision - kind.scale >= own.precision - own.scale)
    if types.is_decimal(kind) and types.is_integer(own):
        return bool(kind.precision - kind.scale >= len(str(2**own.bit_width // 2)))
    is_a_number = types.is_floating(kind) or (types.is_integer(kind) and types.is_integer(own))
    return bool(is_a_number and not types.is_decimal(own) and kind.bit_width > own.bit_width)


def cast_exactly(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    is_narrower = False
    for risk in (risk for chunk in column.chunks for risk in risks(chunk, field)):
        if risk.has_gaps:
            raise ConfigError(
                f"output_table: the column {risk.name!r} is NOT NULL in the table, and a row of the output "
                "can lack it. Drop that constraint, or choose another table."
            )
        if risk.is_narrower and (change := _first_change(risk.values, risk.field.type)):
            raise risk.refusal(change)
        is_narrower |= risk.is_narrower
    return _narrowed(column, field.type) if is_narrower else cast(column, field.type)


def _narrowed(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Exact numbers go by their text, since Arrow makes 19.990000000000002 of the decimal 19.99."""

    def as_text(field: pa.Field) -> pa.Field:
        is_exact = types.is_decimal(field.type) or types.is_integer(field.type)
        return field.with_type(pa.string() if is_exact else with_children(field.type, as_text))

    return cast(cast(values, as_text(storable(pa.field("", values.type))).type), kind)


def _first_change(values: pa.Array, kind: pa.DataType) -> str | None:
    values = cast(values, storable(pa.field("", values.type)).type)
    try:
        stored = _narrowed(values, kind)
        # As text, 19.99 is the same number in a float and in a decimal.
        by_text = any(map(types.is_decimal, (kind, values.type))) and not types.is_integer(values.type)
        back = cast(stored.cast(pa.string()) if by_text else stored, values.type)
    except pa.ArrowException as error:
        return f"a value does not fit ({error})"
    differs = pc.and_(pc.not_equal(back, values), pc.equal(values, values))  # NaN stays NaN
    at = pc.index(differs, True).as_py()
    return None if at < 0 else f"{values[at]} would become {stored[at]}"
