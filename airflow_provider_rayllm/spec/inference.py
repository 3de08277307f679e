"""The settings that the file job and ``VLLMBatchInferencer.transform`` share."""

from typing import Any

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.checkpoint import CheckpointSettings
from airflow_provider_rayllm.spec.engine import vLLMEngineConfig
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.spec.step import Step

# People who come from Ray Data LLM or vLLM write these among the engine's arguments.
_ALSO_IN_VLLM_KWARGS = ("num_workers", "distributed_executor_backend")


class InferenceSpec(Step, PoolSettings, CheckpointSettings):
    """The parts as users write them: side by side. A function takes the part that it uses."""

    @staticmethod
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

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        # None means "left out" for every setting, which is how the operator and the CLI pass them.
        data = {name: value for name, value in data.items() if value is not None}
        data = cls.with_the_engine_unpacked(data)
        if isinstance(data.get("endpoint"), str):
            data["endpoint"] = {"url": data["endpoint"]}
        if isinstance(data.get("vllm_kwargs"), dict):
            data["vllm_kwargs"] = engine_arguments = dict(data["vllm_kwargs"])
            for name in _ALSO_IN_VLLM_KWARGS:
                if name in engine_arguments:
                    value = engine_arguments.pop(name)
                    if data.setdefault(name, value) != value:
                        raise ValueError(f"{name} is also in vllm_kwargs, with another value. Keep one.")
        return super()._normalize(data)
