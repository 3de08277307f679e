"""Text for each row."""

import functools
import hashlib
import json
import math
from collections.abc import Collection, Iterator
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import CUT_OFF_UNASKED
from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.protocol import (
    Candidate,
    Choice,
    Completion,
    EngineNeeds,
    Logprobs,
    Request,
)
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.spec.prompts import RawPromptConfig
from airflow_provider_rayllm.spec.reply import ReplySettings
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.contract import Row, Task
from airflow_provider_rayllm.tasks.json_types import arrow_type, as_validated, read_json
from airflow_provider_rayllm.tasks.options import (
    NO_ROOM,
    ROW_OPTIONS,
    has_room_for_calls,
    job_options,
    row_options,
)
from airflow_provider_rayllm.tasks.structured import checked, is_cut_off_unasked, typed

# Rows are read on threads, and older pydantic fails if several are the first to use a deferred model.
SamplingParams.model_rebuild()
ReplySettings.model_rebuild()

# JSON has no minus infinity. vLLM's server writes this value for it too.
LOWEST_LOGPROB = -9999.0
_VLLMS_MAX_LOGPROBS = 20
_NO_ROOM_FOR_CALLS = f"The output has no column for tool calls. Set tool_choice in the job. {NO_ROOM}"
_CANDIDATE = pa.struct(
    {
        "token": pa.string(),
        "token_id": pa.int32(),
        "logprob": pa.float64(),
        "prob": pa.float64(),
        "rank": pa.int32(),
        "chosen": pa.bool_(),
    }
)
_LOGPROBS = pa.list_(pa.list_(_CANDIDATE))
_TOOL_CALLS = pa.list_(pa.struct({"id": pa.string(), "name": pa.string(), "arguments": pa.string()}))


class Generate(Task):
    def __init__(self, settings: Step) -> None:
        super().__init__(settings)
        if settings.tools and isinstance(settings.prompt_config, RawPromptConfig):
            raise ConfigError("tools reach the model through its chat template. Remove RawPromptConfig.")
        self._sampling, self._options = settings.sampling_params, job_options(settings)
        name, self._schema = self.name, settings.answer_json_schema
        self._text_column = f"{name}_text" if settings.output_schema else name
        self._typed_column = name if settings.output_schema else settings.typed_output and f"{name}_parsed"
        self._merged = functools.lru_cache(maxsize=4096)(self._merge)

    def settings_from(self, model: ModelConfig) -> dict[str, Any]:
        # Here and not in the engine, since only some versions of vLLM read these, and they change answers.
        defaults = model.generation_defaults
        own = {
            name: defaults[name]
            for name in self._sampling.left_to_the_model
            if defaults.get(name) is not None
        }
        found = {"sampling_params": SamplingParams.parse(self._sampling.model_dump() | own)} if own else {}
        return {**found, "reasoning": True} if self._must_part_the_channels(model) else found

    def _must_part_the_channels(self, model: ModelConfig) -> bool:
        """gpt-oss always thinks, and the marks between its thinking and its answer do not show in text."""
        if model.values.get("model_type") != "gpt_oss" or self.settings.reasoning:
            return False
        if self._sampling.structured_outputs:
            return "reasoning" not in self._reply_parts(())
        return not isinstance(self.settings.prompt_config, RawPromptConfig)

    def needs(self, row_fields: Collection[str]) -> EngineNeeds:
        sampling, structured = self._sampling, self._sampling.structured_outputs
        most = max(sampling.logprobs or 0, sampling.prompt_logprobs or 0)
        return EngineNeeds(
            context_may_shrink=not self.settings.context_shapes_answers,
            dry=sampling.uses_dry or "dry_multiplier" in row_fields,
            reasoning=self.settings.reasoning,
            max_logprobs=most if most > _VLLMS_MAX_LOGPROBS else None,
            prompt_logprobs=sampling.prompt_logprobs is not None,
            disable_any_whitespace=bool(structured and structured.disable_any_whitespace),
            disable_additional_properties=bool(structured and structured.disable_additional_properties),
        )

    def request(self, row: Row) -> Request:
        overrides = dict(row.overrides)
        seed = overrides.pop("seed", None)
        if seed is not None and not (isinstance(seed, int) and -(2**63) <= seed < 2**63):
            raise RowError("The row's seed must be a whole number of at most 64 bits.")
        if seed is None and self._sampling.seed is not None:
            # One seed for all would give equal prompts equal answers. The name holds the row's place.
            hashed = hashlib.blake2b(
                f"{self._sampling.seed}/{row.name}".encode(errors="replace"), digest_size=8
            )
            seed = int.from_bytes(hashed.digest()) >> 2
        options = self._options
        if own := {name: overrides.pop(name) for name in overrides.keys() & ROW_OPTIONS}:
            options = row_options(options, own)
            if options.forces_a_call and not has_room_for_calls(self.settings, row.answer_columns):
                raise RowError(_NO_ROOM_FOR_CALLS)
        if not overrides:
            return Request(self._sampling, options=options, seed=seed)
        sampling = self._merged(json.dumps(overrides, default=str))
        if row.answer_columns is not None:
            self._require_room(sampling, row.answer_columns)
        return Request(sampling, options=options, seed=seed)

    def _merge(self, overrides: str) -> SamplingParams:
        changes = json.loads(overrides)
        if self._typed_column and "structured_outputs" in changes:
            raise RowError(
                "With typed_output or output_schema every row has the job's schema. Remove the row's own."
            )
        try:
            return SamplingParams.parse({**self._sampling.model_dump(), **changes})
        except ConfigError as error:
            raise RowError(f"The row's sampling settings are wrong. {error}") from None

    def _require_room(self, sampling: SamplingParams, columns: Collection[str]) -> None:
        for field, suffix, wanted in (
            ("n", "choices", sampling.n > 1),
            (
                "logprobs",
                "logprobs",
                sampling.logprobs is not None and not self.settings.writes_whole_replies,
            ),
            ("prompt_logprobs", "prompt_logprobs", sampling.prompt_logprobs is not None),
        ):
            if wanted and f"{self.name}_{suffix}" not in columns:
                raise RowError(
                    f"The row sets {field}, but the output has no column for the result. "
                    f"Set {field} in sampling_params too."
                )

    def is_repeatable(self, request: Request) -> bool:
        return request.sampling.temperature == 0

    def columns(self, row_fields: Collection[str]) -> dict[str, pa.DataType]:
        name, sampling = self.name, self._sampling
        columns = dict.fromkeys([name, self._text_column], pa.string())
        choice = {"text": pa.string(), "finish_reason": pa.string(), "generated_tokens": pa.int32()}
        if sampling.logprobs is not None or sampling.logprob_token_ids or "logprobs" in row_fields:
            columns[f"{name}_logprobs"] = choice["logprobs"] = _LOGPROBS
        if sampling.prompt_logprobs is not None or "prompt_logprobs" in row_fields:
            columns[f"{name}_prompt_logprobs"] = _LOGPROBS
        for suffix, kind in self._reply_parts(row_fields).items():
            columns[f"{name}_{suffix}"] = choice[suffix] = kind
        if self.settings.writes_whole_replies:
            columns[f"{name}_choices"] = pa.list_(pa.struct({**choice, "logprobs": _LOGPROBS}))
        elif sampling.n > 1 or "n" in row_fields:
            columns[f"{name}_choices"] = pa.list_(pa.struct(choice))
        if self._typed_column:
            columns[self._typed_column] = arrow_type(self._schema)
        return columns

    def _reply_parts(self, row_fields: Collection[str]) -> dict[str, pa.DataType]:
        settings, parts = self.settings, {}
        calls = settings.tools or settings.tool_choice or settings.tool_parser or "tools" in row_fields
        # A parser in vllm_kwargs alone leaves a plain answer whole. A structure or a call needs them apart.
        arguments = settings.vllm_kwargs
        places = (arguments, arguments.get("structured_outputs_config"))
        has_a_parser = any(isinstance(one, dict) and one.get("reasoning_parser") for one in places)
        must_split = has_a_parser and (calls or self._sampling.structured_outputs)
        if settings.reasoning or must_split or settings.writes_whole_replies:
            parts["reasoning"] = pa.string()
        if calls or settings.writes_whole_replies:
            parts["tool_calls"] = _TOOL_CALLS
        return parts

    def cells(self, result: Completion, sampling: SamplingParams | None, schema: pa.Schema) -> dict[str, Any]:
        name = self.name
        # Arrow takes from these what the schema has a column for.
        choices = [
            {
                "text": self._text(choice, schema),
                "finish_reason": choice.finish_reason,
                "generated_tokens": choice.generated_tokens,
                "logprobs": _positions(choice.logprobs),
                "reasoning": choice.reasoning,
                "tool_calls": [asdict(call) for call in choice.tool_calls] or None,
            }
            for choice in result.choices
        ]
        cells: dict[str, Any] = {
            self._text_column: choices[0]["text"],
            f"{name}_finish_reason": choices[0]["finish_reason"],
            f"{name}_logprobs": choices[0]["logprobs"],
            f"{name}_prompt_logprobs": _positions(result.prompt_logprobs),
            f"{name}_reasoning": choices[0]["reasoning"],
            f"{name}_tool_calls": choices[0]["tool_calls"],
            f"{name}_choices": choices,
        }
        try:
            has_bare_calls = any(choice.tool_calls and choice.whole_text is None for choice in result.choices)
            if has_bare_calls and f"{name}_tool_calls" not in schema.names:
                raise RowError(_NO_ROOM_FOR_CALLS)
            values = [checked(choice, sampling) for choice in result.choices]
            if self._typed_column:
                cells[self._typed_column] = self._typed(values[0], schema.field(self._typed_column).type)
            if any(is_cut_off_unasked(choice, sampling) for choice in result.choices):
                raise RowError(CUT_OFF_UNASKED)
        except RowError as error:
            cells[f"{name}_error"] = str(error)
        return cells

    def _typed(self, value: Any, kind: pa.DataType) -> Any:
        return typed(as_validated(value, self._schema, self._schema), kind)

    def adopted(self, cells: dict[str, Any], schema: pa.Schema) -> dict[str, Any] | None:
        name = self.name
        choices = cells.get(f"{name}_choices") or ()
        parts = {part: cells.get(f"{name}_{part}") for part in ("reasoning", "tool_calls", "logprobs")}
        for part, is_there in (parts | {"choices": len(choices) > 1}).items():
            if is_there and f"{name}_{part}" not in schema.names and not self.settings.writes_whole_replies:
                return None
        text = cells.get(f"{name}_text", cells[name])
        cells = cells | {name: None, self._text_column: text}
        if self._typed_column and not parts["tool_calls"]:
            try:
                cells[self._typed_column] = self._typed(
                    read_json(text), schema.field(self._typed_column).type
                )
            except (RowError, ValueError):
                return None
        return cells

    def finish(self, answers: pa.Table, embedding_size: int | None) -> pa.Table:
        """An answer that was reused from an output without choices is its own one choice."""
        name, text, column = self.name, self._text_column, f"{self.name}_choices"
        if column not in answers.column_names or answers[column].null_count <= answers[text].null_count:
            return answers
        kind = answers.schema.field(column).type

        def only_choice(row: dict[str, Any]) -> list[dict[str, Any]] | None:
            parts = {field.name: row.get(f"{name}_{field.name}") for field in kind.value_type}
            return None if row[text] is None else [parts | {"text": row[text]}]

        choices = pa.array([row[column] or only_choice(row) for row in answers.to_pylist()], kind)
        return answers.set_column(answers.column_names.index(column), column, choices)

    def _text(self, choice: Choice, schema: pa.Schema) -> str:
        """What the output has no column for stays in the text, if it came from there."""
        parts = {"reasoning": choice.reasoning, "tool_calls": choice.tool_calls}
        lacks_room = any(part and f"{self.name}_{name}" not in schema.names for name, part in parts.items())
        return choice.whole_text if lacks_room and choice.whole_text is not None else choice.text

    def warnings(self, result: Completion) -> Iterator[str]:
        yield from super().warnings(result)
        is_apart = any(choice.reasoning and choice.whole_text is None for choice in result.choices)
        if is_apart and "reasoning" not in self._reply_parts(()):
            yield "The endpoint sends thinking, which is not written. To keep it, set reasoning=True."


def _positions(logprobs: Logprobs | None) -> list[list[dict[str, Any]]] | None:
    if logprobs is None:
        return None
    return [
        sorted(map(_candidate, position), key=lambda one: (-one["logprob"], one["rank"] or 0))
        for position in logprobs
    ]


def _candidate(candidate: Candidate) -> dict[str, Any]:
    logprob = candidate.logprob if candidate.logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN too
    return {
        "token": candidate.token,
        "token_id": candidate.token_id,
        "logprob": logprob,
        "prob": math.exp(min(logprob, 0.0)),
        "rank": candidate.rank,
        "chosen": candidate.chosen,
    }
