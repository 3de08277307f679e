"""The output's columns and fields that checks name, and their cells."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.io.storage.values import is_text
from airflow_provider_rayllm.tasks.json_types import enum_at

_MAY_ANSWER_OUTSIDE_A_CHOICE = ("row_function", "sampling_column")


class Column:
    """One value for each row."""

    def __init__(self, files: PartitionFiles, name: str | None) -> None:
        """By default, the answer."""
        plan, schema = files.plan, files.rows.schema
        if not name and len(plan.columns) > 1:
            raise ConfigError(f"It has several answers. Set column to one of {', '.join(plan.columns)}.")
        self.name = name = name or plan.spec.output_column
        first, *fields = [name] if find_column(name, schema.names) else name.split(".")
        if (top := find_column(first, schema.names)) is None:
            if find_column(first, plan.input_columns):
                way = "Write Parquet" if plan.spec.output_format == "openai" else "Add it to keep_columns"
                raise ConfigError(f"Checks read the output, which leaves out the column {first!r}. {way}.")
            raise ConfigError(f"It has no column {first!r}. {did_you_mean(first, schema.names)}")
        answer = top.removesuffix("_probabilities")
        if answer != top and answer in plan.answer_names and plan.spec.of_step(answer).get("proxy"):
            raise ConfigError(f"{top} is null where the proxy answers. Check {answer}, or remove proxy.")
        kind = schema.field(top).type
        for field in fields:
            if field not in (names := _fields_of(kind)):
                raise ConfigError(f"{name} has no field {field!r}. {did_you_mean(field, names)}")
            kind = kind.field(field).type
        if types.is_nested(kind):
            way = f"a field, such as {name}.{_fields_of(kind)[0]}" if _fields_of(kind) else "another column"
            raise ConfigError(f"{name} holds several values in each row, and a check takes one. Name {way}.")
        self.path, self.type = (top, *fields), _plain(kind)
        answers = plan.written_answers
        errors = (one for one in answers.names if one.endswith("_error") and top in answers.names)
        own = [one for one in errors if one != top and f"{top}_".startswith(one.removesuffix("error"))]
        self.error = max(own, key=len, default=None)
        """The column with the errors of the answer that this is a part of."""
        may_skip = plan.columns or plan.contexts
        self._tokens = self.error.removesuffix("error") + "prompt_tokens" if self.error and may_skip else None
        self.sources = [one for one in (top, self.error, self._tokens) if one]
        """The output's columns that a batch must have."""
        self.labels = _labels_of(plan, answers, top, fields) if kind == pa.string() else []
        """All that it can hold, if the job's settings tell."""

    @property
    def is_a_number(self) -> bool:
        return bool(types.is_integer(self.type) or types.is_floating(self.type))

    def cells(self, batch: pa.Table) -> pa.Array:
        """NaN is null, as it is in JSON."""
        cells = batch[self.path[0]].combine_chunks()
        for field in self.path[1:]:
            cells = pc.struct_field(cells, [field])
        if types.is_decimal(cells.type):  # the direct cast is not always the nearest float
            cells = cells.cast(pa.string())
        if self.is_a_number or self.type == pa.string():
            cells = cells.cast(self.type)
        return pc.if_else(pc.is_nan(cells), None, cells) if types.is_floating(self.type) else cells

    def is_good(self, batch: pa.Table) -> pa.Array:
        """For each row, whether its answer has no error."""
        return batch[self.error].combine_chunks().is_null() if self.error else pa.repeat(True, len(batch))

    def is_asked(self, batch: pa.Table) -> pa.Array:
        """For each row, whether ``when`` lets it through. The others count in no check."""
        if not self._tokens:
            return pa.repeat(True, len(batch))
        return pc.invert(pc.and_(batch[self._tokens].combine_chunks().is_null(), self.is_good(batch)))


def _labels_of(plan: Plan, answers: pa.Schema, column: str, fields: list[str]) -> list[str]:
    if (probabilities := f"{column}_probabilities") in answers.names:
        return _fields_of(answers.field(probabilities).type)
    step = plan.spec.of_step(column) if column in plan.answer_names else {}
    if typed := step.get("output_schema"):
        return enum_at(fields, typed, typed)
    if any(map(step.get, _MAY_ANSWER_OUTSIDE_A_CHOICE)):
        return []
    choices = (step.get("sampling_params", {}).get("structured_outputs") or {}).get("choice") or ()
    return list(dict.fromkeys(text for one in choices for text in (one, one.strip())))


def _fields_of(kind: pa.DataType) -> list[str]:
    return [field.name for field in kind] if types.is_struct(kind) else []


def _plain(kind: pa.DataType) -> pa.DataType:
    if types.is_dictionary(kind):
        return _plain(kind.value_type)
    if is_text(kind) or types.is_null(kind):
        return pa.string()
    return pa.float64() if types.is_decimal(kind) else kind


def read(storage: Store, files: PartitionFiles, columns: Iterable[Column]) -> Iterator[tuple[int, pa.Table]]:
    """Each shard's number, and its rows with only what ``columns`` take."""
    names = [name for column in columns for name in column.sources]
    for number, marker in sorted(files.done.items()):
        if tables := list(files.rows.tables(storage, marker, names, verify=True)):
            yield number, pa.concat_tables(tables)
