"""The conditions of ``filters``, on cells as a source gives them."""

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.io.columns import find_column, match_columns
from airflow_provider_rayllm.spec.selection import Condition

_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)
_NUMBER, _TIME = re.compile(r"\s*-?\d+(\.\d+)?\s*"), re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.+Z-]*")
_OPERATORS = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Filters:
    def __init__(self, groups: Sequence[Sequence[Condition]], schema: pa.Schema) -> None:
        """Raises for a column or a field that ``schema`` lacks."""
        self._groups = [[_Test(condition, schema) for condition in group] for group in groups]
        self.columns = [test.column for group in self._groups for test in group]

    def passes(self, cells: Mapping[str, Any]) -> bool:
        return not self._groups or any(all(test(cells) for test in group) for group in self._groups)


def column_of(name: str, columns: Sequence[str]) -> tuple[str, list[str]]:
    """The column, and the fields below it. A column's own name may hold dots."""
    first, *fields = [name] if find_column(name, columns) else name.split(".")
    return match_columns([first], columns)[first], fields


class _Test:
    def __init__(self, condition: Condition, schema: pa.Schema) -> None:
        self._name, self._operator, value = condition
        self.column, self._fields = column_of(self._name, schema.names)
        kind = schema.field(self.column).type
        for field in self._fields:
            names = [one.name for one in kind] if pa.types.is_struct(kind) else []
            if field not in names:
                raise ConfigError(
                    f"filters: {self._name} has no field {field!r}. {did_you_mean(field, names)}"
                )
            kind = kind.field(field).type
        self._values: list[Any] = value if isinstance(value, list) else [value]
        # Every cell of a CSV file is text, so a number or a time in the condition says how to read it.
        self._text_as = next(filter(None, map(_kind_of, self._values)), None)
        self._may_mean_a_number = self._operator[0] in "<>" and _is_a_number_in_text(value)
        self._values_as: Callable[[Any], set[Any]] = functools.cache(self._convert_the_values)

    def __call__(self, cells: Mapping[str, Any]) -> bool:
        cell = cells[self.column]
        for field in self._fields:
            cell = cell.get(field) if isinstance(cell, dict) else None
        try:
            if self._text_as and isinstance(cell, str):
                cell = _adapter(self._text_as).validate_python(cell) if cell.strip() else None
            if cell is None:  # as in pandas
                return self._operator == ("in" if None in self._values else "not in")
            if self._may_mean_a_number and _is_a_number_in_text(cell):
                self._refuse_two_orders(cell)
            if isinstance(cell, datetime):
                cell = _with_a_zone(cell)
            values = self._values_as(type(cell))
            if self._operator.endswith("in"):
                return (cell in values) == (self._operator == "in")
            return bool(_OPERATORS[self._operator](cell, next(iter(values))))
        except (ValidationError, TypeError):
            raise ConfigError(
                f"filters: {self._name} holds {cell!r:.100}, which cannot be compared with "
                f"{next(iter(self._values), [])!r:.100}. Give a value of the column's type."
            ) from None

    def _refuse_two_orders(self, cell: str) -> None:
        """A value that Airflow has rendered is text, and so is a CSV file's cell."""
        compare, [value] = _OPERATORS[self._operator], self._values
        if compare(cell, value) != compare(Decimal(cell), Decimal(value)):
            raise ConfigError(
                f"filters: {self._name} holds the text {cell!r:.100}, which sorts against the text {value!r} "
                f"otherwise than the numbers do. To compare numbers, write {value.strip()} without quotes."
            )

    def _convert_the_values(self, kind: type) -> set[Any]:
        is_a_number = kind in (int, float)
        adapter = _adapter(int | float if is_a_number else datetime if issubclass(kind, datetime) else kind)
        values = [adapter.validate_python(one) for one in self._values if one is not None]
        return {_with_a_zone(one) if isinstance(one, datetime) else one for one in values}


def _kind_of(value: Any) -> Any:
    if isinstance(value, str):
        return datetime if _TIME.fullmatch(value) else None
    return bool if isinstance(value, bool) else int | float if isinstance(value, int | float) else None


def _is_a_number_in_text(value: Any) -> bool:
    return isinstance(value, str) and bool(_NUMBER.fullmatch(value))


def _with_a_zone(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=UTC)
