"""What the rest of the product asks of a kind of check."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.review import CheckResult
from airflow_provider_rayllm.checks.columns import Column
from airflow_provider_rayllm.io.storage.values import python_values
from airflow_provider_rayllm.spec.checks import Check


class Measure(ABC):
    """Its constructor raises `ConfigError` for columns that it cannot use. It keeps no rows."""

    check: Check
    columns: list[Column]
    """`columns.read` gives the batches for these. Any table with the output's columns will do too."""

    @abstractmethod
    def add(self, batch: pa.Table) -> None: ...

    @abstractmethod
    def result(self) -> CheckResult:
        """Of all that was added."""

    @abstractmethod
    def failing(self, batch: pa.Table, result: CheckResult) -> pa.Array:
        """For each row, whether it counts against ``result``, which may be a stored one. Never null."""

    def _result(self, value: float | None, detail: str, **more: Any) -> CheckResult:
        given = self.check.model_dump(include={"name", "type", "severity", "at_least", "at_most"})
        result = CheckResult(**given, value=value, detail=detail, **more)
        if value is not None:
            result.passed = result.margin >= 0
        return result


def count(mask: pa.Array) -> int:
    return int(pc.sum(mask).as_py() or 0)


def for_each_value(cells: pa.Array, function: Callable[[Any], Any], gives: pa.DataType) -> pa.Array:
    """Python sees each distinct value once, and null too."""
    values = pc.unique(cells)
    return pa.array(map(function, python_values(values)), gives).take(pc.index_in(cells, values))
