"""A row function's call to the model, as a request."""

from collections import Counter
from typing import Any

from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.keys import short_hash
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.contract import Row
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from airflow_provider_rayllm.tasks.row_function.llm import Prompt

_PROMPT, _OVERRIDES = "(prompt)", "(overrides)"


def step_of_calls(step: Step) -> Step:
    """A call is a row of a plain job, whose input is the prompt."""
    return step.model_copy(
        update={"row_function": None, "input_column": _PROMPT, "sampling_column": _OVERRIDES}
    )


class CallBuilder:
    def __init__(self, step: Step) -> None:
        self._prompts, self._sampling = PromptBuilder(step_of_calls(step)), step.sampling_params

    def build(self, row: Row, prompt: Prompt, overrides: dict[str, Any], seen: Counter[str]) -> Request:
        """``seen`` counts the row's calls. May raise `RowError`."""
        asked, name = short_hash(ascii((prompt, overrides)).encode()).hex(), ""
        if self._sampling.seed is not None:
            # By what is asked, and not by when: concurrent calls come in another order in every run.
            seen[asked] += 1
            name = f"{row.name}/{asked}/{seen[asked]}"
        for_the_template = overrides.pop("chat_template_kwargs", None)
        try:
            cells = {**row.cells, _PROMPT: prompt, _OVERRIDES: overrides}
            request = self._prompts.build(cells, name, is_from_arrow=False, max_tokens=row.max_tokens)
            assert isinstance(request, Request)
            if for_the_template:
                request.chat_template_kwargs = {**(request.chat_template_kwargs or {}), **for_the_template}
        except (TypeError, ValueError, RecursionError) as error:  # an argument can hold anything
            raise RowError(f"The call's arguments are wrong: {error}") from None
        request.key = ascii((asked, request.adapter_name)).encode()
        return request
