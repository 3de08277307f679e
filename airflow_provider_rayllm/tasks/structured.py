"""Checks an answer against the structure that was asked for."""

import functools
import re
from datetime import date, datetime, time, timedelta
from typing import Any
from uuid import UUID

import pyarrow as pa
from pydantic import TypeAdapter

from airflow_provider_rayllm.engines.protocol import Choice
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.spec.sampling import SamplingParams, StructuredOutputs
from airflow_provider_rayllm.tasks.json_types import fit_to_type, read_json

_FORMATS = {"date": date, "date-time": datetime, "time": time, "duration": timedelta, "uuid": UUID}


def checked(choice: Choice, sampling: SamplingParams | None) -> Any:
    """The answer's JSON value, if it has one. Raises for an answer that must not pass as good."""
    if choice.finish_reason in ("abort", "error"):
        raise RowError(f"The engine ended the answer with {choice.finish_reason!r}.")
    if choice.problem:
        raise RowError(choice.problem)
    structured = sampling and sampling.structured_outputs
    if not structured or choice.tool_calls:
        return None
    if choice.finish_reason == "length":
        raise RowError("The structured answer was cut off. Raise max_tokens, or retry with truncated_rows.")
    if structured.json_schema is not None or structured.json_object:
        return _valid_json(choice.text, structured)
    # With vLLM's enable_in_reasoning, the structure covers the thinking too.
    texts = {choice.text, choice.whole_text or choice.text}
    if structured.choice is not None and texts.isdisjoint(structured.choice):
        raise RowError("The answer is not one of the choices.")
    if structured.regex is not None and not any(re.fullmatch(structured.regex, text) for text in texts):
        raise RowError("The answer does not match the regex.")
    return None


def is_cut_off_unasked(choice: Choice, sampling: SamplingParams | None) -> bool:
    return choice.finish_reason == "length" and sampling is not None and not sampling.has_a_chosen_limit


@functools.cache
def _formats() -> Any:
    """As pydantic reads the types that it gives these formats."""
    import jsonschema

    def is_valid(adapter: TypeAdapter[Any], value: Any) -> bool:
        return not isinstance(value, str) or adapter.validate_python(value) is not None

    checker = jsonschema.FormatChecker(())
    for name, kind in _FORMATS.items():
        checker.checks(name, ValueError)(functools.partial(is_valid, TypeAdapter(kind)))
    return checker


def _valid_json(text: str, structured: StructuredOutputs) -> Any:
    import jsonschema
    from referencing import Registry

    try:
        value = read_json(text)
    except (ValueError, RecursionError) as error:
        raise RowError(f"The answer is not valid JSON: {error}") from None
    schema = structured.json_schema or {}
    try:
        # With an empty registry, a schema that a row supplied cannot make us fetch an address.
        validator = jsonschema.validators.validator_for(schema)(
            schema, registry=Registry(), format_checker=_formats()
        )
        problem = next(validator.iter_errors(value), None)
    except Exception as error:  # a wrong schema fails in many ways
        raise RowError(f"The JSON schema cannot be checked: {error}") from None
    if problem:
        raise RowError(f"The answer breaks the JSON schema at {problem.json_path}: {problem.message[:300]}")
    return value


def typed(value: Any, kind: pa.DataType) -> Any:
    try:
        fitted = fit_to_type(value, kind)
        pa.scalar(fitted, kind)
    except (pa.ArrowException, OverflowError, TypeError, ValueError, AttributeError) as error:
        raise RowError(f"The answer does not fit the typed column: {error}") from None
    return fitted
