"""Single rows, as people are shown them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.status.answers.cells import shown
from airflow_provider_rayllm.status.answers.run_answers import Answers


@dataclass(frozen=True)
class Row:
    cells: dict[str, str | None]
    """Of the input."""
    answer: str | None
    error: str | None
    finish_reason: str | None
    generated_tokens: int | None
    tool_calls: str | None


def columns_of_a_row(answers: Answers, columns: Sequence[str]) -> list[str]:
    parts = ("error", "finish_reason", "generated_tokens", "tool_calls")
    return [*columns, answers.value[0], *(f"{answers.answer}_{part}" for part in parts)]


def rows_of(answers: Answers, table: pa.Table, columns: Sequence[str]) -> list[Row]:
    *_, error, reason, tokens, calls = (table[name] for name in columns_of_a_row(answers, ()))
    inputs = {name: shown(table[name]) for name in columns}
    cells = [{name: texts[at] for name, texts in inputs.items()} for at in range(len(table))]
    values = shown(answers.values(table))
    return list(map(Row, cells, values, shown(error), shown(reason), tokens.to_pylist(), shown(calls)))


def rows_at(
    answers: Answers, sizes: Sequence[int], positions: Sequence[int], columns: Sequence[str] = ()
) -> list[Row]:
    """``sizes`` are the numbers of rows in the run's files."""
    starts = np.cumsum([0, *sizes])
    wanted = np.unique(np.array(positions, np.int64))
    numbers = np.searchsorted(starts, wanted, side="right") - 1

    def read(number: int) -> dict[int, Row]:
        found, start, own = dict[int, Row](), int(starts[number]), wanted[numbers == number]
        for table in answers.files[number].tables(columns_of_a_row(answers, columns)):
            if len(some := own[(own >= start) & (own < start + len(table))]):
                found |= zip(some.tolist(), rows_of(answers, table.take(some - start), columns), strict=True)
            if (start := start + len(table)) > own[-1]:
                break
        return found

    found = {at: row for some in map_calls(read, np.unique(numbers).tolist()) for at, row in some.items()}
    return [found[position] for position in positions]
