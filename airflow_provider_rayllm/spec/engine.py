"""Which model answers, and how its engine is set up."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from airflow_provider_rayllm.spec.base import Settings


class LoRAConfig(Settings):
    """One adapter for the job (``path``), one for each row (``column``), or both.

    An adapter is a Hugging Face name, a local folder or an S3 prefix. A row whose cell is null
    gets ``path``, or the base model if there is none.
    """

    positional: ClassVar[tuple[str, ...]] = ("path",)

    path: str | None = None
    column: str | None = None
    adapters: dict[str, str] = Field(default_factory=dict)
    """The adapter for each value of ``column``. Other values are then error rows."""
    root: str | None = None
    """A folder or S3 prefix with one subfolder for each value of ``column``."""
    max_lora_rank: PositiveInt | None = None
    """By default, the highest rank among the named adapters, or 64 if rows name their own."""
    max_loras: PositiveInt = 4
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

    model: str
    lora_config: LoRAConfig | None = None
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)


class EndpointConfig(Settings):
    """An OpenAI-compatible server that answers in place of an engine of our own."""

    url: str
    """The base address, such as ``http://llm.internal:8000/v1``."""
    max_concurrency: PositiveInt = 64
    max_retries: int = Field(8, ge=0)
    request_timeout: PositiveFloat = 600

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
    size: PositiveInt | None = None
    """By default, sized from the cores."""
