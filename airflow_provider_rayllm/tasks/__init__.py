"""What is asked for each row, and the columns of its answer. No other package knows a task by name."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from airflow_provider_rayllm.errors import ConfigError, did_you_mean

if TYPE_CHECKING:
    from airflow_provider_rayllm.spec.step import Step
    from airflow_provider_rayllm.tasks.contract import Task

TASKS = {
    "generate": f"{__name__}.generate:Generate",
    "embed": f"{__name__}.embed:Embed",
    "classify": f"{__name__}.classify:Classify",
    "score": f"{__name__}.score:Score",
    "transcribe": f"{__name__}.transcribe:Transcribe",
}
_ON_AN_ENDPOINT = {"classify": f"{__name__}.classify_by_schema:ClassifyBySchema"}


def answers_with(task: str | None) -> str:
    """As in `Task`, for the name that a plan has stored."""
    return str(pkgutil.resolve_name(TASKS[task]).answers_with) if task in TASKS else "anything"


def task_of(settings: Step) -> Task:
    """Raises `ConfigError` for an unknown task, and for settings that the task cannot use."""
    if settings.task not in TASKS:
        raise ConfigError(f"task: there is no {settings.task!r}. {did_you_mean(settings.task, TASKS)}")
    tasks = TASKS | _ON_AN_ENDPOINT if settings.endpoint else TASKS
    name = f"{__name__}.row_function.task:RunFunction" if settings.row_function else tasks[settings.task]
    task: Task = pkgutil.resolve_name(name)(settings)
    return task
