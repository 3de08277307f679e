"""The columns that a job adds to its input."""

from collections.abc import Collection, Iterable

import pyarrow as pa

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.values import is_list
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
    return pa.schema(shared | own)


def refuse_clashes(input_columns: Iterable[str], answers: pa.Schema) -> None:
    # DuckDB and Spark do not tell names apart by their case.
    added = {name.lower() for name in answers.names}
    if clashes := [name for name in input_columns if name.lower() in added]:
        raise ConfigError(
            f"The input already has {', '.join(map(repr, clashes))}, which the job would add. "
            f"Set output_column to another name than {answers.names[0]!r}."
        )
