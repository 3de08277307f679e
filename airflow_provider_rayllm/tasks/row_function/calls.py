"""A row function's call to the model, as a request."""

import functools
from collections import Counter
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.engines.protocol import Completion, Request
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.keys import short_hash
from airflow_provider_rayllm.spec.reply import ReplySettings
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.contract import Row, Task
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from airflow_provider_rayllm.tasks.row_function.llm import LABELS, Prompt

_PROMPT, _OVERRIDES = "(prompt)", "(overrides)"


def step_of_calls(step: Step) -> Step:
    """A call is a row of a plain job, whose input is the prompt."""
    return step.model_copy(
        update={"row_function": None, "input_column": _PROMPT, "sampling_column": _OVERRIDES}
    )


class CallBuilder:
    def __init__(self, step: Step) -> None:
        self._prompts, self._sampling = PromptBuilder(step_of_calls(step)), step.sampling_params
        self._step, self._for_labels = step, functools.lru_cache(maxsize=256)(self._classifier)

    def _classifier(self, labels: tuple[str, ...]) -> tuple[PromptBuilder, Task]:
        """The job's settings for replies do not bear on a label."""
        unused = {**dict(ReplySettings()), "sampling_params": SamplingParams(), "sampling_column": None}
        step = step_of_calls(self._step).model_copy(
            update=unused | {"task": "classify", "labels": list(labels)}
        )
        return PromptBuilder(step), task_of(step)

    def label_of(self, request: Request, completion: Completion) -> tuple[str, dict[str, float] | None]:
        """With the probabilities. Raises `RowError` for an answer that is no label."""
        task = self._for_labels(request.options.labels)[1]
        cells = task.cells(completion, request.sampling, pa.schema([]))
        if error := cells.get(f"{task.name}_error"):
            raise RowError(error)
        return cells[task.name], cells.get(f"{task.name}_probabilities")

    def build(self, row: Row, prompt: Prompt, overrides: dict[str, Any], seen: Counter[str]) -> Request:
        """``seen`` counts the row's calls. May raise `RowError`."""
        asked, name = short_hash(ascii((prompt, overrides)).encode()).hex(), ""
        if self._sampling.seed is not None:
            # By what is asked, and not by when: concurrent calls come in another order in every run.
            seen[asked] += 1
            name = f"{row.name}/{asked}/{seen[asked]}"
        for_the_template = overrides.pop("chat_template_kwargs", None)
        prompts = self._for_labels(tuple(overrides[LABELS]))[0] if LABELS in overrides else self._prompts
        try:
            cells = {**row.cells, _PROMPT: prompt, _OVERRIDES: overrides}
            request = prompts.build(cells, name, is_from_arrow=False, max_tokens=row.max_tokens)
            assert isinstance(request, Request)
            if for_the_template:
                request.chat_template_kwargs = {**(request.chat_template_kwargs or {}), **for_the_template}
        except (TypeError, ValueError, RecursionError) as error:  # an argument can hold anything
            raise RowError(f"The call's arguments are wrong: {error}") from None
        request.key = ascii((asked, request.adapter_name)).encode()
        return request
