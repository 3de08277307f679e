"""The tests that a query puts to a partition's rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.answers import are_cut_off, are_empty
from airflow_provider_rayllm.checkpoint.documents import OTHER_CAUSES, Totals, cause_of
from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checks import measures_of
from airflow_provider_rayllm.status.answers.cells import as_mask, cells_at, contain, is_a_vector
from airflow_provider_rayllm.status.answers.files import PlannedOutput
from airflow_provider_rayllm.status.answers.query import Query
from airflow_provider_rayllm.status.answers.run_answers import Answers
from airflow_provider_rayllm.status.answers.spread import columns_for, measured
from airflow_provider_rayllm.status.partitions import PartitionStatus


@dataclass(frozen=True)
class RowTest:
    columns: list[str]
    passed_by: Callable[[pa.Table], np.ndarray]
    shows: Sequence[str] = ()
    """Columns without which people could not tell why a row passed."""


def may_be_among(query: Query, totals: Totals) -> bool:
    """The stored counts spare reading most partitions and files."""
    counts = {"error": totals.failed, "cut-off": totals.truncated, "empty": totals.empty}
    return bool(counts.get(query.only, totals.rows))


def tests_of(
    query: Query, partition: PartitionStatus, output: PlannedOutput, answers: Answers
) -> Iterator[RowTest]:
    def of_any_answer(test: Callable[[pa.Table], pa.ChunkedArray], *parts: str) -> RowTest:
        groups = [
            [name, *filter(None, (answers.held(f"{name}_{part}") for part in parts))]
            for name in (answers.answer, *answers.others)
        ]
        return RowTest(
            [name for names in groups for name in names],
            lambda table: reduce(np.logical_or, (as_mask(test(table.select(names))) for names in groups)),
        )

    if query.only == "error":
        errors = [f"{name}_error" for name in (answers.answer, *answers.others)]
        yield RowTest(errors, partial(_have_failed, errors, query.cause, bool(output.plan.columns)))
    elif query.only == "cut-off":
        yield of_any_answer(are_cut_off, "finish_reason", "choices")
    elif query.only == "empty":
        yield of_any_answer(
            are_empty, "error", "tool_calls", *(["index", "prompt_tokens"] if output.plan.explosion else [])
        )
    elif query.only == "check":
        yield _fail_a_check(query.check, partition, output)
    if query.of:
        yield RowTest(columns_for(answers, query.of), partial(_are_in_the_bar, query, answers))
    if text := query.search.strip():
        shown = [*answers.telling_columns, answers.error, answers.tool_calls]
        shown += (name for name in answers.beside if not is_a_vector(answers.columns.field(name).type))
        value = [] if is_a_vector(answers.value_type) else [answers.value]
        paths = [*value, *((name,) for name in shown)]

        def have_the_text(table: pa.Table) -> np.ndarray:
            return reduce(np.logical_or, (contain(cells_at(table, path), text) for path in paths))

        yield RowTest([path[0] for path in paths], have_the_text)


def _have_failed(columns: list[str], cause: str, names_its_column: bool, table: pa.Table) -> np.ndarray:
    found = np.zeros(len(table), bool)
    for name in columns:
        errors, start = table[name], f"{name.removesuffix('_error')}: " * names_its_column
        if cause in ("", OTHER_CAUSES):
            found |= as_mask(errors.is_valid())
        else:
            alike = [one for one in errors.drop_null().unique().to_pylist() if start + cause_of(one) == cause]
            found |= as_mask(pc.is_in(errors, pa.array(alike, pa.string())))
    return np.asarray(found)


def _fail_a_check(name: str, partition: PartitionStatus, output: PlannedOutput) -> RowTest:
    measures = {one.check.name: one for one in measures_of(PartitionFiles(output.layout, output.plan, {}))}
    wanted = (one for one in partition.check_results if (one.name == name if name else one.passed is False))
    pairs = [(measures[one.name], one) for one in wanted if one.name in measures]
    columns = [column for measure, _ in pairs for column in measure.columns]
    names = [name for column in columns for name in column.sources]

    def fail(table: pa.Table) -> np.ndarray:
        masks = (as_mask(measure.failing(table, result)) for measure, result in pairs)
        return np.asarray(reduce(np.logical_or, masks, np.zeros(len(table), bool)))

    answer = output.answer
    return RowTest(
        [f"{answer}_error", *names], fail, [one.path[0] for one in columns if one.path[0] != answer]
    )


def _are_in_the_bar(query: Query, answers: Answers, table: pa.Table) -> np.ndarray:
    assert query.of
    cells = measured(answers, query.of, table)
    if query.only == "null":
        return as_mask(pc.and_(cells.is_null(), table[answers.error].is_null()))
    if query.of == "labels":
        return as_mask(pc.equal(cells, query.label))
    numbers = cells.to_numpy(zero_copy_only=False)  # a null is NaN, which is in no range
    low, high = -np.inf if query.low is None else query.low, np.inf if query.high is None else query.high
    return np.asarray((numbers >= low) & (numbers < high))
