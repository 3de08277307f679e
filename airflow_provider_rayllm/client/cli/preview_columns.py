"""What ``rayllm preview`` makes of ``output_columns``, whose answers it does not have."""

import os
from collections.abc import Sequence
from typing import Any

from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.columns import earlier_answers
from airflow_provider_rayllm.tasks.prompt import PromptBuilder

_QUESTION_FIRST = (
    "Its prompt has words of its own before the row's text, so the engine reads each text once more for it. "
    "For {others} to share that work with it, give them one system_prompt, and put the question after the "
    "text, as in '{{input}}\\n\\nWhich topic?'."
)


def question_comes_first(steps: Sequence[Step], number: int) -> str | None:
    """A warning, if the prefix cache cannot serve the steps that ask one model about one text together."""
    uses = [set(used.values()) for used in earlier_answers(steps)]

    def subject(at: int) -> Any:
        step, task = steps[at], task_of(steps[at])
        has_a_cache = not (task.pooling or task.builds_its_prompts)
        return has_a_cache and (step.model, step.endpoint, step.input_column, uses[at])

    together = [at for at in range(len(steps)) if subject(at) and subject(at) == subject(number)]
    starts = {
        at: f"{steps[at].prompt_texts.get('system_prompt', '')}\0{PromptBuilder(steps[at]).words[0]}"
        for at in together
    }
    if not together or not starts[number].removeprefix(os.path.commonprefix([*starts.values()])).strip("\0"):  # noqa: RUF071
        return None
    return _QUESTION_FIRST.format(
        others=", ".join(steps[at].output_column for at in together if at != number)
    )
