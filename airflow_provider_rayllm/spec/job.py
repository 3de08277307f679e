"""A job over files: flat, as users write it, and in the parts that the rest of the code takes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import PositiveFloat, model_validator

from airflow_provider_rayllm.spec.base import Settings, Steers
from airflow_provider_rayllm.spec.columns import Column, named_by
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.spec.prompts import AudioConfig, MultimodalConfig
from airflow_provider_rayllm.spec.sink import SinkSettings
from airflow_provider_rayllm.spec.source import SourceSettings
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.spec.stored import StoredJob


class BudgetSettings(Settings):
    gpu_hour_price: Steers[PositiveFloat | None] = None
    """The price of one GPU-hour, for the cost in the summary, the report and a trial's projection."""
    max_gpu_hours: Steers[PositiveFloat | None] = None
    """Stop after this many GPU-hours. See docs/cost.md#set-a-ceiling."""
    max_cost: Steers[PositiveFloat | None] = None
    """Stop at this cost. See docs/cost.md#set-a-ceiling."""


class JobSpec(InferenceSpec, SourceSettings, SinkSettings, BudgetSettings):
    """The one spec behind the operator's arguments and the YAML file of ``rayllm run``."""

    @model_validator(mode="after")
    def _check_the_output(self) -> Self:
        if self.output_format == "openai" and self.output_columns:
            raise ValueError("OpenAI's result format holds one answer, and no output_columns. Write Parquet.")
        if self.output_table and self.output_format != "parquet":
            raise ValueError("output_table is filled from Parquet output. Remove output_format.")
        if self.output_format == "openai" and (self.typed_output or self.output_schema):
            name = "typed_output" if self.typed_output else "output_schema"
            raise ValueError(f"OpenAI's result format has no place for {name}. Write Parquet.")
        if self.output_format == "openai" and self.keep_columns is not None:
            raise ValueError("OpenAI's result format holds no input columns. Remove keep_columns.")
        return self

    @model_validator(mode="after")
    def _check_one_row_to_many(self) -> Self:
        if self.output_format == "openai" and (self.chunk or self.explode):
            name = "chunk" if self.chunk else "explode"
            raise ValueError(
                f"OpenAI's result format has one line for each id, unlike {name}. Write Parquet."
            )
        if not self.chunk:
            return self
        first = self.steps[0]
        if not first.input_column or first.input_is_json:
            raise ValueError("chunk cuts the plain text in input_column. Name that, without input_is_json.")
        if any(isinstance(step.media_config, AudioConfig) for step in _with_pieces(self.steps).values()):
            raise ValueError("chunk cuts text, and not sound. Cut the transcripts in a second job.")
        if self.input_options.format == "files":
            raise ValueError("chunk cuts text, and the format 'files' gives only paths. Use 'documents'.")
        if self.input_column not in ("", first.input_column):
            raise ValueError(
                f"chunk cuts {self.input_column!r}, so put first in output_columns a column that reads it."
            )
        for step in () if self.chunk.tokens else _with_pieces(self.steps).values():
            unknown = {
                "an endpoint does not tell its context": step.endpoint,
                "a row function writes its own prompts": step.row_function,
                "images take a part of the context": isinstance(step.prompt_config, MultimodalConfig),
            }
            for why in (why for why, holds in unknown.items() if holds):
                raise ValueError(
                    f"chunk needs tokens, since {why}. Give them, as in chunk={{'tokens': 500}}."
                )
        return self

    @model_validator(mode="after")
    def _check_the_price(self) -> Self:
        for endpoint in (step.endpoint for step in self.steps if self.max_cost):
            if not (endpoint.token_prices if endpoint else self.gpu_hour_price):
                price = "endpoint.token_prices" if endpoint else "gpu_hour_price"
                raise ValueError(f"max_cost needs a price to count with. Set {price} in the job.")
        return self

    @property
    def writes_whole_replies(self) -> bool:
        return self.output_format == "openai"

    def as_job(self) -> "Job":
        step = Step.part_of(self)
        step._writes_whole_replies = self.writes_whole_replies
        steps = self.steps if self.output_columns else (step,)
        for one in _with_pieces(steps).values() if self.chunk and not self.chunk.tokens else ():
            one._fills_the_context = True
        return Job(
            SourceSettings.part_of(self),
            steps,
            SinkSettings.part_of(self),
            PoolSettings.part_of(self),
            BudgetSettings.part_of(self),
        )


@dataclass(frozen=True)
class Job:
    source: SourceSettings
    steps: tuple[Step, ...]
    sink: SinkSettings
    pool: PoolSettings
    budget: BudgetSettings

    @property
    def step(self) -> Step:
        """The first, which uses no other. Its requests decide a sample, and tell a moved file's rows."""
        return self.steps[0]

    @property
    def has_columns(self) -> bool:
        """Whether it was written with ``output_columns``."""
        return isinstance(self.step, Column)

    @property
    def steps_with_pieces(self) -> dict[int, Step]:
        """Those that read what ``chunk`` cuts, by their numbers."""
        return _with_pieces(self.steps) if self.source.chunk else {}

    @property
    def contexts(self) -> list[str]:
        """What bears on the size of pieces, and is in no fingerprint."""
        steps = self.steps_with_pieces.values()
        return sorted(str(step.vllm_kwargs.get("max_model_len", "the model's own")) for step in steps)

    def fills_other_contexts_than(self, contexts: list[str]) -> bool:
        """Pieces that fill the context change with it."""
        return bool(self.source.chunk and not self.source.chunk.tokens and contexts != self.contexts)

    def with_steps(self, steps: Iterable[Step]) -> Self:
        return replace(self, steps=tuple(steps))

    def stored(self) -> StoredJob:
        """Without code, or anything that brings code. A retry gets those from whoever submits it."""
        code: Any = {"runtime_env": True, "row_function": {"files"}}
        parts = (self.source, self.sink, self.budget, self.pool)
        flat = dict(pair for part in parts for pair in part.model_dump(mode="json", exclude=code).items())
        steps = [step.model_dump(mode="json", exclude=code) for step in self.steps]
        if not self.has_columns:
            return StoredJob.model_validate(flat | steps[0])
        first = {name: steps[0][name] for name in ("input_column", "output_column")}
        columns = {step["output_column"]: step for step in steps}
        return StoredJob.model_validate(flat | first | {"output_columns": columns})


def _with_pieces(steps: tuple[Step, ...]) -> dict[int, Step]:
    column = [steps[0].input_column]
    return {number: step for number, step in enumerate(steps) if step.row_function or named_by(step, column)}
