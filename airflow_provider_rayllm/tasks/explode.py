"""Which of a job's answers ``explode`` takes apart."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.explosion import Explosion
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.columns import earlier_answers
from airflow_provider_rayllm.tasks.json_types import as_validated, read_json
from airflow_provider_rayllm.tasks.structured import typed


def explosion_of(steps: Sequence[Step], answers: pa.Schema) -> Explosion:
    """Raises `ConfigError` unless exactly one answer has samples or a list."""
    found = [
        (number, Explosion(answer=step.output_column, path=path))
        for number, step in enumerate(steps)
        if step.task == "generate"
        for path in lists_in(step.output_column, answers)
    ]
    if not found:
        raise ConfigError(
            "explode needs several samples or a list. Set n in sampling_params, or give output_schema or a "
            "row function's return type that is a list or has one. Otherwise remove explode."
        )
    if len(found) > 1:
        names = " and ".join(".".join(one.path) for _, one in found)
        raise ConfigError(
            f"explode takes one list, and the answers have {names}. Ask for one, or remove explode."
        )
    number, explosion = found[0]
    for step, uses in zip(steps, earlier_answers(steps), strict=True):
        if number in uses.values():
            raise ConfigError(
                f"{step.output_column} uses {explosion.answer}, and would be asked once and not for each of "
                "the rows that explode makes of that. Ask it in a second job, which reads this one's output."
            )
    if explosion.index.lower() in map(str.lower, answers.names):
        raise ConfigError(f"explode adds {explosion.index!r}, and so does a column. Rename that column.")
    return explosion


def lists_in(name: str, answers: pa.Schema) -> Iterator[list[str]]:
    if f"{name}_choices" in answers.names:
        yield [f"{name}_choices"]
        return
    column = f"{name}_parsed" if f"{name}_parsed" in answers.names else name
    if pa.types.is_list(kind := answers.field(column).type):
        yield [column]
    elif pa.types.is_struct(kind):
        yield from ([column, field.name] for field in kind if pa.types.is_list(field.type))


def typed_sample(schema: dict[str, Any], text: str, kind: pa.DataType) -> Any:
    """Null for one that its row's error tells of, or that calls a tool."""
    try:
        return _typed(schema, text, kind)
    except RowError:
        return None


def with_unfit_samples_failed(explosion: Explosion, schema: dict[str, Any], saved: pa.Table) -> pa.Table:
    """Only ``explode`` types the later samples, and stored answers may have been made without it."""
    if not (column := explosion.typed_samples(saved.column_names)):
        return saved
    kind, name = saved[column].type, f"{explosion.answer}_error"

    def error_in(choices: pa.ListScalar) -> str | None:
        for number, choice in enumerate(choices.values or ()):
            if number and not ("tool_calls" in choice and choice["tool_calls"].is_valid):
                try:
                    _typed(schema, choice["text"].as_py(), kind)
                except RowError as error:
                    return str(error)
        return None

    rows = zip(saved[name].to_pylist(), saved[explosion.path[0]], strict=True)
    errors = pa.array([error or error_in(choices) for error, choices in rows], saved[name].type)
    return saved.set_column(saved.column_names.index(name), name, errors)


def _typed(schema: dict[str, Any], text: str, kind: pa.DataType) -> Any:
    try:
        value = as_validated(read_json(text), schema, schema)
    except (ValueError, TypeError):
        return None
    return typed(value, kind)
