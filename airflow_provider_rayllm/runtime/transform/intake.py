"""The first step: checks the columns, names each row, attaches saved answers, and orders the rows."""

import logging
import time
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import DataContext

from airflow_provider_rayllm.checkpoint.answer_index import AnswerIndex
from airflow_provider_rayllm.checkpoint.answers import with_the_limit_chosen
from airflow_provider_rayllm.runtime.transform.blocks import Block, BlockWork
from airflow_provider_rayllm.runtime.transform.checkpoint import KEY, open_checkpoint
from airflow_provider_rayllm.runtime.transform.plan import Plan
from airflow_provider_rayllm.runtime.transform.rows import RowKeys, rows_of
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.columns import answer_schema, refuse_clashes, row_sampling_fields
from airflow_provider_rayllm.tasks.conversations import is_conversation
from airflow_provider_rayllm.tasks.placeholders import Placeholders

log = logging.getLogger(__name__)

_WAIT_FOR_WORKERS_SECONDS = 10


class VLLMIntake:
    """There is one for each run, since equal rows are told apart by counting them.

    Its output has the input's columns, then `KEY`, then the answer columns, which are null if not saved.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._spec = plan, plan.spec
        self._keys = RowKeys(count_equal_rows=plan.spec.id_column is None)
        self._saved: AnswerIndex | None = None
        self._answers: pa.Schema | None = None

    def __call__(self, block: pa.Table) -> pa.Table:
        if not block.num_rows:
            return block
        spec, placeholders = self._spec, Placeholders(self._spec, block.column_names)
        if self._answers is None:
            placeholders.check_fields(block.schema)
            for text in placeholders.warnings():
                log.warning("%s", text)
            self._answers = answer_schema(spec, row_sampling_fields(spec, block.schema))
            self._begin()
        refuse_clashes(block.column_names, self._answers)
        rows = rows_of(block, [*placeholders.columns, *filter(None, [spec.id_column])])
        pools_bare = spec.prompt_config is None and task_of(spec).pooling

        def marks(row: dict[str, Any]) -> dict[str, Any]:
            """For a row whose prompt release 7d99990 wrote otherwise."""
            is_a_chat = pools_bare and is_conversation(row[spec.input_column])
            return placeholders.respelled(row) | ({"(no generation prompt)": True} if is_a_chat else {})

        needs_keys = self._saved is not None or spec.sampling_params.seed is not None
        keys = [self._keys.next(row | marks(row)) if needs_keys else b"" for row in rows]
        saved = self._saved_answers(keys, self._answers)
        saved = with_the_limit_chosen(saved) if spec.sampling_params.has_a_chosen_limit else saved
        table = pa.table(
            [*block.columns, pa.array(keys, pa.binary()), *saved.columns],
            [*block.column_names, KEY, *saved.column_names],
        )
        if not task_of(spec).gains_from_order or DataContext.get_current().execution_options.preserve_order:
            return table
        shard = Block("", table.select(range(block.num_columns + 1)), self._answers)
        return table.take(BlockWork(self._plan).requests_of(shard).order.rows)

    def _begin(self) -> None:
        if checkpoint := open_checkpoint(self._plan):
            self._saved = checkpoint.begin(self._spec.checkpoint_config.resume_from_checkpoint)
        if self._spec.min_workers > 1:
            # Ray Data would give the first worker all that it can hold, which may be the whole dataset.
            give_up = time.monotonic() + _WAIT_FOR_WORKERS_SECONDS
            while self._plan.placed_workers() < self._spec.min_workers and time.monotonic() < give_up:
                time.sleep(0.1)
            time.sleep(0.5)

    def _saved_answers(self, keys: list[bytes], schema: pa.Schema) -> pa.Table:
        found = list(self._saved.read(self._saved.latest(keys))) if self._saved else []
        if not found:
            return pa.table([pa.nulls(len(keys), field.type) for field in schema], schema=schema)
        rows = np.concatenate([which for _, which, _ in found])
        places = np.zeros(len(keys), np.int64)  # the first stands for those that are missing
        places[rows] = np.arange(1, len(rows) + 1)
        tables = [pa.Table.from_pylist([{}], schema), *(table for *_, table in found)]
        return pa.concat_tables(tables, promote_options="default").select(schema.names).take(places)
