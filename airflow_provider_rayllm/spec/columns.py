"""``output_columns``: a step for each column, with the job's own settings as its defaults."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import field_validator

from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.spec.base import Answers, Settings
from airflow_provider_rayllm.spec.engine import with_the_engine_unpacked
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.selection import Condition, Conditions
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.spec.template import NAME, Template, root_of

# These say something of one model's files or size, so a column with another model does without the job's.
_OF_ONE_MODEL = re.compile(
    r"(code_|tokenizer_)?revision|tokenizer.*|hf_.*|.*generation_config|(pooler|speculative)_config|runner"
    r"|convert|quantization|load_format|config_format|max_model_len|reasoning_parser|.*_parallel(_size)?"
)
_OF_A_REPLY = ("sampling_params", "reasoning", "tools", "tool_choice", "tool_parser")
_OF_AN_ANSWER = ("sampling_column", "output_schema", "typed_output")
_OF_A_PROMPT = ("prompt_config", "template")
_FOR_COLUMNS_OF_A_TASK = {"proxy": "classify", "language": "transcribe", "audio_config": "transcribe"}


class Column(Step):
    """One of ``output_columns``. It also takes the settings for the model, the prompt and the answer."""

    when: Answers[Conditions | None] = None
    """Conditions, written as ``filters`` are, on the input and on earlier columns. Other rows get null."""

    @field_validator("when", mode="before")
    @classmethod
    def _take_none_for_empty(cls, when: Any) -> Any:
        return when or None

    @property
    def conditions(self) -> list[list[Condition]]:
        return self.when or []


@contextmanager
def about(step: Step) -> Iterator[None]:
    """A refusal says which of ``output_columns`` it is about."""
    try:
        yield
    except ConfigError as error:
        if isinstance(step, Column):
            error.args = (f"output_columns.{step.output_column}: {error}",)
        raise


def columns_of(job: Mapping[str, Any], given: Any) -> dict[str, Column]:
    """``job`` has the job's own settings, validated. What this returns gives the same again."""
    if not (isinstance(given, Mapping) and given):
        raise ValueError("expected a mapping from each column's name to its settings")
    columns = {}
    for name, own in given.items():
        if not (isinstance(name, str) and re.fullmatch(NAME, name)) or name in ("input", "image"):
            raise ValueError(f"{name!r} cannot name a column. Use a plain word, not input or image.")
        if not isinstance(own, Mapping | Column):
            raise ValueError(f"{name}: expected its settings, such as {{'template': 'Summarize: {{input}}'}}")
        try:
            columns[name] = Column.parse(_with_defaults(job, name, dict(own)))
        except ConfigError as error:
            raise ValueError(f"{name}: {error}") from None
    steps = list(columns.values())
    for name, task in _FOR_COLUMNS_OF_A_TASK.items():
        if job[name] and not any(step.task == task for step in steps):
            raise ValueError(f"{name} is only for task={task!r}, and no column has that. Remove {name}.")
    _share_out_the_variables(steps)
    for number, step in enumerate(steps):
        _refuse_later_columns(step, steps[number:])
        _refuse_unknown_labels(step, columns)
        _refuse_probabilities_of_a_proxy(step, steps[:number])
    return columns


def _with_defaults(job: Mapping[str, Any], name: str, own: dict[str, Any]) -> dict[str, Any]:
    """A mapping is laid over the job's, and any other value takes its place. ``None`` takes that away."""
    if own.get("output_column", name) != name:
        raise ConfigError("its name is its output_column. Remove output_column.")
    if (own.pop("runtime_env", None) or job["runtime_env"]) != job["runtime_env"]:
        raise ConfigError("runtime_env is a setting of the job itself: move it there.")
    own = with_the_engine_unpacked(own)
    settings = _defaults_for(job, own) | own | {"output_column": name}
    settings["model"] = settings["model"] or job["model"]
    if (endpoint := own.get("endpoint")) is not None:
        endpoint = {"url": endpoint} if isinstance(endpoint, str) else _fields(endpoint)
        url = job["endpoint"] and job["endpoint"].url
        is_the_jobs = isinstance(endpoint, dict) and url and str(endpoint.get("url", url)).rstrip("/") == url
        settings["endpoint"] = _fields(job["endpoint"]) | endpoint if is_the_jobs else endpoint
    if settings["endpoint"] or str(settings["model"]) != job["model"]:
        settings["lora_config"] = own.get("lora_config")
    sampling = own.get("sampling_params")
    if sampling is not None and not isinstance(sampling, Mapping):
        own["sampling_params"] = SamplingParams.parse(sampling)
    shared = {
        "vllm_kwargs": arguments_for(settings, job["model"], job["vllm_kwargs"]),
        "sampling_params": _fields(job["sampling_params"]) if _generates(settings) else {},
        "template_vars": job["template_vars"],
    }
    for setting, defaults in shared.items():
        value = _fields(own.get(setting) or {})
        settings[setting] = defaults | value if isinstance(value, dict) else value
    return {setting: value for setting, value in settings.items() if value is not None}


def _defaults_for(job: Mapping[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The job's settings that the column's task can use. Its own texts move into the job's prompt."""
    defaults = {name: job[name] for name in Step.model_fields}
    task = own.get("task") or ("generate" if own.get("row_function") else job["task"])
    if task != job["task"]:
        unused = ["labels", "query_column", "row_function", *_OF_A_REPLY, *_OF_AN_ANSWER]
        unused += _OF_A_PROMPT if {task, job["task"]} & {"embed", "score"} else ()
        unused += (*_OF_A_PROMPT, "truncate_prompts", "input_is_json") if task == "transcribe" else ()
        defaults |= dict.fromkeys(unused) | {"task": task}
    defaults |= {name: None for name, its_task in _FOR_COLUMNS_OF_A_TASK.items() if task != its_task}
    if own.get("row_function"):
        defaults |= dict.fromkeys(["template", *_OF_AN_ANSWER])
    config = defaults["prompt_config"]
    if "prompt_config" in own:
        defaults["template"] = None
    elif config:
        texts: dict[str, Any] = {"template": None} if own.get("row_function") else {}
        texts |= {name: own.pop(name) for name in ("template", "system_prompt") if name in own}
        fields = {**_fields(config), "type": config.type, **texts}
        defaults["prompt_config"] = {name: value for name, value in fields.items() if value is not None}
    return defaults


def arguments_for(column: Mapping[str, Any], model: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What a column takes of the ``vllm_kwargs`` that are given for ``model``."""
    if column["endpoint"]:
        return {}
    is_the_same = str(column["model"]) == model
    return {name: one for name, one in arguments.items() if is_the_same or not _OF_ONE_MODEL.fullmatch(name)}


def _generates(settings: Mapping[str, Any]) -> bool:
    return settings["task"] in ("generate", None)


def _fields(value: Any) -> Any:
    if isinstance(value, Settings):
        return {name: item for name, item in value if name in value.model_fields_set}
    return dict(value) if isinstance(value, Mapping) else value


def _share_out_the_variables(steps: list[Column]) -> None:
    """A variable that only other columns name is no slip of this one."""

    def named(step: Step) -> set[str]:
        return {root_of(name) for text in step.prompt_texts.values() for name in Template(text).names}

    used = {name for step in steps for name in named(step)}
    for step in (step for step in steps if not step.row_function):
        of_others = used - named(step)
        step.template_vars = {name: one for name, one in step.template_vars.items() if name not in of_others}


def _refuse_later_columns(step: Column, not_earlier: Sequence[Column]) -> None:
    name = step.output_column
    for other in (one.output_column for one in not_earlier):
        if used := named_by(step, [other, f"{other}_error", f"{other}_probabilities"], in_code=False):
            raise ValueError(
                f"{name} uses {used[0]!r}, its own answer, which is a cycle. Give the column another name."
                if other == name
                else f"{name} uses {used[0]!r}, which comes later. A column can use only earlier ones, so "
                f"put {other} first, or break the cycle if it uses {name} too."
            )


def _refuse_probabilities_of_a_proxy(step: Column, earlier: Sequence[Column]) -> None:
    """A condition on them would leave out, in silence, the rows that the proxy is surest of."""
    for other in (one.output_column for one in earlier if one.proxy):
        if used := named_by(step, [f"{other}_probabilities"], in_code=False):
            raise ValueError(
                f"{step.output_column} uses {used[0]!r}, which is null where the proxy answers. Use the "
                f"label in {other}, or set proxy=None there."
            )


def _refuse_unknown_labels(step: Column, columns: Mapping[str, Column]) -> None:
    for name, operator, value in (condition for group in step.conditions for condition in group):
        labels = columns[name].labels if name in columns and operator[0] not in "<>" else None
        for one in (value if isinstance(value, list) else [value]) if labels else ():
            if labels and isinstance(one, str) and one not in labels:
                raise ValueError(
                    f"{step.output_column}: when: {name} has no label {one!r}. {did_you_mean(one, labels)}"
                )


def named_by(step: Step, names: Iterable[str], in_code: bool = True) -> list[str]:
    """Those of these columns that the step's requests or conditions are made from."""
    used = [*step.needed_columns, *(condition[0] for group in step.conditions for condition in group)]
    used += [name for name in Template(step.prompt_template).names if root_of(name) not in step.template_vars]
    roots, names = {root_of(name).casefold() for name in used}, list(names)
    mentioned = step.row_function.named(names) if step.row_function and in_code else []
    return [name for name in names if name.casefold() in roots or name in mentioned]
