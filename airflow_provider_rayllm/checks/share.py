"""The share of rows that meet a condition."""

from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.review import CheckResult
from airflow_provider_rayllm.checks.columns import Column
from airflow_provider_rayllm.checks.measure import Measure, count, for_each_value
from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.io.sources.filters import Filters
from airflow_provider_rayllm.io.storage.values import python_values
from airflow_provider_rayllm.spec.checks import ShareCheck
from airflow_provider_rayllm.spec.selection import Condition

_KERNELS = {"=": "equal", "==": "equal", "!=": "not_equal"}
_KERNELS |= {"<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}


class Share(Measure):
    check: ShareCheck

    def __init__(self, check: ShareCheck, files: PartitionFiles) -> None:
        self.check, self._rows, self._met = check, 0, 0
        self._groups = [[_Test(condition, files) for condition in group] for group in check.where]
        self.columns = [test.column for group in self._groups for test in group]

    def add(self, batch: pa.Table) -> None:
        asked = self._is_asked(batch)
        self._rows, self._met = (
            self._rows + count(asked),
            self._met + count(pc.and_(asked, self._meets(batch))),
        )

    def _is_asked(self, batch: pa.Table) -> pa.Array:
        """For any of the answers that the condition names."""
        answers = [column for column in self.columns if column.error] or self.columns
        return reduce(pc.or_, (column.is_asked(batch) for column in answers))

    def result(self) -> CheckResult:
        groups = (" and ".join(test.described for test in group) for group in self._groups)
        detail = f"{self._met:,} of {self._rows:,} rows have {' or '.join(groups):.200}"
        return self._result(self._met / self._rows if self._rows else None, detail)

    def failing(self, batch: pa.Table, result: CheckResult) -> pa.Array:
        at_least, at_most = self.check.at_least, self.check.at_most
        are_too_many = at_least is None or (at_most is not None and (result.value or 0) > at_most)
        meets = self._meets(batch)
        return pc.and_(self._is_asked(batch), meets if are_too_many else pc.invert(meets))

    def _meets(self, batch: pa.Table) -> pa.Array:
        """A row in doubt counts against the check, and an error row never helps to reach ``at_least``."""
        wants_many = self.check.at_least is not None

        def verdicts(test: _Test) -> pa.Array:
            return pc.and_kleene(test(batch), test.column.is_good(batch)) if wants_many else test(batch)

        groups = (reduce(pc.and_kleene, map(verdicts, group)) for group in self._groups)
        return reduce(pc.or_kleene, groups).fill_null(not wants_many)


class _Test:
    """One condition, as ``filters`` reads it. It is null for a cell that cannot be compared."""

    def __init__(self, condition: Condition, files: PartitionFiles) -> None:
        name, self._operator, self._value = condition
        self.column = column = Column(files, name)
        self.described = f"{name} {self._operator} {self._value!r}"
        self._filter = Filters([[("cell", self._operator, self._value)]], pa.schema({"cell": column.type}))
        values = self._value if isinstance(self._value, list) else [self._value]
        # Models put white space around an answer, which the other checks and the report ignore too.
        self._trims = bool(column.error) and all(str(one) == str(one).strip() for one in values)
        if column.labels and self._operator[0] not in "<>":
            for value in (one for one in values if one not in (None, "") and str(one) not in column.labels):
                raise ConfigError(f"{name} is never {value!r}. {did_you_mean(str(value), column.labels)}")
        if pa.types.is_primitive(column.type):
            zero = pa.Array.from_buffers(column.type, 1, [None, pa.py_buffer(bytes(16))])
            if self._holds(python_values(zero)[0]) is None:
                raise ConfigError(f"{name} is of the type {column.type}. Give it such a value, not {values}.")

    def _holds(self, cell: Any) -> bool | None:
        try:
            return self._filter.passes({"cell": cell})
        except ConfigError:
            return None

    def __call__(self, batch: pa.Table) -> pa.Array:
        cells, operator, value = self.column.cells(batch), self._operator, self._value
        if self._trims and cells.type == pa.string():
            cells = pc.utf8_trim_whitespace(cells)
        # Nearly every such cell is another, and Arrow compares them as the filter does.
        is_a_float = cells.type == pa.float64() and type(value) in (int, float)
        is_a_word = isinstance(value, str) and not value[:1].isdigit() and operator[0] in "=!"
        if is_a_float or (is_a_word and cells.type == pa.string()):
            return pc.call_function(_KERNELS[operator], [cells, pa.scalar(value, cells.type)]).fill_null(
                False
            )
        return for_each_value(cells, self._holds, pa.bool_())
