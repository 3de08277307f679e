"""A request's tools and reasoning: the job's, and on top of them the row's own."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from airflow_provider_rayllm.engines.protocol import Options
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.spec.reply import ReplySettings
from airflow_provider_rayllm.spec.step import Step

NO_ROOM = "To plan its columns anew, run with a new output_path and this one as reuse_from."
_KINDS = {"parallel_tool_calls": bool, "reasoning_effort": str, "verbosity": str}
ROW_OPTIONS = frozenset(("tools", "tool_choice", *_KINDS))


def job_options(settings: ReplySettings) -> Options:
    return Options(
        tools=settings.tools,
        tool_choice=settings.tool_choice,
        tool_parser=settings.tool_parser,
        separate_reasoning=bool(settings.reasoning),
    )


def has_room_for_calls(settings: Step, answer_columns: Collection[str] | None) -> bool:
    return answer_columns is None or f"{settings.output_column}_tool_calls" in answer_columns


def row_options(job: Options, own: dict[str, Any]) -> Options:
    for name, kind in _KINDS.items():
        if not isinstance(own.get(name, kind()), kind):
            raise RowError(f"The row's {name} must be {'true or false' if kind is bool else 'text'}.")
    tools = own.get("tools", job.tools) or None
    try:
        checked = ReplySettings.parse(
            {"tools": tools, "tool_choice": own.get("tool_choice", job.tool_choice)}
        )
    except ConfigError as error:
        raise RowError(f"The row's tools are wrong. {error}") from None
    return replace(replace(job, **own), tools=checked.tools, tool_choice=checked.tool_choice)
