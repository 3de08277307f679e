"""Turns what the engine returned into the answer columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import (
    CACHED_TOKENS,
    DEDUPLICATED,
    INPUT_CUT,
    ROW,
    with_bookkeeping,
)
from airflow_provider_rayllm.engines.protocol import Completion
from airflow_provider_rayllm.errors import NotAskedError, RowError
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.tasks.contract import Task


@dataclass(slots=True)
class Outcome:
    result: Completion | RowError
    sampling: SamplingParams | None = None
    deduplicated: bool = False
    is_cut: bool = False
    basis: bytes = b""
    """Of the earlier answers that it was made from."""
    fits_its_key: bool = True
    """If not, a file that the row names has changed since the key was stored."""


def answer_table(task: Task, schema: pa.Schema, outcomes: Sequence[tuple[int, Outcome]]) -> pa.Table:
    """One row for each (row number, outcome), with the bookkeeping columns. Run it off the event loop."""
    records = [{ROW: row, **_record(task, schema, outcome)} for row, outcome in outcomes]
    stored = with_bookkeeping(schema)
    try:
        return pa.Table.from_pylist(records, stored)
    except UnicodeEncodeError:
        return pa.Table.from_pylist([_encodable(task, stored, record) for record in records], stored)


def _record(task: Task, schema: pa.Schema, outcome: Outcome) -> dict[str, Any]:
    name, result = task.name, outcome.result
    if isinstance(result, RowError):
        return {} if isinstance(result, NotAskedError) else _failure(name, str(result))
    cells = task.cells(result, outcome.sampling, schema)
    return {
        f"{name}_prompt_tokens": result.prompt_tokens,
        f"{name}_generated_tokens": sum(choice.generated_tokens for choice in result.choices),
        CACHED_TOKENS: 0 if outcome.deduplicated else result.cached_tokens,
        DEDUPLICATED: outcome.deduplicated and f"{name}_error" not in cells,
        INPUT_CUT: outcome.is_cut,
        **task.by_the_model,
        **cells,
    }


def _failure(name: str, message: str) -> dict[str, Any]:
    return {
        f"{name}_error": message[:2000].encode(errors="replace").decode(),
        f"{name}_prompt_tokens": 0,
        f"{name}_generated_tokens": 0,
        CACHED_TOKENS: 0,
        DEDUPLICATED: False,
    }


def _encodable(task: Task, schema: pa.Schema, record: dict[str, Any]) -> dict[str, Any]:
    try:
        pa.Table.from_pylist([record], schema)
    except UnicodeEncodeError:
        reason = "The answer is not valid Unicode: it has half of a surrogate pair."
        return {ROW: record[ROW]} | _failure(task.name, reason)
    return record
