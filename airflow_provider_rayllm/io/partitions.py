"""Hive's ``key=value`` folders, and the choice among them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.inputs import DateRange

Values = dict[str, str | None]

NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_DATE = re.compile(r"(\d{4})([-/_]?)(\d\d)\2(\d\d)(?:[T _-]\d.*)?")


def is_partition_folder(name: str) -> bool:
    return name.find("=") > 0


def _decode(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text


def folder_values(folders: Iterable[str]) -> Values:
    pairs = (name.split("=", 1) for name in folders if is_partition_folder(name))
    return {_decode(key): None if value == NULL_FOLDER else _decode(value) for key, value in pairs}


def trailing_values(folder: str) -> Values:
    names = list(takewhile(is_partition_folder, reversed(folder.rstrip("/").split("/"))))
    return folder_values(reversed(names))


def natural_order(name: str) -> tuple[list[Any], str]:
    """``hour=2`` comes before ``hour=10``."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def spells(folder_value: str | None, value: Any) -> bool:
    """Whether a folder's text stands for a value in a file."""
    if folder_value is None:
        return False
    with suppress(ValueError):
        if isinstance(value, datetime):
            return datetime.fromisoformat(folder_value).replace(tzinfo=None) == value.replace(tzinfo=None)
        if isinstance(value, date):
            return _as_date(folder_value) == value
        if isinstance(value, bool):
            return folder_value.lower() == str(value).lower()
        if isinstance(value, int | float):
            return bool(type(value)(folder_value) == value)
        if str(value).isdigit():
            return int(folder_value) == int(value)
    return folder_value == str(value)


def _as_date(text: str | None) -> date | None:
    if match := _DATE.fullmatch(text or ""):
        with suppress(ValueError):
            return date(int(match[1]), int(match[3]), int(match[4]))
    return None


def day_of(values: Values, key: str | None) -> date | None:
    if key is not None:
        return _as_date(values.get(key))
    parts = "-".join((values.get(name) or "").zfill(2) for name in ("year", "month", "day"))
    return next(filter(None, map(_as_date, [*values.values(), parts])), None)


class Selection:
    """All partitions."""

    def takes(self, values: Values) -> bool | None:
        """None if that depends on the folders further down."""
        return True

    def missing(self, found: Sequence[Values]) -> str | None:
        """What was asked for and is not among the selected partitions."""
        return None


def selection(partitions: list[str] | DateRange | None, root_values: Values) -> Selection:
    if isinstance(partitions, DateRange):
        return _Dates(partitions)
    return Selection() if partitions is None else _Named(partitions, root_values)


class _Named(Selection):
    """Names such as ``dt=2026-12-01`` or ``dt=2026-12-01/lang=en``. A bare value is of the first key."""

    def __init__(self, names: list[str], root_values: Values) -> None:
        self._root_values = root_values
        self._wanted: dict[str, Mapping[str | None, str | None]] = {}
        for name in names:
            folders = name.strip("/").split("/")
            if all(map(is_partition_folder, folders)):
                self._wanted[name] = dict(folder_values(folders).items())
            elif len(folders) == 1 and folders[0]:
                self._wanted[name] = {None: _decode(folders[0])}
            else:
                raise ConfigError(f"partitions: {name!r} is not a partition's name, such as dt=2026-12-01.")

    def _matches(self, wanted: Mapping[str | None, str | None], values: Values) -> bool | None:
        if None in wanted:
            below = [value for key, value in values.items() if key not in self._root_values]
            if wanted[None] in self._root_values.values():
                return True
            return below[0] == wanted[None] if below else None
        if any(key in values and values[key] != value for key, value in wanted.items()):
            return False
        return True if all(key in values for key in wanted) else None

    def takes(self, values: Values) -> bool | None:
        verdicts = {self._matches(wanted, values) for wanted in self._wanted.values()}
        return True if True in verdicts else None if None in verdicts else False

    def missing(self, found: Sequence[Values]) -> str | None:
        absent = [
            name
            for name, wanted in self._wanted.items()
            if not any(self._matches(wanted, one) for one in found)
        ]
        return f"the partition {', '.join(absent[:10])}" if absent else None


class _Dates(Selection):
    def __init__(self, dates: DateRange) -> None:
        self._key, self._start, self._end = dates.key, dates.start or date.min, dates.end or date.max
        bounds = {"from": dates.start, "up to": dates.end, "in the key": dates.key}
        self._words = " ".join(f"{words} {bound}" for words, bound in bounds.items() if bound)

    def takes(self, values: Values) -> bool | None:
        if self._key is None:
            day = next(filter(None, map(_as_date, values.values())), None)
            return self._start <= day <= self._end if day else self._takes_year_month_day(values)
        if self._key not in values:
            return None
        day = _as_date(values[self._key])
        if day is None and values[self._key] is not None:
            raise ConfigError(
                f"partitions: {self._key}={values[self._key]} is not a date such as 2026-12-01. "
                "Name another key, or list the partitions."
            )
        return day is not None and self._start <= day <= self._end

    def _takes_year_month_day(self, values: Values) -> bool | None:
        texts = (values.get(key) or "" for key in ("year", "month", "day"))
        known = tuple(map(int, takewhile(str.isdecimal, texts)))
        if not self._start.timetuple()[: len(known)] <= known <= self._end.timetuple()[: len(known)]:
            return False
        return True if len(known) == 3 else None

    def missing(self, found: Sequence[Values]) -> str | None:
        return None if found else f"a partition with a date {self._words}".rstrip()
