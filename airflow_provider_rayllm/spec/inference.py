"""The settings that the file job and ``VLLMBatchInferencer.transform`` share."""

from typing import Any

from pydantic import ValidationInfo, field_validator

from airflow_provider_rayllm.spec.base import Answers
from airflow_provider_rayllm.spec.checkpoint import CheckpointSettings
from airflow_provider_rayllm.spec.columns import Column, columns_of
from airflow_provider_rayllm.spec.engine import with_the_engine_unpacked
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.spec.step import Step

# People who come from Ray Data LLM or vLLM write these among the engine's arguments.
_ALSO_IN_VLLM_KWARGS = ("num_workers", "distributed_executor_backend")


class InferenceSpec(Step, PoolSettings, CheckpointSettings):
    """The parts as users write them: side by side. A function takes the part that it uses."""

    output_columns: Answers[dict[str, Column] | None] = None
    """Several answers for each row: each column's name, with its settings. See docs/workloads/columns.md."""

    @field_validator("output_columns", mode="before")
    @classmethod
    def _give_the_columns_their_defaults(cls, given: Any, info: ValidationInfo) -> Any:
        if not info.data.keys() >= Step.model_fields.keys():  # one of them is wrong, and is reported
            return None
        columns = columns_of(info.data, given)
        if info.data["output_column"] not in ("response", next(iter(columns))):
            raise ValueError("it names the columns itself. Remove output_column.")
        return columns

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(self.output_columns.values()) if self.output_columns else (self,)

    @property
    def only_holds_defaults(self) -> bool:
        return self.output_columns is not None

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        # None means "left out" for every setting, which is how the operator and the CLI pass them.
        data = {name: value for name, value in data.items() if value is not None}
        data = with_the_engine_unpacked(data)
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
