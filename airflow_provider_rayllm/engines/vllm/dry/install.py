"""Chooses how DRY enters the installed vLLM."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from airflow_provider_rayllm.errors import ConfigError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_V1_PROCESSOR = f"{__package__}.runner_v1:DryProcessor"
_V2_PROCESSOR = f"{__package__}.runner_v2:DryProcessor"


def processor_path() -> str:
    """A value for vLLM's ``logits_processors``."""
    return _V1_PROCESSOR if _has("vllm.v1.sample.logits_processor") else _V2_PROCESSOR


def install(config: VllmConfig) -> None:
    """Add DRY, and keep the model runner that vLLM chose if that is possible."""
    if config.speculative_config is not None:
        raise ConfigError("DRY cannot go with speculative decoding. Remove one of them.")
    model, others = config.model_config, config.model_config.logits_processors or []
    if _has("vllm.v1.worker.gpu.sample.logits_processor"):
        model.logits_processors = [*others, _V2_PROCESSOR]
        if _uses_v2_runner(config):
            return
    model.logits_processors = [*others, processor_path()]
    if processor_path() == _V1_PROCESSOR and _uses_v2_runner(config):
        raise ConfigError("This vLLM's V2 model runner would ignore DRY. Unset VLLM_USE_V2_MODEL_RUNNER.")


def _uses_v2_runner(config: VllmConfig) -> bool:
    """A vLLM that no longer says so has no other."""
    return getattr(config, "use_v2_model_runner", True)


def _has(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
