"""The conditions of ``filters``, on cells as a source gives them."""

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.io.columns import find_column, match_columns
from airflow_provider_rayllm.io.sources.times import readings
from airflow_provider_rayllm.io.storage.values import Float32, as_float32
from airflow_provider_rayllm.spec.selection import Condition

_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)
_NUMBER, _DATE = re.compile(r"\s*-?\d+(\.\d+)?\s*"), re.compile(r"\d{4}-\d\d-\d\d")
_YEAR_FIRST, _YEAR_OR_MONTH = re.compile(r"\d{4}[-/]|\d{8}T"), re.compile(r"\d{4}(-\d\d)?")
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
    def __init__(
        self, groups: Sequence[Sequence[Condition]], schema: pa.Schema, setting: str = "filters"
    ) -> None:
        """Raises for a column or a field that ``schema`` lacks."""
        self._groups = [[_Test(condition, schema, setting) for condition in group] for group in groups]
        self.columns = [test.column for group in self._groups for test in group]

    def passes(self, cells: Mapping[str, Any]) -> bool:
        return not self._groups or any(all(test(cells) for test in group) for group in self._groups)

    def compared_anew(self, folders: Mapping[str, str | None]) -> str | None:
        """A name whose condition may take other rows than it did for a stored plan."""
        return next(
            (one.name for group in self._groups for one in group if one.is_compared_anew(folders)), None
        )


def column_of(name: str, columns: Sequence[str]) -> tuple[str, list[str]]:
    """The column, and the fields below it. A column's own name may hold dots."""
    first, *fields = [name] if find_column(name, columns) else name.split(".")
    return match_columns([first], columns)[first], fields


class _Test:
    def __init__(self, condition: Condition, schema: pa.Schema, setting: str) -> None:
        self.name, self._operator, value = condition
        self._about = f"{setting}: {self.name}"
        self.column, self._fields = column_of(self.name, schema.names)
        kind = schema.field(self.column).type
        for field in self._fields:
            names = [one.name for one in kind] if pa.types.is_struct(kind) else []
            if field not in names:
                raise ConfigError(f"{self._about} has no field {field!r}. {did_you_mean(field, names)}")
            kind = kind.field(field).type
        self._kind, self._is_ordered = kind, self._operator[0] in "<>"
        self._values: list[Any] = value if isinstance(value, list) else [value]
        self._given: list[Any] = [one for one in self._values if one is not None]
        # Every cell of a CSV file is text, so a number or a time in the condition says how to read it.
        self._text_as = next(filter(None, map(_kind_of, self._given)), None)
        self._is_of_times = bool(self._given) and all(map(_is_a_time, self._given))
        self._values_as: Callable[[Any], set[Any]] = functools.cache(self._convert_the_values)

    def __call__(self, cells: Mapping[str, Any]) -> bool:
        cell = cells[self.column]
        for field in self._fields:
            cell = cell.get(field) if isinstance(cell, dict) else None
        try:
            if isinstance(cell, str):
                if self._is_of_times and cell.strip():
                    return self._holds_for_a_time(cell)
                if self._text_as or self._is_of_times:
                    cell = _adapter(self._text_as).validate_python(cell) if cell.strip() else None
                elif self._is_ordered:
                    self._refuse_two_orders(cell)
            if cell is None:  # as in pandas
                return self._operator == ("in" if None in self._values else "not in")
            return self._holds(_with_a_zone(cell) if isinstance(cell, datetime) else cell)
        except ConfigError:
            raise
        except (ValueError, TypeError):
            raise ConfigError(
                f"{self._about} holds {cell!r:.100}, which cannot be compared with "
                f"{next(iter(self._values), [])!r:.100}. Give a value of the column's type."
            ) from None

    def _holds(self, cell: Any) -> bool:
        values = self._values_as(type(cell))
        if self._operator.endswith("in"):
            return (cell in values) == (self._operator == "in")
        return bool(_OPERATORS[self._operator](cell, next(iter(values))))

    def _holds_for_a_time(self, cell: str) -> bool:
        verdicts = set(map(self._holds, readings(cell)))
        if len(verdicts) == 1:
            return verdicts.pop()
        if not (self._is_ordered or any(map(str.isdigit, cell))):  # a word equals no time
            return self._holds(cell)
        doubt = "whose day and month could be either way round" if verdicts else "which is no known date"
        raise ConfigError(
            f"{self._about} holds {cell!r:.100}, {doubt}, so it cannot be compared with "
            f"{self._given[0]!r}. Write the column's dates as 2026-12-01 or 2026-12-01T10:00:00+01:00. "
            "A CSV file's word for no value goes in null_values of input_options."
        )

    def _refuse_two_orders(self, cell: str) -> None:
        """A value that Airflow has rendered is text, and so is a CSV file's cell."""
        compare, [value] = _OPERATORS[self._operator], self._values
        if not _NUMBER.fullmatch(cell):
            if readings(cell) and not (_YEAR_OR_MONTH.fullmatch(value) and _DATE.match(cell)):
                raise ConfigError(
                    f"{self._about} holds the date {cell!r:.100}, which would sort against {value!r} "
                    "by the alphabet. Write the condition's value as 2026-12-01."
                )
        elif _NUMBER.fullmatch(value) and compare(cell, value) != compare(Decimal(cell), Decimal(value)):
            raise ConfigError(
                f"{self._about} holds the text {cell!r:.100}, which sorts against the text {value!r} "
                f"otherwise than the numbers do. To compare numbers, write {Decimal(value)} without quotes."
            )

    def _convert_the_values(self, kind: type) -> set[Any]:
        if issubclass(kind, datetime):
            return {time for [time] in (readings(str(one)) for one in self._given)}
        adapter = _adapter(int | float if kind in (int, float, Float32) else kind)
        values = {adapter.validate_python(one) for one in self._given}
        return set(map(as_float32, values)) if kind is Float32 else values

    def is_compared_anew(self, folders: Mapping[str, str | None]) -> bool:
        """Release 7d99990 took most dates for text or for seconds, and a float32 for a float64."""
        if pa.types.is_float32(self._kind):
            return any(isinstance(one, str) or as_float32(one) != one for one in self._given)
        texts = list(map(str, self._given))
        if pa.types.is_timestamp(self._kind):
            return any(map(str.isdigit, texts))
        if self.column in folders and all(map(_DATE.fullmatch, [*texts, str(folders[self.column])])):
            return False
        may_be_times = self._is_of_times or (self._is_ordered and not self._text_as and readings(texts[0]))
        return bool(may_be_times) and not pa.types.is_temporal(self._kind)


def _kind_of(value: Any) -> Any:
    return bool if isinstance(value, bool) else int | float if isinstance(value, int | float) else None


def _is_a_time(value: Any) -> bool:
    return isinstance(value, str) and bool(_YEAR_FIRST.match(value) and readings(value))


def _with_a_zone(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=UTC)
