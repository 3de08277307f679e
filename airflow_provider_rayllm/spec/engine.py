"""Which model answers, and how its engine is set up."""

import json
import re
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.base import Answers, Effect, PathText, Settings, Sizes, Steers

CREDENTIAL = re.compile("hf_token|session_token|secret|password|api_key|access_key", re.IGNORECASE)
# Gateways take the keys of the services behind them in a request's body, under many names.
_CREDENTIAL_IN_A_BODY = re.compile(
    rf"{CREDENTIAL.pattern}|authorization|credential|connection.?string|cookie|headers$"
    r"|(^|(api|access|auth|bearer|private|refresh|subscription)[-_]?)(key|token)$"
    r"|(?<!cache)(?<!bos)(?<!eos)[-_](key|token)$",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(r"^(Bearer |sk-)|://[^/\s]*:[^/\s]*@|[?&](sig|token|(api.?)?key)=", re.IGNORECASE)
_SET_BY_THE_JOB = {
    **dict.fromkeys(("messages", "prompt", "input"), "input_column"),
    **dict.fromkeys(
        ("n", "max_tokens", "max_completion_tokens", "logprobs", "top_logprobs"), "sampling_params"
    ),
    **dict.fromkeys(("response_format", "structured_outputs"), "sampling_params.structured_outputs"),
    **{name: name for name in ("model", "tools", "tool_choice")},
}


def _texts_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """At any depth, each with the name that it stands under."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts_in(item, name if name.lower().endswith("headers") else str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item, name)


def _require_json(values: dict[str, Any]) -> None:
    try:
        json.dumps(values)
    except TypeError as error:
        raise ValueError(f"values travel to the cluster as JSON, so use plain ones: {error}") from None


class LoRAConfig(Settings):
    """One adapter for the job (``path``), one for each row (``column``), or both.

    A row whose cell is null gets ``path``, or the base model if there is none.
    """

    positional: ClassVar[tuple[str, ...]] = ("path",)

    path: Answers[PathText | None] = None
    """The job's adapter: a Hugging Face name, or a folder on a disk or in a bucket."""
    column: Answers[str | None] = None
    """The column that names each row's adapter."""
    adapters: Answers[dict[str, PathText]] = Field(default_factory=dict)
    """The adapter for each value of ``column``. Rows with other values are error rows."""
    root: Answers[PathText | None] = None
    """A folder with one subfolder for each value of ``column``."""
    max_lora_rank: Sizes[PositiveInt | None] = None
    """By default, the highest rank among the named adapters, and at least 64 if rows can name others."""
    max_loras: Sizes[PositiveInt] = 4
    """How many adapters one batch of the engine may mix."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path is None and self.column is None:
            raise ValueError("give path (one adapter for the job) or column (one for each row)")
        if (self.adapters or self.root) and self.column is None:
            raise ValueError("adapters and root need column, which says what each row uses")
        if self.adapters and self.root:
            raise ValueError("give adapters or root, not both")
        return self


class vLLMEngineConfig(Settings):
    """Stands for the three engine arguments."""

    positional: ClassVar[tuple[str, ...]] = ("model", "lora_config", "vllm_kwargs")

    model: PathText
    lora_config: LoRAConfig | None = None
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)


def with_the_engine_unpacked(data: dict[str, Any]) -> dict[str, Any]:
    """A `vLLMEngineConfig` as ``model`` stands for three settings."""
    if not isinstance(data.get("model"), vLLMEngineConfig | dict):
        return data
    engine = vLLMEngineConfig.parse(data["model"])
    inside = {name: value for name, value in engine if value and name != "model"}
    for name in inside:
        if data.get(name):
            raise ConfigError(f"Give {name} inside vLLMEngineConfig or beside it, not both.")
    return data | inside | {"model": engine.model}


class TokenPrices(Settings):
    """What an endpoint charges for a million tokens, in any one currency."""

    effect_of_all: ClassVar[Effect] = Effect.STEERS_THE_RUN

    input: float = Field(ge=0, allow_inf_nan=False)
    """For the tokens of prompts, whether the service had cached them or not."""
    output: float | None = Field(None, ge=0, allow_inf_nan=False)
    """For the tokens of answers, with their thinking. Only embeddings need none."""

    def of(self, prompt_tokens: int, generated_tokens: int) -> float:
        return (prompt_tokens * self.input + generated_tokens * (self.output or 0)) / 1e6


class EndpointConfig(Settings):
    """An OpenAI-compatible server that answers in place of an engine of our own."""

    url: str
    """The base address as the Ray workers reach it, such as ``http://llm.internal:8000/v1``."""
    max_concurrency: PositiveInt = 64
    """How many calls each worker has in flight."""
    max_retries: int = Field(8, ge=0)
    """How often a failed call is tried again. The pauses double from 0.5 s to 60 s, and follow
    ``Retry-After``."""
    request_timeout: PositiveFloat = 600
    """Seconds for one call. ``timeouts.stall`` does not apply to an endpoint."""
    extra_body: Answers[dict[str, Any]] = Field(default_factory=dict)
    """Fields that are sent with every request, such as ``reasoning_effort``. They are stored with the
    output, so a key among them is refused."""
    token_prices: TokenPrices | None = None
    """For the summary's ``cost`` and for ``max_cost``."""

    @field_validator("extra_body")
    @classmethod
    def _check_the_extra_body(cls, fields: dict[str, Any]) -> dict[str, Any]:
        _require_json(fields)
        for name, text in _texts_in(fields):
            if _CREDENTIAL_IN_A_BODY.search(name) or _SECRET_TEXT.search(text):
                raise ValueError(f"{name} would be stored with the output. Put the key in endpoint_conn_id.")
        for name in fields:
            if name in _SET_BY_THE_JOB:
                raise ValueError(f"the job sends {name} itself. Use the setting {_SET_BY_THE_JOB[name]}.")
            if name in ("stream", "stream_options", "encoding_format"):
                raise ValueError(f"the job decides how answers travel. Remove {name}.")
        return fields

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("expected an address such as http://llm.internal:8000/v1")
        if parts.username or parts.password or parts.query:
            raise ValueError("the address is stored with the output. Put the key in endpoint_conn_id.")
        return url.rstrip("/")


class TokenizerConfig(Settings):
    """The pool that tokenizes prompts beside each engine."""

    pool: Literal["threads", "actors"] = "threads"
    """Whether the pool is made of threads in the worker, or of Ray actors."""
    size: PositiveInt | None = None
    """The number of threads or actors. By default 2 to 8, depending on the cores."""


class EngineSettings(Settings):
    """Which model answers, and in which engine."""

    model: Answers[PathText] = Field(min_length=1)
    """A Hugging Face name, or a folder on a disk or in a bucket. A ``vLLMEngineConfig`` can stand for
    ``model``, ``lora_config`` and ``vllm_kwargs`` together."""
    vllm_kwargs: Answers[dict[str, Any]] = Field(default_factory=dict)
    """vLLM's engine arguments. Those that only size or tune the engine change no answer. See
    docs/reference.md#vllms-arguments."""
    endpoint: Steers[EndpointConfig | None] = None
    """An OpenAI-compatible server that answers in place of an engine, or just its address. See
    docs/workloads/endpoint.md."""

    @field_validator("vllm_kwargs")
    @classmethod
    def _check_vllm_kwargs(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if secret := next((name for name, _ in _texts_in(arguments) if CREDENTIAL.search(name)), None):
            raise ValueError(
                f"{secret} would be stored with the output. Use hf_conn_id or aws_conn_id, "
                "or the cluster's own variables."
            )
        if "model" in arguments:
            raise ValueError("give model as a setting of its own")
        for name in ("tensor_parallel_size", "pipeline_parallel_size"):
            if name in arguments:
                if not str(arguments[name]).isdigit() or int(arguments[name]) < 1:
                    raise ValueError(f"{name} must be a whole number of at least 1")
                arguments[name] = int(arguments[name])
        if arguments.get("data_parallel_size", 1) != 1:
            raise ValueError("use num_workers in place of data_parallel_size")
        _require_json(arguments)
        return arguments

    @property
    def tensor_parallel_size(self) -> int:
        return int(self.vllm_kwargs.get("tensor_parallel_size", 1))

    @property
    def ranks(self) -> int:
        """TP x PP: the devices of one engine."""
        return self.tensor_parallel_size * int(self.vllm_kwargs.get("pipeline_parallel_size", 1))
