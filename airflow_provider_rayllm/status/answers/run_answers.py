"""The answers of one run: those that an output has now, or those that they replace."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.plan import Plan, decode_schema
from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.status.answers.cells import cells_at
from airflow_provider_rayllm.status.answers.files import AnswerFile, PlannedOutput, SetAsideFile
from airflow_provider_rayllm.status.partitions import PartitionStatus
from airflow_provider_rayllm.status.plans import load_plan, telling_column
from airflow_provider_rayllm.tasks.placeholders import Placeholders

_AN_ID = re.compile(r"(.*[_ ])?id", re.IGNORECASE)
_MOST_TELLING_COLUMNS = 4


@dataclass(frozen=True)
class Answers:
    name: str
    files: Sequence[AnswerFile]
    columns: pa.Schema
    """What the files hold."""
    answer: str
    """The answer's column. Its name starts those of its error, its tokens and the like."""
    value: tuple[str, ...]
    """What counts as the answer: a column, and then any fields within it."""
    asked: tuple[str, ...]
    """The columns that the requests were made from, the telling one first. The files may lack them."""
    settings: dict[str, Any]
    telling: str = ""
    """The input column by which people know a row, among those that the files hold."""

    @property
    def error(self) -> str:
        return f"{self.answer}_error"

    @property
    def tool_calls(self) -> str:
        return f"{self.answer}_tool_calls"

    @property
    def value_type(self) -> pa.DataType:
        return self.values(self.columns.empty_table()).type

    def values(self, table: pa.Table) -> pa.ChunkedArray:
        return cells_at(table, self.value)

    def held(self, name: str) -> str | None:
        """As the files spell it."""
        return find_column(name, self.columns.names)

    def column(self, name: str) -> str:
        if found := self.held(name):
            return found
        raise ConfigError(f"{self.name} has no column {name!r}. {did_you_mean(name, self.columns.names)}")

    @property
    def telling_columns(self) -> list[str]:
        """Those by which people know a row: its id, and what it asked."""
        ids = [name for name in self.columns.names if _AN_ID.fullmatch(name)]
        # In OpenAI's results, the id and the custom_id are one.
        asked = list(filter(None, map(self.held, [*self.asked, *[self.telling] * (self.telling not in ids)])))
        return list(dict.fromkeys([*ids[:1], *asked]))[:_MOST_TELLING_COLUMNS]

    @property
    def is_json_text(self) -> bool:
        structure = self._structure.keys() & {"json", "json_schema", "json_object"}
        return bool(structure) and self.value == (self.answer,) and self.value_type == pa.string()

    @property
    def has_named_labels(self) -> bool:
        is_a_choice = self.settings.get("task") == "classify" or bool(self._structure.get("choice"))
        return is_a_choice and self.value == (self.answer,)

    @property
    def _structure(self) -> dict[str, Any]:
        return self.settings.get("sampling_params.structured_outputs") or {}

    def of_column(self, name: str) -> "Answers":
        """With another of the job's columns as the answer, or a field such as ``response.total``."""
        if not name:
            return self
        first, *fields = [name] if self.held(name) else name.split(".")
        column = self.column(first)
        kind = self.columns.field(column).type
        for field in fields:
            if field not in (known := [one.name for one in kind] if pa.types.is_struct(kind) else []):
                raise ConfigError(f"{name} is no field in {self.name}. {did_you_mean(field, known)}")
            kind = kind.field(field).type
        answer = column if f"{column}_error" in self.columns.names else self.answer
        return replace(self, answer=answer, value=(column, *fields))


def open_partition(storage: Store, partition: PartitionStatus) -> PlannedOutput | None:
    plan = load_plan(storage, partition)
    return PlannedOutput(storage, partition.layout, plan) if plan else None


def answers_in(output: PlannedOutput) -> Answers:
    plan, answer = output.plan, output.plan.spec.output_column
    settings = plan.settings | plan.selection.selection
    folder, telling = output.layout.folder, telling_column(plan)
    return Answers(folder, output.files(), output.columns, answer, (answer,), _asked(plan), settings, telling)


def replaced_by(output: PlannedOutput, partition: PartitionStatus) -> Answers | None:
    """The published files while their replacement waits, and after that what was set aside."""
    storage, layout, name = output.storage, output.layout, f"the run that {output.layout.folder} replaces"
    published = partition.state and partition.state.published
    if published and (plan := Plan.load(storage, layout.plan(published))):
        return replace(answers_in(PlannedOutput(storage, layout, plan)), name=name)
    # Under the same settings, they are the answers of rows that left the input.
    runs = [one for one in output.plan.set_aside if one.settings != output.plan.settings]
    runs.sort(key=lambda one: one.replaced_at, reverse=True)
    latest = [one for one in runs if one.settings == runs[0].settings]
    files = [SetAsideFile(output, path) for one in latest for path in output.store.replaced.paths(one.key)]
    if not files:
        return None
    answer, schema = output.plan.spec.output_column, decode_schema(latest[0].answer_schema)
    columns = pa.schema([one.with_name(answer + one.name.removeprefix(schema.names[0])) for one in schema])
    return Answers(name, files, columns, answer, (answer,), (), latest[0].settings)


def together(name: str, parts: Sequence[Answers]) -> Answers:
    """Several partitions as one, with the settings of the last."""
    last = parts[-1]
    if other := next((one for one in parts if one.answer != last.answer), None):
        raise ConfigError(
            f"The answer's column is {other.answer!r} in {other.name}, and {last.answer!r} in {last.name}. "
            "Compare one partition at a time."
        )
    columns = pa.schema({field.name: field.type for one in parts for field in one.columns})
    return replace(last, name=name, files=[file for one in parts for file in one.files], columns=columns)


def _asked(plan: Plan) -> tuple[str, ...]:
    try:
        step = JobSpec.parse(plan.spec.model_dump())
        names = Placeholders(
            step, step.columns_for_requests(plan.input_columns, plan.partition_values)
        ).columns
    except ConfigError:  # a newer release wrote the settings
        names = []
    first = plan.spec.input_column or telling_column(plan)
    return tuple(dict.fromkeys(find_column(name, plan.input_columns) or name for name in [first, *names]))
