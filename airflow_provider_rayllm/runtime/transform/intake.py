"""The first step: checks the columns, names each row, attaches saved answers, and orders the rows."""

import logging
import time
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import DataContext

from airflow_provider_rayllm.checkpoint.answer_index import AnswerIndex
from airflow_provider_rayllm.checkpoint.answers import with_the_limit_chosen
from airflow_provider_rayllm.io.columns import match_columns
from airflow_provider_rayllm.runtime.transform.blocks import Block, BlockStep, BlockWork
from airflow_provider_rayllm.runtime.transform.checkpoint import open_checkpoints
from airflow_provider_rayllm.runtime.transform.columns import (
    StepView,
    Wide,
    found_by,
    input_columns_behind,
    key_column,
)
from airflow_provider_rayllm.runtime.transform.plan import Plan
from airflow_provider_rayllm.runtime.transform.rows import RowKeys, rows_of
from airflow_provider_rayllm.spec.columns import about
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.columns import answer_schema, refuse_clashes, row_sampling_fields
from airflow_provider_rayllm.tasks.conversations import is_conversation
from airflow_provider_rayllm.tasks.placeholders import Placeholders

log = logging.getLogger(__name__)

_WAIT_FOR_WORKERS_SECONDS = 10


class VLLMIntake:
    """There is one for each run, since equal rows are told apart by counting them.

    Its output is `Wide`, with answer columns that are null if not saved.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._spec = plan, plan.spec
        self._keys = {number: RowKeys(count_equal_rows=plan.spec.id_column is None) for number in plan.models}
        self._saved: dict[int, AnswerIndex] = {}
        self._answers: dict[int, pa.Schema] = {}

    def __call__(self, block: pa.Table) -> pa.Table:
        if not block.num_rows:
            return block
        plan, wide = self._plan, Wide.of(block, self._plan, self._plan.answered_before)
        if not self._answers:
            self._check(wide.inputs.schema)
            self._begin()
        first = {number: self._attach_saved_answers(wide, number) for number in plan.models}
        if not plan.gains_from_order or DataContext.get_current().execution_options.preserve_order:
            return wide.table()
        number = plan.passes[0].steps[0]
        return wide.table().take(BlockWork(plan).requests_of(Block("", {number: first[number]})).order.rows)

    def _check(self, inputs: pa.Schema) -> None:
        """Also the steps of later stages, before anything is paid for."""
        for number, step in enumerate(self._plan.steps):
            with about(step):
                known = StepView(self._plan, number, inputs).known
                placeholders, answers = (
                    Placeholders(step, known.names),
                    answer_schema(step, row_sampling_fields(step, inputs)),
                )
                placeholders.check_fields(known)
                refuse_clashes(inputs.names, answers)
                match_columns(placeholders.columns, known.names)
            if number in self._plan.models:
                self._answers[number] = answers
                for text in placeholders.warnings():
                    log.warning("%s", text)

    def _attach_saved_answers(self, wide: Wide, number: int) -> BlockStep:
        view, schema = StepView(self._plan, number, wide.inputs.schema), self._answers[number]
        step, placeholders = view.step, Placeholders(view.step, view.known.names)
        refuse_clashes(wide.inputs.column_names, schema)
        names = input_columns_behind(self._plan, number, wide.inputs.schema)
        names += filter(None, [self._spec.id_column])
        rows = rows_of(wide.inputs, names) if names else [{}] * wide.inputs.num_rows
        pools_bare = step.prompt_config is None and task_of(step).pooling

        def marks(row: dict[str, Any]) -> dict[str, Any]:
            """For a row whose prompt release 7d99990 wrote otherwise."""
            is_a_chat = pools_bare and is_conversation(row.get(step.input_column))
            return placeholders.respelled(row) | ({"(no generation prompt)": True} if is_a_chat else {})

        needs_keys = self._saved or step.sampling_params.seed is not None
        keys = [self._keys[number].next(row | marks(row)) if needs_keys else b"" for row in rows]
        wide.keys[key_column(number)] = pa.array(keys, pa.binary())
        if view.has_a_gate:
            keys = view.keys(keys, view.earlier(wide))
            wide.keys[found_by(number)] = pa.array(keys, pa.binary())
        saved = _saved_answers(self._saved.get(number), keys, schema)
        wide.answers[number] = (
            with_the_limit_chosen(saved) if step.sampling_params.has_a_chosen_limit else saved
        )
        return BlockStep(view.table(wide), keys, schema)

    def _begin(self) -> None:
        resumes = self._spec.checkpoint_config.resume_from_checkpoint
        self._saved = {number: one.begin(resumes) for number, one in open_checkpoints(self._plan).items()}
        if self._spec.min_workers > 1:
            # Ray Data would give the first worker all that it can hold, which may be the whole dataset.
            give_up = time.monotonic() + _WAIT_FOR_WORKERS_SECONDS
            while self._plan.placed_workers() < self._spec.min_workers and time.monotonic() < give_up:
                time.sleep(0.1)
            time.sleep(0.5)


def _saved_answers(saved: AnswerIndex | None, keys: list[bytes], schema: pa.Schema) -> pa.Table:
    found = list(saved.read(saved.latest(keys))) if saved else []
    if not found:
        return pa.table([pa.nulls(len(keys), field.type) for field in schema], schema=schema)
    rows = np.concatenate([which for _, which, _ in found])
    places = np.zeros(len(keys), np.int64)  # the first stands for those that are missing
    places[rows] = np.arange(1, len(rows) + 1)
    tables = [pa.Table.from_pylist([{}], schema), *(table for *_, table in found)]
    return pa.concat_tables(tables, promote_options="default").select(schema.names).take(places)
