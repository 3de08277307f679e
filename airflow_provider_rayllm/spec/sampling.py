"""How tokens are chosen: vLLM's sampling fields, and DRY."""

import dataclasses
import json
import re
from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_serializer, model_validator

from airflow_provider_rayllm.spec.base import Effect, Settings

# vLLM's fields for how results travel inside the engine. They do not change an answer, and we set them.
_TRANSPORT_FIELDS = {"output_kind", "skip_clone", "output_text_buffer_length", "flat_logprobs"}
# A model's generation_config.json can set these, so one that was left out differs from one at its default.
_ALSO_FROM_THE_MODEL = ("presence_penalty", "frequency_penalty", "skip_special_tokens")


class StructuredOutputs(Settings):
    """Constrain the answer. Give exactly one of the first six fields."""

    effect_of_all: ClassVar[Effect] = Effect.CHANGES_ANSWERS

    json_schema: dict[str, Any] | None = None
    """A JSON schema or a pydantic model. vLLM's name for it, ``json``, works too. The order of the schema's
    fields counts as part of the setting."""
    regex: str | None = None
    """A pattern that the whole answer must match."""
    choice: list[str] | None = Field(None, min_length=1)
    """The texts that the answer must be one of."""
    grammar: str | None = None
    """A grammar in vLLM's EBNF."""
    json_object: bool | None = None
    """``True`` asks for any JSON object."""
    structural_tag: str | None = None
    """vLLM's structural tag, which constrains only the text between given markers."""
    disable_any_whitespace: bool = False
    """Allow no free whitespace in JSON. It holds for the whole engine, so one row cannot set it."""
    disable_additional_properties: bool = False
    """Allow no fields beyond the schema's, in vLLM's ``guidance`` backend."""
    whitespace_pattern: str | None = None
    """A pattern for the whitespace between JSON's tokens, in the backends of vLLM that take one."""

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        schema = data.pop("json", None) or data.get("json_schema")
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_json_schema()
        return {**data, "json_schema": json.loads(schema) if isinstance(schema, str) else schema}

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = (self.json_schema, self.regex, self.choice, self.grammar, self.structural_tag)
        if sum(kind is not None for kind in kinds) + bool(self.json_object) != 1:
            raise ValueError("give exactly one of json, regex, choice, grammar, json_object, structural_tag")
        if self.regex is not None:
            try:
                re.compile(self.regex)
            except re.error as error:
                raise ValueError(f"the regex is not valid: {error}") from None
        return self


class SamplingParams(Settings):
    """vLLM's sampling fields, and those of DRY.

    When left out, ``temperature``, ``top_p``, ``top_k``, ``min_p``, the three penalties and
    ``skip_special_tokens`` come from the model's ``generation_config.json``, as in ``vllm serve``.
    """

    effect_of_all: ClassVar[Effect] = Effect.CHANGES_ANSWERS

    n: PositiveInt = 1
    """How many answers each row gets."""
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    """How random the choice of tokens is. 0 always takes the likeliest."""
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, allow_inf_nan=False)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    """The seed from which each row's own is made. See docs/workloads/sampling.md#seeds."""
    max_tokens: PositiveInt | None = 1024
    """The longest answer. vLLM's default of 16 would cut off nearly all. ``None`` allows all that the context
    holds."""
    min_tokens: int = Field(0, ge=0)
    stop: list[str] = Field(default_factory=list)
    """Texts that end the answer."""
    stop_token_ids: list[int] = Field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logprobs: int | None = Field(None, ge=-1)
    """The candidates to write for each token of the answer. See docs/workloads/sampling.md#logprobs."""
    prompt_logprobs: int | None = Field(None, ge=-1)
    """The same for each token of the prompt."""
    logprob_token_ids: list[int] | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = Field(default_factory=list)
    structured_outputs: StructuredOutputs | None = None
    """A schema, pattern or list of choices for the answer. See docs/workloads/structured-output.md."""
    skip_reading_prefix_cache: bool | None = None
    thinking_token_budget: int | None = None
    """The most tokens that the model may think for."""
    repetition_detection: dict[str, int] | None = None
    routed_experts_prompt_start: int = 0  # the output has no column for routed experts
    extra_args: dict[str, Any] | None = None

    dry_multiplier: float = Field(0.0, ge=0, allow_inf_nan=False)
    """The strength of the DRY penalty. 0 turns it off. See docs/workloads/sampling.md#dry."""
    dry_base: float = Field(1.75, ge=1, allow_inf_nan=False)
    """The factor by which the penalty grows with each further repeated token."""
    dry_allowed_length: PositiveInt = 2
    """The length of a repeat, in tokens, from which extending it is penalized."""
    dry_sequence_breakers: list[str] = Field(default_factory=lambda: ["\n", ":", '"', "*"])
    """A token whose text contains one of these ends a repeat."""
    dry_penalty_last_n: int = Field(-1, ge=-1)
    """How many tokens to look back. -1 is all, and 0 turns DRY off."""

    @model_validator(mode="wrap")
    @classmethod
    def _accept_vllms_class(cls, value: Any, handler: Any) -> Any:
        if hasattr(value, "__struct_fields__"):
            given = {name: getattr(value, name) for name in value.__struct_fields__}
            # A field that a later vLLM adds matters only if the user set it.
            defaults = type(value)()
            value = {
                name: _plain(item)
                for name, item in given.items()
                if not name.startswith("_") and (name in cls.model_fields or item != getattr(defaults, name))
            }
        return handler(value)

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in data.items() if name not in _TRANSPORT_FIELDS}

    @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str | int) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.n > 1 and self.temperature == 0:
            raise ValueError("n > 1 at temperature 0 gives the same answer n times. Raise the temperature.")
        if "" in self.stop:
            raise ValueError("stop holds an empty string. Remove it.")
        return self

    @property
    def left_to_the_model(self) -> set[str]:
        return set(_ALSO_FROM_THE_MODEL) - self.model_fields_set

    @property
    def has_a_chosen_limit(self) -> bool:
        return "max_tokens" in self.model_fields_set

    @model_serializer(mode="wrap")
    def _keep_left_out(self, handler: Any) -> Any:
        left_out = {*_ALSO_FROM_THE_MODEL, "max_tokens"} - self.model_fields_set
        return {name: value for name, value in handler(self).items() if name not in left_out}

    @property
    def uses_dry(self) -> bool:
        return self.dry_multiplier > 0 and self.dry_penalty_last_n != 0


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}
    return value
