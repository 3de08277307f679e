"""What a Python function makes of each row, with any number of calls to the model."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyarrow as pa

from airflow_provider_rayllm.engines.protocol import Completion, EngineNeeds, Request
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.models.config import ModelConfig
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.task import RequestSettings
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.contract import Row, Task
from airflow_provider_rayllm.tasks.json_types import arrow_type
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from airflow_provider_rayllm.tasks.row_function.llm import NOT_IN_AN_ANSWER, Prompt
from airflow_provider_rayllm.tasks.structured import typed

Spec = TypeVar("Spec", bound=RequestSettings)

_PROMPT, _OVERRIDES = "(prompt)", "(overrides)"


@dataclass(slots=True)
class RowRequest(Request):
    """Stands for a row, and never reaches an engine."""

    row: Row = field(kw_only=True)


@dataclass(slots=True)
class RowResult(Completion):
    """Its counts, and those of its one choice, are the sums over the row's calls."""

    value: Any = None
    error: str | None = None


class RunFunction(Task):
    pipeline = "airflow_provider_rayllm.inference.row_pipeline:RowPipeline"
    builds_its_prompts = True

    def __init__(self, settings: RequestSettings) -> None:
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
        self._of_calls, self._numbers = task_of(settings_of_calls(settings)), itertools.count()

    def settings_from(self, model: ModelConfig) -> dict[str, Any]:
        return self._of_calls.settings_from(model)

    def needs(self, row_fields: Collection[str]) -> EngineNeeds:
        return self._of_calls.needs(())

    def request(self, row: Row) -> Request:
        # Rows are ordered by their texts, and equal ones would be taken for one.
        return RowRequest(self.settings.sampling_params, text=f"{next(self._numbers):012}", row=row)

    def is_repeatable(self, request: Request) -> bool:
        return False

    def columns(self, row_fields: Collection[str]) -> dict[str, pa.DataType]:
        returns = self._function.returns
        return {self.name: pa.null() if returns is None else arrow_type(returns)}

    def cells(self, result: Completion, sampling: SamplingParams | None, schema: pa.Schema) -> dict[str, Any]:
        assert isinstance(result, RowResult)
        name, error = self.name, result.error
        cells = {f"{name}_finish_reason": result.choices[0].finish_reason}
        if error is None:
            try:
                kind = schema.field(name).type
                return cells | {name: result.value if kind == pa.string() else typed(result.value, kind)}
            except RowError as misfit:
                error = f"{self._function.name}: {misfit}"
        return cells | {f"{name}_error": error[:2000].encode(errors="replace").decode()}


def settings_of_calls(settings: Spec) -> Spec:
    """A call is a row of a plain job, whose input is the prompt."""
    return settings.model_copy(
        update={"row_function": None, "input_column": _PROMPT, "sampling_column": _OVERRIDES}
    )


class CallBuilder:
    def __init__(self, settings: RequestSettings) -> None:
        self._prompts, self._sampling = PromptBuilder(settings_of_calls(settings)), settings.sampling_params

    def build(self, of: RowRequest, prompt: Prompt, overrides: dict[str, Any], seen: Counter[str]) -> Request:
        """``seen`` counts the row's calls. May raise `RowError`."""
        key = ""
        if self._sampling.seed is not None:
            # By what is asked, and not by when: concurrent calls come in another order in every run.
            asked = hashlib.blake2b(ascii((prompt, overrides)).encode(), digest_size=16).hexdigest()
            seen[asked] += 1
            key = f"{of.row.key}/{asked}/{seen[asked]}"
        for_the_template = overrides.pop("chat_template_kwargs", None)
        try:
            cells = {**of.row.cells, _PROMPT: prompt, _OVERRIDES: overrides}
            request = self._prompts.build(cells, key, is_from_arrow=False)
            if for_the_template:
                request.chat_template_kwargs = {**(request.chat_template_kwargs or {}), **for_the_template}
        except (TypeError, ValueError, RecursionError) as error:  # an argument can hold anything
            raise RowError(f"The call's arguments are wrong: {error}") from None
        # A retry of truncated rows has raised the row's limit, and that counts for each of its calls.
        least = of.sampling.max_tokens if of.sampling is not self._sampling else None
        if least and least > (request.sampling.max_tokens or least):
            request.sampling = request.sampling.model_copy(update={"max_tokens": least})
        return request
