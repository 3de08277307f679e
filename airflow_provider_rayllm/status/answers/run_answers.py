"""The answers of one run: those that an output has now, or those that they replace."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.plan import COLUMNS, Plan, decode_schema
from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.status.answers.cells import cells_at
from airflow_provider_rayllm.status.answers.files import AnswerFile, PlannedOutput, SetAsideFile
from airflow_provider_rayllm.status.partitions import PartitionStatus
from airflow_provider_rayllm.status.plans import load_plan, telling_column
from airflow_provider_rayllm.tasks import answers_with
from airflow_provider_rayllm.tasks.explode import lists_in, typed_sample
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
    others: tuple[str, ...] = ()
    """The rest of ``output_columns``, until one is chosen."""

    @property
    def error(self) -> str:
        return f"{self.answer}_error"

    @property
    def tool_calls(self) -> str:
        return f"{self.answer}_tool_calls"

    @property
    def beside(self) -> list[str]:
        """The other answers and their errors."""
        return [column for name in self.others for column in (name, f"{name}_error")]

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
        is_a_choice = answers_with(self.settings.get("task")) == "a label" or bool(
            self._structure.get("choice")
        )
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
        return replace(self, answer=answer, value=(column, *fields), others=())


def open_partition(storage: Store, partition: PartitionStatus, column: str = "") -> PlannedOutput | None:
    plan = load_plan(storage, partition)
    return PlannedOutput(storage, partition.layout, plan, column) if plan else None


def answers_in(output: PlannedOutput) -> Answers:
    plan, answer, folder = output.plan, output.answer, output.layout.folder
    settings = plan.settings_of(output.step) | plan.selection.selection
    asked, others = _asked(plan, output.step), tuple(name for name in plan.columns if name != answer)
    return Answers(
        folder,
        output.files(),
        output.rows.schema,
        answer,
        (answer,),
        asked,
        settings,
        telling_column(plan),
        others,
    )


def replaced_by(output: PlannedOutput, partition: PartitionStatus) -> Answers | None:
    """The published files while their replacement waits, and after that what was set aside."""
    storage, layout, name = output.storage, output.layout, f"the run that {output.layout.folder} replaces"
    published = partition.state and partition.state.published
    if published and (plan := Plan.load(storage, layout.plan(published))):
        before = PlannedOutput(storage, layout, plan).with_the_answer_of(output)
        return replace(answers_in(before), name=name) if before else None
    runs, own = output.plan.set_aside, output.plan.settings
    if output.plan.columns:
        runs = [one for one in runs if decode_schema(one.answer_schema).names[0] == output.answer]
        own = own[COLUMNS][output.step]
    # Under the same settings, they are the answers of rows that left the input.
    runs = [one for one in runs if one.settings != own]
    runs.sort(key=lambda one: one.replaced_at, reverse=True)
    latest = [one for one in runs if one.settings == runs[0].settings]
    files = [SetAsideFile(output, path) for one in latest for path in output.store.replaced.paths(one.key)]
    if not files:
        return None
    answer, schema = output.answer, decode_schema(latest[0].answer_schema)
    if (explosion := output.plan.explosion) and explosion.path in lists_in(schema.names[0], schema):
        own = latest[0].settings
        structured = own.get("sampling_params.structured_outputs") or {}
        parse = partial(typed_sample, own.get("output_schema") or structured.get("json_schema") or {})
        files = [replace(file, explode=lambda table: explosion.apply(table, parse)[0]) for file in files]
        schema = explosion.written(schema)
    shared = {name: one for name, one in output.plan.settings.items() if name != COLUMNS}
    settings = shared | latest[0].settings if output.plan.columns else latest[0].settings
    columns = pa.schema([one.with_name(answer + one.name.removeprefix(schema.names[0])) for one in schema])
    return Answers(name, files, columns, answer, (answer,), (), settings)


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


def _asked(plan: Plan, number: int) -> tuple[str, ...]:
    """In the place of an earlier answer stands the input that it was made from."""
    uses = list(plan.columns.values())[number] if plan.columns else {}
    try:
        step = JobSpec.parse(plan.spec.model_dump()).steps[number]
        known = step.columns_for_requests([*plan.input_columns, *uses], plan.partition_values)
        names = Placeholders(step, known).columns
    except ConfigError:  # a newer release wrote the settings
        names = []
    first = plan.spec.of_step(plan.answer_names[number])["input_column"] or telling_column(plan)
    own = [find_column(name, plan.input_columns) or name for name in [first, *names] if name not in uses]
    return tuple(
        dict.fromkeys([*own, *(name for earlier in uses.values() for name in _asked(plan, earlier))])
    )
