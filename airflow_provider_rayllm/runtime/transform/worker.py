"""An actor of Ray Data's pool. Each block has a thread, so the engine never drains between blocks."""

import itertools
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.answers import ROW
from airflow_provider_rayllm.engines.protocol import VECTOR
from airflow_provider_rayllm.io.columns import match_columns
from airflow_provider_rayllm.runtime.logs import log_to_standard_output
from airflow_provider_rayllm.runtime.transform.blocks import Block, BlockAccount, BlockStep
from airflow_provider_rayllm.runtime.transform.checkpoint import KEY
from airflow_provider_rayllm.runtime.transform.columns import StepView, Wide, found_by, key_column
from airflow_provider_rayllm.runtime.transform.engine import SharedEngine
from airflow_provider_rayllm.runtime.transform.plan import Plan
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.answers import Outcome, answer_table
from airflow_provider_rayllm.tasks.columns import row_sampling_fields
from airflow_provider_rayllm.tasks.prompt import PromptBuilder


class VLLMWorker:
    def __init__(self, plan: Plan) -> None:
        """Waits for the resources. Meanwhile Ray Data gives the rows to the workers that have theirs."""
        log_to_standard_output(plan.model.access.secrets)
        self._plan, self._engine = plan, SharedEngine(plan)
        self._embedding_size: int | None = None

    def __call__(self, block: pa.Table) -> pa.Table:
        plan = self._plan
        if not any(name.startswith(KEY) for name in block.column_names):  # it has no rows
            return block
        wide = Wide.of(block, plan, plan.answered_before.union(plan.models))
        for one in plan.passes:
            self._answer(wide, one.steps)
        for number in plan.models:
            wide.answers[number] = task_of(plan.steps[number]).finish(
                wide.answers[number], self._embedding_size
            )
        return replace(wide, keys={}).table()

    def _answer(self, wide: Wide, numbers: Sequence[int]) -> None:
        views = {number: StepView(self._plan, number, wide.inputs.schema) for number in numbers}
        keys, missing = dict[int, list[bytes]](), dict[int, set[int]]()
        for number, view in views.items():
            keys[number], missing[number] = _settle_what_needs_no_engine(wide, number, view)
        rows = sorted(set[int]().union(*missing.values()))
        if not (rows := rows or [0] * self._lacks_a_size(wide, numbers)):
            return
        steps = {}
        for number, view in views.items():
            needed = match_columns(PromptBuilder(view.step, None, view.known.names).columns, view.known.names)
            table = view.table(wide).select(list(dict.fromkeys(needed.values()))).take(rows)
            steps[number] = BlockStep(table, [keys[number][row] for row in rows], wide.answers[number].schema)
        cells = itertools.product(rows, numbers)
        answered = frozenset(at for at, (row, number) in enumerate(cells) if row not in missing[number])
        has_answers = any(wide.answers[number][0].null_count < len(wide.inputs) for number in numbers)
        fields = {
            name for view in views.values() for name in row_sampling_fields(view.step, wide.inputs.schema)
        }
        fresh, limits = self._engine.answer(
            BlockAccount(Block(uuid.uuid4().hex, steps, answered), has_answers), fields
        )
        self._embedding_size = limits.embedding_size
        for number, tables in fresh.items():
            for table in [pa.concat_tables(tables)] if tables else ():
                places = [rows[at] for at in table[ROW].to_pylist()]
                wide.answers[number] = _with_rows(wide.answers[number], places, table)

    def _lacks_a_size(self, wide: Wide, numbers: Sequence[int]) -> bool:
        """Only an engine can tell that of vectors which are all null."""
        step = self._plan.steps[numbers[0]]
        is_needed = task_of(step).pooling == VECTOR and not (step.endpoint or self._embedding_size)
        return is_needed and any(wide.answers[one][0].null_count == len(wide.inputs) for one in numbers)

    def __del__(self) -> None:
        with suppress(Exception):  # Ray ends the engine in any case, only less gently
            self._engine.close()


def _settle_what_needs_no_engine(wide: Wide, number: int, view: StepView) -> tuple[list[bytes], set[int]]:
    """Returns the rows' keys, and the rows that are still to be asked."""
    answers, keys = wide.answers[number], wide.keys[key_column(number)].to_pylist()
    counts = answers[f"{view.step.output_column}_prompt_tokens"]  # an error row has one
    missing = set(pc.indices_nonzero(pc.is_null(counts)).to_pylist())
    if view.has_a_gate:
        keys, found = view.keys(keys, earlier := view.earlier(wide)), wide.keys[found_by(number)].to_pylist()
        missing.update(row for row, key in enumerate(keys) if key != found[row])
        refusals = [(row, Outcome(refusal)) for row, refusal in view.refusals(wide, earlier)]
        table, rows = answer_table(task_of(view.step), answers.schema, refusals), [row for row, _ in refusals]
        wide.answers[number], missing = _with_rows(answers, rows, table), missing.difference(rows)
    return keys, missing


def _with_rows(answers: pa.Table, rows: list[int], others: pa.Table) -> pa.Table:
    place = {row: len(answers) + at for at, row in enumerate(rows)}
    both = pa.concat_tables([answers, others.select(answers.column_names)])
    return both.take([place.get(row, row) for row in range(len(answers))])
