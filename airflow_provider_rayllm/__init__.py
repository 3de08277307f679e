"""vLLM batch inference on Ray, for Apache Airflow."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_provider_rayllm.runtime.transform.inferencer import VLLMBatchInferencer
    from airflow_provider_rayllm.spec.checkpoint import CheckpointConfig
    from airflow_provider_rayllm.spec.checks import AccuracyCheck, DriftCheck, ShareCheck
    from airflow_provider_rayllm.spec.engine import LoRAConfig, vLLMEngineConfig
    from airflow_provider_rayllm.spec.placement import PlacementGroupConfig
    from airflow_provider_rayllm.spec.prompts import (
        ChatConfig,
        MultimodalConfig,
        RawPromptConfig,
        SharedPrefixConfig,
    )
    from airflow_provider_rayllm.spec.sampling import SamplingParams
    from airflow_provider_rayllm.tasks.row_function.llm import LLM

    LLMConfig = vLLMConfig = vLLMEngineConfig

__version__ = "0.2.0"

__all__ = [
    "LLM",
    "AccuracyCheck",
    "ChatConfig",
    "CheckpointConfig",
    "DriftCheck",
    "LLMConfig",
    "LoRAConfig",
    "MultimodalConfig",
    "PlacementGroupConfig",
    "RawPromptConfig",
    "SamplingParams",
    "ShareCheck",
    "SharedPrefixConfig",
    "VLLMBatchInferencer",
    "vLLMConfig",
    "vLLMEngineConfig",
]

# Airflow imports this module for every DAG file that it parses, so names load on first use.
_MODULE_OF = {
    "AccuracyCheck": "spec.checks",
    "ChatConfig": "spec.prompts",
    "CheckpointConfig": "spec.checkpoint",
    "DriftCheck": "spec.checks",
    "LLM": "tasks.row_function.llm",
    "LoRAConfig": "spec.engine",
    "MultimodalConfig": "spec.prompts",
    "PlacementGroupConfig": "spec.placement",
    "RawPromptConfig": "spec.prompts",
    "SamplingParams": "spec.sampling",
    "ShareCheck": "spec.checks",
    "SharedPrefixConfig": "spec.prompts",
    "VLLMBatchInferencer": "runtime.transform.inferencer",
    "vLLMEngineConfig": "spec.engine",
}
# Code that was written for Ray Data's proposed API uses these.
_OTHER_NAMES = {"LLMConfig": "vLLMEngineConfig", "vLLMConfig": "vLLMEngineConfig"}


def __getattr__(name: str) -> Any:
    name = _OTHER_NAMES.get(name, name)
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
