"""What a Python function makes of each row, with any number of calls to the model."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import CUT_OFF_UNASKED
from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.protocol import Completion, EngineNeeds, Request
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.contract import Ask, Host, Row, Task
from airflow_provider_rayllm.tasks.json_types import arrow_type
from airflow_provider_rayllm.tasks.row_function.calls import step_of_calls
from airflow_provider_rayllm.tasks.row_function.llm import NOT_IN_AN_ANSWER
from airflow_provider_rayllm.tasks.row_function.runner import FunctionRunner, RowResult
from airflow_provider_rayllm.tasks.structured import typed


class RunFunction(Task):
    builds_its_prompts = True

    def __init__(self, settings: Step) -> None:
        super().__init__(settings)
        assert settings.row_function
        self._function = settings.row_function
        unusable = {
            f"task={settings.task!r}": settings.task != "generate",
            "a template": settings.prompt_template != "{input}",
            "output_format='openai'": settings.writes_whole_replies,
            **{
                name: getattr(settings, name) for name in ("sampling_column", "typed_output", "input_is_json")
            },
            **dict.fromkeys(NOT_IN_AN_ANSWER & settings.sampling_params.changed_fields().keys(), True),
        }
        if used := [name for name, is_used in unusable.items() if is_used]:
            raise ConfigError(
                "A row function writes its own prompts, gets one text for each, and returns the answer. "
                f"Remove {' and '.join(used)}."
            )
        self.step_of_calls = step_of_calls(settings)
        self._of_calls = task_of(self.step_of_calls)

    @cached_property
    def _runner(self) -> FunctionRunner:
        return FunctionRunner(self.settings)

    async def run(self, row: Row, llm: Ask) -> Completion:
        return await self._runner.run(row, llm)

    async def serve(self, host: Host) -> None:
        await self._runner.serve(host)

    @property
    def backlog(self) -> float:
        return self._runner.backlog

    def settings_from(self, model: ModelConfig) -> dict[str, Any]:
        return self._of_calls.settings_from(model)

    def needs(self, row_fields: Collection[str]) -> EngineNeeds:
        return self._of_calls.needs(())

    def request(self, row: Row) -> Request:
        return self._of_calls.request(row)

    def is_repeatable(self, request: Request) -> bool:
        return self._of_calls.is_repeatable(request)

    def warnings(self, result: Completion) -> Iterator[str]:
        return self._of_calls.warnings(result)

    def columns(self, row_fields: Collection[str]) -> dict[str, pa.DataType]:
        returns = self._function.returns
        return {self.name: pa.null() if returns is None else arrow_type(returns)}

    def cells(self, result: Completion, sampling: SamplingParams | None, schema: pa.Schema) -> dict[str, Any]:
        assert isinstance(result, RowResult)
        name, error = self.name, result.error
        cells = {f"{name}_finish_reason": result.choices[0].finish_reason}
        if result.cut_off_unasked:
            cells[f"{name}_error"] = CUT_OFF_UNASKED
        if error is None:
            try:
                kind = schema.field(name).type
                return cells | {name: result.value if kind == pa.string() else typed(result.value, kind)}
            except RowError as misfit:
                error = f"{self._function.name}: {misfit}"
        return cells | {f"{name}_error": error[:2000].encode(errors="replace").decode()}
