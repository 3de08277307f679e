"""One step of a job: what is asked for each row, and of which model."""

import re
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import to_jsonable_python

from airflow_provider_rayllm.spec.base import Answers, Steers
from airflow_provider_rayllm.spec.engine import EngineSettings, LoRAConfig, TokenizerConfig
from airflow_provider_rayllm.spec.output_schema import as_the_model_gets_it, json_schema_of
from airflow_provider_rayllm.spec.prompts import AudioConfig, MediaConfig, MultimodalConfig, PromptConfig
from airflow_provider_rayllm.spec.proxy import ProxyConfig
from airflow_provider_rayllm.spec.reply import ReplySettings
from airflow_provider_rayllm.spec.row_function import GivenFunction
from airflow_provider_rayllm.spec.runtime_env import Environment
from airflow_provider_rayllm.spec.sampling import SamplingParams, StructuredOutputs
from airflow_provider_rayllm.spec.selection import Condition
from airflow_provider_rayllm.spec.template import NAME, Template, root_of


class Step(ReplySettings, EngineSettings, Environment):
    """Only the `EngineSettings` bind an engine, so one can serve steps that differ in the rest."""

    input_column: Answers[str] = ""
    """The column with each row's text, conversation, image or recording. It is required unless there is a
    ``row_function``."""
    row_function: Answers[GivenFunction | None] = None
    """An async function that answers one row, or its name as ``module:function``. See
    docs/workloads/row-functions.md."""
    output_column: Answers[str] = Field("response", min_length=1)
    """The name of the answer's column, and the prefix of the columns beside it."""
    task: Answers[str] = "generate"
    """What to compute for each row: ``generate``, ``classify``, ``score``, ``embed`` or ``transcribe``."""
    labels: Answers[list[str] | None] = Field(None, min_length=2)
    """The labels for ``classify``. A model with a classification head brings its own."""
    proxy: Answers[ProxyConfig | None] = None
    """A cheap classifier for the rows that it is sure of. See docs/workloads/classify.md#a-proxy."""
    query_column: Answers[str | None] = Field(None, min_length=1)
    """For ``score``, the column with the query that ``input_column`` is scored against."""
    language: Answers[str | None] = Field(None, min_length=1)
    """For ``transcribe``, the code of the spoken language, such as ``de``. By default, it is detected in each
    recording. See docs/workloads/audio.md."""
    audio_config: Steers[AudioConfig | None] = None
    """For ``transcribe``, the folders and hosts that rows may name."""
    prompt_config: Answers[PromptConfig | None] = None
    """How a row becomes a prompt. See docs/workloads/prompts.md."""
    system_prompt: Answers[str | None] = Field(None, exclude=True)
    """The system message, for a job without a ``prompt_config``."""
    template: Answers[str | None] = None
    """The text of the prompt, such as ``Customer: {input}``, for a job without a ``prompt_config``."""
    template_vars: Answers[dict[str, Any]] = Field(default_factory=dict)
    """Values for ``{name}`` in the template, the system prompt and the prefix."""
    input_is_json: Answers[bool] = False
    """Parse the text in ``input_column`` as JSON, such as a conversation in a CSV file."""
    truncate_prompts: Answers[Literal["left", "right"] | None] = None
    """The end to cut from a text that is too long. See docs/workloads/prompts.md#prompts-that-do-not-fit."""
    sampling_params: Answers[SamplingParams] = Field(default_factory=SamplingParams)
    """How tokens are chosen. See docs/workloads/sampling.md."""
    sampling_column: Answers[str | None] = None
    """A column of mappings that override ``sampling_params`` for their row."""
    output_schema: Answers[dict[str, Any] | None] = None
    """A pydantic model or a JSON schema that every answer must fit.
    See docs/workloads/structured-output.md."""
    typed_output: Answers[bool] = False
    """Add the column ``<output_column>_parsed``, typed by the JSON schema of ``structured_outputs``."""
    lora_config: Answers[LoRAConfig | None] = None
    """The LoRA adapter of the job, or of each row. See docs/workloads/lora.md."""
    tokenizer_config: Steers[TokenizerConfig] = Field(default_factory=TokenizerConfig)
    """The pool that tokenizes prompts beside each engine."""

    _writes_whole_replies: bool = False
    _fills_the_context: bool = False

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        """The short ways become the long ones, so both make the same requests."""
        if (system_prompt := data.pop("system_prompt", None)) is not None:
            if data.get("prompt_config") is not None:
                raise ValueError("give system_prompt inside prompt_config, not beside it")
            template = {"template": data.pop("template")} if data.get("template") is not None else {}
            data["prompt_config"] = {"system_prompt": system_prompt, **template}
        if data.get("output_schema") is not None:
            data["output_schema"] = json_schema_of(data["output_schema"])
        return data

    @field_validator("labels", mode="before")
    @classmethod
    def _check_the_labels(cls, labels: Any) -> Any:
        if not isinstance(labels, list | tuple):
            return labels
        if any(isinstance(label, bool) for label in labels):
            raise ValueError('YAML reads yes, no, true and false as booleans. Put them in quotes: "yes".')
        labels = [str(label) if isinstance(label, int) else label for label in labels]
        for number, label in enumerate(labels):
            if isinstance(label, str) and not label.strip():
                raise ValueError("a label is empty. Remove it.")
            if label in labels[:number]:
                raise ValueError(f"{label!r} is given twice. Keep one.")
        return labels

    @field_validator("template_vars")
    @classmethod
    def _check_the_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name, value in variables.items():
            if name in ("input", "image") or not re.fullmatch(NAME, name):
                raise ValueError(f"{name!r} cannot name a variable. Use a plain word, not input or image.")
            if value is None:
                raise ValueError(f"{name!r} has no value. Is its parameter or XCom missing?")
        return dict(to_jsonable_python(variables, fallback=str))

    @model_validator(mode="after")
    def _check_the_request(self) -> Self:
        if self.only_holds_defaults:
            return self
        if not (self.input_column or self.row_function):
            raise ValueError("input_column is required: it names the column with the prompts")
        if self.template is not None and self.prompt_config is not None:
            raise ValueError("give template inside prompt_config, not beside it")
        if self.input_column in self.template_vars:
            raise ValueError(f"template_vars has {self.input_column!r}, which is input_column. Rename it.")
        if not self._names_of_columns:
            raise ValueError(
                "the template names no column, so every row would get the same prompt. Add {input}, "
                "in single braces."
            )
        if self.proxy and isinstance(self.prompt_config, MultimodalConfig):
            raise ValueError("a proxy reads only text, and these prompts have images. Remove proxy.")
        if self.output_schema is not None:
            self._constrain_by_the_output_schema()
        structured = self.sampling_params.structured_outputs
        if self.typed_output and not (structured and structured.json_schema):
            raise ValueError("typed_output needs a JSON schema in sampling_params.structured_outputs")
        return self

    def _constrain_by_the_output_schema(self) -> None:
        if self.row_function or self.typed_output or not self.output_schema:
            raise ValueError(
                "output_schema takes a schema that is not empty, and no typed_output beside it. A row "
                "function's return annotation takes its place."
            )
        given, schema = self.sampling_params.structured_outputs, as_the_model_gets_it(self.output_schema)
        if given and given.json_schema != schema:
            raise ValueError("output_schema and sampling_params.structured_outputs differ. Keep one.")
        structured = given or StructuredOutputs(json_schema=schema)
        self.sampling_params = self.sampling_params.model_copy(update={"structured_outputs": structured})

    @property
    def only_holds_defaults(self) -> bool:
        return False

    @property
    def conditions(self) -> list[list[Condition]]:
        """A row is asked only if it meets one of these lists, or if there are none."""
        return []

    @property
    def has_own_chat_template(self) -> bool:
        return bool(getattr(self.prompt_config, "chat_template", None))

    @property
    def answer_json_schema(self) -> dict[str, Any]:
        structured = self.sampling_params.structured_outputs
        return self.output_schema or (structured and structured.json_schema) or {}

    @property
    def prompt_template(self) -> str:
        if self.prompt_config is not None:
            return self.prompt_config.template
        return "{input}" if self.template is None else self.template

    @property
    def media_config(self) -> MediaConfig | None:
        """If a column holds or names a file for each row."""
        if self.task == "transcribe":
            return self.audio_config or AudioConfig()
        return self.prompt_config if isinstance(self.prompt_config, MultimodalConfig) else None

    @property
    def prompt_texts(self) -> dict[str, str]:
        """The texts that the user wrote for the model, by their setting."""
        others = {name: getattr(self.prompt_config, name, None) for name in ("system_prompt", "prefix")}
        return {"template": self.prompt_template} | {
            k: text for k, text in others.items() if text is not None
        }

    @property
    def _names_of_columns(self) -> list[str]:
        names = Template(self.prompt_template).names
        return [name for name in names if root_of(name) not in self.template_vars]

    @property
    def needed_columns(self) -> list[str]:
        """What every input must have. `tasks.placeholders` adds the columns that depend on the input."""
        names = [name for name in self._names_of_columns if name == root_of(name)]
        columns = [self.input_column, *(name for name in names if name != "input")]
        if isinstance(self.prompt_config, MultimodalConfig):
            columns = [self.input_column, *(name for name in columns[1:] if name != "image")]
            columns.append(self.prompt_config.image_column or self.input_column)
        optional = (self.query_column, self.sampling_column, self.lora_config and self.lora_config.column)
        return list(dict.fromkeys(column for column in (*columns, *optional) if column))

    def columns_for_requests(self, columns: Iterable[str], places: Iterable[str]) -> list[str]:
        """Of `Plan.places`, a row function gets only those that it names, so that its rows can move."""
        keys = set(places)
        unnamed = keys.difference(self.row_function.named(keys)) if self.row_function else set()
        return [name for name in columns if name not in unnamed]

    @property
    def context_shapes_answers(self) -> bool:
        """If not, the context's length only decides which rows fit."""
        return self.truncate_prompts is not None or self.sampling_params.max_tokens is None

    @property
    def fills_the_context(self) -> bool:
        """Whether ``chunk`` cuts its texts to the model's whole context."""
        return self._fills_the_context

    @property
    def writes_whole_replies(self) -> bool:
        """Whether the output has room for every choice and its logprobs, whatever the sampling asks."""
        return self._writes_whole_replies
