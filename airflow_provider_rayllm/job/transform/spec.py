"""The settings of a transform."""

from __future__ import annotations

from typing import Self

from pydantic import model_validator

from airflow_provider_rayllm.job.models.sources import kind_of
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.spec.prompts import MultimodalConfig
from airflow_provider_rayllm.storage.paths import normalize


class TransformSpec(InferenceSpec):
    id_column: str | None = None
    """Names each row for the checkpoint and for its seed."""

    @model_validator(mode="after")
    def _require_a_checkpoint_path(self) -> Self:
        if "checkpoint_config" in self.model_fields_set and self.checkpoint_config.path is None:
            raise ValueError("a transform has no output folder, so checkpoint_config needs a path")
        return self

    def with_absolute_paths(self) -> Self:
        """Workers have another working folder."""
        spec = self.model_copy(deep=True)
        if spec.endpoint is None:
            spec.model = _absolute(spec.model)
        if tokenizer := spec.vllm_kwargs.get("tokenizer"):
            spec.vllm_kwargs["tokenizer"] = _absolute(tokenizer)
        if lora := spec.lora_config:
            lora.path, lora.root = lora.path and _absolute(lora.path), lora.root and normalize(lora.root)
            lora.adapters = {name: _absolute(source) for name, source in lora.adapters.items()}
        if isinstance(images := spec.prompt_config, MultimodalConfig) and images.allowed_folders:
            images.allowed_folders = [normalize(folder) for folder in images.allowed_folders]
        if spec.checkpoint_config.path:
            spec.checkpoint_config.path = normalize(spec.checkpoint_config.path)
        return spec


def _absolute(source: str) -> str:
    return source if kind_of(source) == "hub" else normalize(source)
