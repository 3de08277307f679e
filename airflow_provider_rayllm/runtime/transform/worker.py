"""An actor of Ray Data's pool. Each block has a thread, so the engine never drains between blocks."""

import uuid
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.io.columns import match_columns
from airflow_provider_rayllm.runtime.logs import log_to_standard_output
from airflow_provider_rayllm.runtime.transform.blocks import Block, BlockAccount
from airflow_provider_rayllm.runtime.transform.checkpoint import KEY
from airflow_provider_rayllm.runtime.transform.engine import SharedEngine
from airflow_provider_rayllm.runtime.transform.plan import Plan
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.columns import row_sampling_fields
from airflow_provider_rayllm.tasks.prompt import PromptBuilder


class VLLMWorker:
    def __init__(self, plan: Plan) -> None:
        """Waits for the resources. Meanwhile Ray Data gives the rows to the workers that have theirs."""
        log_to_standard_output(plan.model.access.secrets)
        self._spec, self._task, self._engine = plan.spec, task_of(plan.spec), SharedEngine(plan)

    def __call__(self, block: pa.Table) -> pa.Table:
        if KEY not in block.column_names:  # it has no rows
            return block
        at = block.column_names.index(KEY)
        inputs, answers = block.select(range(at)), block.select(range(at + 1, block.num_columns))
        is_missing = pc.is_null(
            answers[f"{self._spec.output_column}_prompt_tokens"]
        )  # an error row has a count
        limits = None
        if missing := pc.indices_nonzero(is_missing).to_pylist():
            names = inputs.column_names
            needed = match_columns(PromptBuilder(self._spec, None, names).columns, names).values()
            rows = block.select([*dict.fromkeys(needed), KEY]).take(missing)
            account = BlockAccount(Block(uuid.uuid4().hex, rows, answers.schema), len(missing) < len(block))
            fresh, limits = self._engine.answer(account, row_sampling_fields(self._spec, inputs.schema))
            place = {row: len(block) + number for number, row in enumerate(missing)}
            answers = pa.concat_tables([answers, fresh]).take(
                [place.get(row, row) for row in range(len(block))]
            )
        answers = self._task.finish(answers, lambda: limits.embedding_size if limits else len(answers[0][0]))
        return pa.table([*inputs.columns, *answers.columns], [*inputs.column_names, *answers.column_names])

    def __del__(self) -> None:
        with suppress(Exception):  # Ray ends the engine in any case, only less gently
            self._engine.close()
