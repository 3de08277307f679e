"""Single rows, as people are shown them."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.status.answers.cells import shown
from airflow_provider_rayllm.status.answers.files import FILES_AT_ONCE, AnswerFile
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


def _columns_of_a_row(answers: Answers, columns: Sequence[str]) -> list[str]:
    parts = ("error", "finish_reason", "generated_tokens", "tool_calls")
    return [*columns, answers.value[0], *(f"{answers.answer}_{part}" for part in parts)]


def _rows_of(answers: Answers, table: pa.Table, columns: Sequence[str]) -> list[Row]:
    *_, error, reason, tokens, calls = (table[name] for name in _columns_of_a_row(answers, ()))
    inputs = {name: shown(table[name]) for name in columns}
    cells = [{name: texts[at] for name, texts in inputs.items()} for at in range(len(table))]
    values = shown(answers.values(table))
    return list(map(Row, cells, values, shown(error), shown(reason), tokens.to_pylist(), shown(calls)))


def taken(tables: Iterable[pa.Table], positions: Sequence[int] | np.ndarray) -> Iterator[pa.Table]:
    """The rows at these rising positions. Nothing past the last is read."""
    wanted, start = np.asarray(positions, np.int64), 0
    for table in tables if len(wanted) else ():
        if len(some := wanted[(wanted >= start) & (wanted < start + len(table))]):
            yield table.take(some - start)
        if (start := start + len(table)) > wanted[-1]:
            return


def rows_in(answers: Answers, file: AnswerFile, wanted: np.ndarray, columns: Sequence[str]) -> list[Row]:
    tables = taken(file.tables(_columns_of_a_row(answers, columns)), wanted)
    found = [row for table in tables for row in _rows_of(answers, table, columns)]
    if len(found) < len(wanted):
        raise StorageError(f"A job has replaced a file of {answers.name} while it was read. Try again.")
    return found


def rows_at(
    answers: Answers, sizes: Sequence[int], positions: Sequence[int], columns: Sequence[str] = ()
) -> list[Row]:
    """``sizes`` are the numbers of rows in the run's files."""
    starts, wanted = np.cumsum([0, *sizes]), np.unique(np.array(positions, np.int64))
    numbers = np.searchsorted(starts, wanted, side="right") - 1

    def read(number: int) -> list[Row]:
        return rows_in(answers, answers.files[number], wanted[numbers == number] - starts[number], columns)

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        rows = (row for some in pool.map(read, np.unique(numbers).tolist()) for row in some)
        found = dict(zip(wanted.tolist(), rows, strict=True))
    return [found[position] for position in positions]
