"""A vector for each row."""

import asyncio
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.models.pooling import check_dense_layers, pooling_of
from airflow_provider_rayllm.engines.protocol import Completion, Options, Request
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.contract import Ask, Row, Task
from airflow_provider_rayllm.tasks.options import NO_ROOM


class Embed(Task):
    pooling = "embed"
    answers_with = "numbers"
    openai_prompts = (*Task.openai_prompts, "input")

    def __init__(self, settings: Step) -> None:
        super().__init__(settings)
        self.refuse_sampling()

    def settings_from(self, model: ModelConfig) -> dict[str, Any]:
        check_dense_layers(model)
        if model.reads_messages and self.settings.prompt_config is None:
            raise ConfigError(
                f"{model.name} reads its texts through its chat template. Set "
                "prompt_config={'type': 'chat'}, with the prompt from the model's card as its system_prompt."
            )
        arguments, given = model.arguments, model.arguments.get("pooler_config") or {}
        if given.keys() & {"pooling_type", "seq_pooling_type"}:
            return {}
        told = ((pooling := pooling_of(model)) and pooling.pooler_config) or {}
        if size := model.file("config_sentence_transformers.json").get("truncate_dim"):
            told = told | {"dimensions": size}
            arguments = arguments | {
                "hf_overrides": {"is_matryoshka": True, **arguments.get("hf_overrides", {})}
            }
        return {"vllm_kwargs": arguments | {"pooler_config": told | given}} if told else {}

    def request(self, row: Row) -> Request:
        if unused := [name for name in row.overrides if name not in ("seed", "dimensions")]:
            raise RowError(f"An embedding takes no {', '.join(unused)}. Remove them from the row.")
        dimensions = row.overrides.get("dimensions")
        if dimensions is None:
            return Request(self.settings.sampling_params)
        if type(dimensions) is not int or dimensions < 1:
            raise RowError("The row's dimensions must be a whole number of at least 1.")
        if row.answer_columns is not None and f"{self.name}_dimensions" not in row.answer_columns:
            raise RowError(f"The row sets dimensions, but the output's vectors have one size. {NO_ROOM}")
        return Request(self.settings.sampling_params, options=Options(dimensions=dimensions))

    async def run(self, row: Row, llm: Ask) -> Completion:
        """A batch line with several inputs."""
        first, *others = await asyncio.gather(*map(llm, row.requests))
        tokens = first.prompt_tokens + sum(other.prompt_tokens for other in others)
        vectors = [other.embedding for other in others if other.embedding is not None]
        return replace(first, prompt_tokens=tokens, further_embeddings=vectors)

    def columns(self, row_fields: Collection[str]) -> dict[str, pa.DataType]:
        columns = {self.name: pa.list_(pa.float32())}
        if "dimensions" in row_fields or self.settings.writes_whole_replies:
            columns[f"{self.name}_dimensions"] = pa.int32()
        if "inputs" in row_fields or self.settings.writes_whole_replies:
            columns[f"{self.name}_embeddings"] = pa.list_(pa.list_(pa.float32()))
        return columns

    def cells(self, result: Completion, sampling: SamplingParams | None, schema: pa.Schema) -> dict[str, Any]:
        name = self.name
        for vector in (result.embedding, *result.further_embeddings):
            # One number tells, in a fraction of the time of a test of each.
            if vector is not None and not math.isfinite(
                sum(vector) if isinstance(vector, list) else vector.dot(vector)
            ):
                return self.not_a_number()
        cells: dict[str, Any] = {name: result.embedding, f"{name}_dimensions": result.dimensions}
        if result.further_embeddings:
            if f"{name}_embeddings" not in schema.names:
                return {f"{name}_error": f"The row has several inputs, but the output holds one. {NO_ROOM}"}
            cells[f"{name}_embeddings"] = [result.embedding, *result.further_embeddings]
        return cells

    def finish(self, answers: pa.Table, embedding_size: int | None) -> pa.Table:
        """An endpoint promises no size."""
        size = embedding_size or next(map(len, answers[0].drop_null()), None)
        if f"{self.name}_dimensions" in answers.column_names or self.settings.endpoint or size is None:
            return answers
        return answers.set_column(0, self.name, answers[0].cast(pa.list_(pa.float32(), size)))
