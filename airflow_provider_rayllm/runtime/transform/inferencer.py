"""The public class. It loads Ray only when a dataset is transformed."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from airflow_provider_rayllm.runtime.transform.spec import TransformSpec
from airflow_provider_rayllm.spec.engine import LoRAConfig, vLLMEngineConfig

if TYPE_CHECKING:
    from ray.data import Dataset


class VLLMBatchInferencer:
    """Answers the rows of Ray Datasets with a model, or with those of ``output_columns``.

    The settings have the operator's names (docs/settings.md).
    Give them here, or to `transform`, whose values win.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | vLLMEngineConfig,
        lora_config: LoRAConfig | dict[str, Any] | None = None,
        vllm_kwargs: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self._settings: dict[str, Any] = {
            "model": os.fspath(model) if isinstance(model, os.PathLike) else model,
            "lora_config": lora_config,
            "vllm_kwargs": vllm_kwargs,
            **settings,
        }

    def transform(
        self,
        dataset: Dataset,
        input_column: str | None = None,
        output_column: str = "response",
        **settings: Any,
    ) -> Dataset:
        """The same rows with the answer columns added. No row is read until the result is consumed.

        Wrong settings, a missing model and a checkpoint of other settings raise `ValueError` here. A row
        that cannot be answered has its reason in ``<output_column>_error``.
        """
        from airflow_provider_rayllm.runtime.transform.steps import add_steps

        columns = {"input_column": input_column, "output_column": output_column}
        return add_steps(dataset, TransformSpec.parse({**self._settings, **settings, **columns}))
