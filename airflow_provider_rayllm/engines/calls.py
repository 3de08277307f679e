"""Checks an answer's tool calls and thinking against what was asked, the same way for every engine."""

import json
import uuid

from airflow_provider_rayllm.engines.protocol import Choice, Options


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def settle(choice: Choice, options: Options) -> Choice:
    """Sets ``problem``, and the finish reason that OpenAI gives an answer with calls."""
    choice.problem = choice.problem or _problem(choice, options)
    if choice.tool_calls and choice.finish_reason == "stop" and not isinstance(options.tool_choice, dict):
        choice.finish_reason = "tool_calls"
    return choice


def _problem(choice: Choice, options: Options) -> str | None:
    if choice.finish_reason == "length":
        is_in_a_call = choice.tool_calls or options.forces_a_call
        return "The tool call was cut off. Raise max_tokens." if is_in_a_call else None
    if not choice.tool_calls:
        if options.forces_a_call:
            return "tool_choice asks for a call, but the answer holds none that can be read."
        return "The model ended with its thinking, and gave no answer." if _only_thinks(choice) else None
    allowed = [tool["function"]["name"] for tool in options.tools or () if options.may_call]
    if isinstance(options.tool_choice, dict):
        allowed = [options.tool_choice["function"]["name"]]
    for call in choice.tool_calls:
        if options.tools and call.name not in allowed:
            return f"The model called {call.name!r}, which tools and tool_choice do not allow."
        try:
            if not isinstance(json.loads(call.arguments), dict):
                return f"The arguments for {call.name!r} are no JSON object. Set strict in its function."
        except (ValueError, RecursionError) as error:
            return f"The arguments for {call.name!r} are not valid JSON: {error}"
    return None


def _only_thinks(choice: Choice) -> bool:
    return bool(choice.reasoning) and not choice.text.strip()
