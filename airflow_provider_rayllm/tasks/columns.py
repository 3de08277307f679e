"""The columns that a job adds to its input."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ANSWERED_BY
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.storage.values import is_list
from airflow_provider_rayllm.spec.columns import about, named_by
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of


def row_sampling_fields(spec: Step, input_schema: pa.Schema, scanned: Collection[str] = ()) -> set[str]:
    """What rows may set, by the types of ``sampling_column`` and of a batch line's body, or by a scan."""
    fields = set(_struct_fields(input_schema, spec.sampling_column))
    body = _struct_fields(input_schema, spec.input_column)
    in_body = {*body, *(scanned if spec.input_column.casefold() == "body" else ())}
    if "input" in body and is_list(body["input"]):
        in_body.add("inputs")
    if spec.prompt_template == "{input}" or in_body & {"model", "messages"}:
        fields |= in_body & {"tools", "dimensions", "inputs"}
    return fields


def _struct_fields(schema: pa.Schema, column: str | None) -> dict[str, pa.DataType]:
    kind = schema.field(column).type if column in schema.names else pa.null()
    return {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}


def answer_schema(spec: Step, row_fields: Collection[str] = ()) -> pa.Schema:
    """``row_fields`` are the sampling fields that rows may set for themselves."""
    name, own = spec.output_column, task_of(spec).columns(row_fields)
    shared = {
        name: own[name],
        f"{name}_finish_reason": pa.string(),
        f"{name}_prompt_tokens": pa.int32(),
        f"{name}_generated_tokens": pa.int32(),
        f"{name}_error": pa.string(),
    }
    return pa.schema(shared | own | ({name + ANSWERED_BY: pa.string()} if spec.proxy else {}))


def earlier_answers(steps: Sequence[Step]) -> list[dict[str, int]]:
    """For each step, the answer columns of earlier ones that it uses, each with its step's number."""
    owners, found = dict[str, int](), []
    for number, step in enumerate(steps):
        found.append({name: owners[name] for name in named_by(step, owners)})
        with about(step):
            names = answer_schema(step).names
            if taken := [name for name in owners if name.lower() in map(str.lower, names)]:
                other = steps[owners[taken[0]]].output_column
                raise ConfigError(f"The column {other!r} writes {taken[0]!r} too. Rename one of them.")
        owners |= dict.fromkeys(names, number)
    return found


def needed_of_the_input(steps: Sequence[Step]) -> list[str]:
    pairs = zip(steps, earlier_answers(steps), strict=True)
    names = (name for step, uses in pairs for name in step.needed_columns if not find_column(name, [*uses]))
    return list(dict.fromkeys(names))


def with_earlier_columns(inputs: pa.Schema, answers: Iterable[pa.Field], used: Collection[str]) -> pa.Schema:
    """What a step can name. An answer hides a column of the input that the output leaves out."""
    hidden = {name.lower() for name in used}
    own = [field for field in inputs if field.name.lower() not in hidden]
    return pa.schema([*own, *(field for field in answers if field.name in used)])


def stand_in(name: str, kind: pa.DataType) -> Any:
    """For an earlier answer, with the same parts."""
    if pa.types.is_struct(kind):
        return {field.name: stand_in(f"{name}.{field.name}", field.type) for field in kind}
    return [stand_in(f"{name}[0]", kind.value_type)] if is_list(kind) else f"<{name}>"


def refuse_clashes(input_columns: Iterable[str], answers: pa.Schema) -> None:
    # DuckDB and Spark do not tell names apart by their case.
    added = {name.lower() for name in answers.names}
    if clashes := [name for name in input_columns if name.lower() in added]:
        raise ConfigError(
            f"The input already has {', '.join(map(repr, clashes))}, which the job would add. "
            f"Set output_column to another name than {answers.names[0]!r}."
        )
