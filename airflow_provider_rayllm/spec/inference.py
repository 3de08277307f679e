"""The settings that the file job and ``VLLMBatchInferencer.transform`` share."""

from __future__ import annotations

import json
import re
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from airflow_provider_rayllm.spec.base import Settings
from airflow_provider_rayllm.spec.checkpoint import CheckpointConfig
from airflow_provider_rayllm.spec.engine import EndpointConfig, LoRAConfig, TokenizerConfig, vLLMEngineConfig
from airflow_provider_rayllm.spec.placement import PlacementGroupConfig
from airflow_provider_rayllm.spec.prompts import MultimodalConfig, PromptConfig
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.template import Template

# People who come from Ray Data LLM or vLLM write these among the engine's arguments.
_ALSO_IN_VLLM_KWARGS = ("num_workers", "distributed_executor_backend")
_CREDENTIAL = re.compile("hf_token|session_token|secret|password|api_key|access_key", re.IGNORECASE)


def _credential_in(arguments: dict[str, Any]) -> str | None:
    for name, value in arguments.items():
        if isinstance(value, dict) and (nested := _credential_in(value)):
            return nested
        if isinstance(value, str) and _CREDENTIAL.search(str(name)):
            return name
    return None


class Timeouts(Settings):
    """Seconds without progress after which a job gives up. None of them limits a healthy job."""

    resources: PositiveFloat = 900
    """The wait for the cluster to fit one worker."""
    engine_start: PositiveFloat = 1800
    """The start of one engine, with the download of its model."""
    stall: PositiveFloat = 600
    """An engine that holds requests and produces no token."""
    storage: PositiveFloat = 120
    """Checkpoint writes that keep failing."""


class InferenceSpec(Settings):
    """What is asked of the model for each row, and on which hardware."""

    model: str = Field(min_length=1)
    input_column: str = Field(min_length=1)
    output_column: str = Field("response", min_length=1)
    task: Literal["generate", "embed"] = "generate"
    prompt_config: PromptConfig | None = None
    template: str | None = None
    """A template for the default prompt, which uses the model's chat template if it has one."""
    truncate_prompts: Literal["left", "right"] | None = None
    """The end to cut from a prompt that does not fit. By default it is an error row."""
    sampling_params: SamplingParams = Field(default_factory=SamplingParams)
    sampling_column: str | None = None
    """A column of mappings that override ``sampling_params`` for their row."""
    typed_output: bool = False
    """Add ``<output_column>_parsed``, typed by the JSON schema of ``structured_outputs``."""
    lora_config: LoRAConfig | None = None
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict)
    endpoint: EndpointConfig | None = None
    checkpoint_config: CheckpointConfig = Field(default_factory=CheckpointConfig)

    num_workers: PositiveInt | tuple[PositiveInt, PositiveInt] = 1
    gpus_per_worker: NonNegativeFloat | None = None
    cpus_per_worker: NonNegativeFloat | None = None
    resources_per_worker: dict[str, PositiveFloat] = Field(default_factory=dict)
    accelerator_type: str | None = None
    placement_group_config: PlacementGroupConfig | None = None
    distributed_executor_backend: Literal["mp", "ray"] | None = None
    tokenizer_config: TokenizerConfig = Field(default_factory=TokenizerConfig)
    timeouts: Timeouts = Field(default_factory=Timeouts)
    max_engine_restarts: int = Field(8, ge=0)

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        # None means "left out" for every setting, which is how the operator and the CLI pass them.
        data = {name: value for name, value in data.items() if value is not None}
        if isinstance(data.get("model"), vLLMEngineConfig | dict):
            engine = vLLMEngineConfig.model_validate(data.pop("model"))
            if data.get("lora_config") or data.get("vllm_kwargs"):
                raise ValueError("give lora_config and vllm_kwargs inside vLLMEngineConfig, not beside it")
            data.update(dict(engine))
        if isinstance(data.get("endpoint"), str):
            data["endpoint"] = {"url": data["endpoint"]}
        if isinstance(data.get("vllm_kwargs"), dict):
            data["vllm_kwargs"] = engine_arguments = dict(data["vllm_kwargs"])
            for name in _ALSO_IN_VLLM_KWARGS:
                if name in engine_arguments:
                    value = engine_arguments.pop(name)
                    if data.setdefault(name, value) != value:
                        raise ValueError(f"{name} is also in vllm_kwargs, with another value. Keep one.")
        return data

    @field_validator("vllm_kwargs")
    @classmethod
    def _check_vllm_kwargs(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if secret := _credential_in(arguments):
            raise ValueError(
                f"{secret} would be stored with the output. Use hf_conn_id or aws_conn_id, "
                "or the cluster's own variables."
            )
        if "model" in arguments:
            raise ValueError("give model as a setting of its own")
        for name in ("tensor_parallel_size", "pipeline_parallel_size"):
            if name in arguments:
                if not str(arguments[name]).isdigit() or int(arguments[name]) < 1:
                    raise ValueError(f"{name} must be a whole number of at least 1")
                arguments[name] = int(arguments[name])
        if arguments.get("data_parallel_size", 1) != 1:
            raise ValueError("use num_workers in place of data_parallel_size")
        try:
            json.dumps(arguments)
        except TypeError as error:
            raise ValueError(f"values travel to the cluster as JSON, so use plain ones: {error}") from None
        return arguments

    @model_validator(mode="after")
    def _check_the_request(self) -> Self:
        if self.template is not None and self.prompt_config is not None:
            raise ValueError("give template inside prompt_config, not beside it")
        if not Template(self.prompt_template).names:
            raise ValueError(
                "the template names no column, so every row would get the same prompt. Add {input}, "
                "in single braces."
            )
        structured = self.sampling_params.structured_outputs
        if self.typed_output and not (structured and structured.json_schema):
            raise ValueError("typed_output needs a JSON schema in sampling_params.structured_outputs")
        if self.task == "embed" and (self.sampling_params.changed_fields() or self.sampling_column):
            raise ValueError("task='embed' does not sample. Remove sampling_params and sampling_column.")
        return self

    @model_validator(mode="after")
    def _check_the_placement(self) -> Self:
        if self.min_workers > self.max_workers:
            raise ValueError(f"num_workers is (min, max), but {self.min_workers} > {self.max_workers}")
        gpus, ranks = self.gpus_per_worker, self.ranks
        if gpus and gpus < 1 and ranks > 1:
            raise ValueError(
                f"gpus_per_worker={gpus} cannot go with TP x PP = {ranks}: each rank needs a whole GPU. "
                "Leave gpus_per_worker out."
            )
        if gpus and gpus >= 1 and gpus != ranks:
            raise ValueError(
                f"gpus_per_worker={gpus:g}, but the engine uses TP x PP = {ranks}. "
                "Set tensor_parallel_size in vllm_kwargs and leave gpus_per_worker out."
            )
        if self.distributed_executor_backend == "ray" and gpus is not None and gpus < 1:
            raise ValueError("the ray executor needs whole GPUs. Use distributed_executor_backend='mp'.")
        if self.placement_group_config and self.placement_group_config.bundles:
            self._check_bundles([bundle.get("GPU", 0) for bundle in self.placement_group_config.bundles])
        return self

    def _check_bundles(self, gpus: list[float]) -> None:
        wanted = self.ranks if self.gpus_per_worker is None else self.gpus_per_worker
        is_a_fraction = self.gpus_per_worker is None and self.ranks == 1 and 0 < sum(gpus) < 1
        if sum(gpus) != wanted and not is_a_fraction:
            raise ValueError(
                f"the bundles hold {sum(gpus):g} GPUs, but a worker uses {wanted:g} (TP x PP = {self.ranks})"
                ". Make them agree; for a CPU job, set gpus_per_worker=0."
            )
        with_gpus = [count for count in gpus if count]
        if len(with_gpus) > 1 and self.distributed_executor_backend == "mp":
            raise ValueError("the mp executor runs on one node, so all its GPUs go in one bundle")
        if (len(with_gpus) > 1 or self.distributed_executor_backend == "ray") and set(with_gpus) != {1}:
            raise ValueError("with the ray executor each bundle holds one GPU. Split the bundles.")

    @property
    def prompt_template(self) -> str:
        if self.prompt_config is not None:
            return self.prompt_config.template
        return "{input}" if self.template is None else self.template

    @property
    def needed_columns(self) -> list[str]:
        """The input columns that a request is made from."""
        names = Template(self.prompt_template).names
        columns = [self.input_column, *(name for name in names if name != "input")]
        if isinstance(self.prompt_config, MultimodalConfig):
            columns = [self.input_column, *(name for name in columns[1:] if name != "image")]
            columns.append(self.prompt_config.image_column or self.input_column)
        optional = (self.sampling_column, self.lora_config and self.lora_config.column)
        return list(dict.fromkeys([*columns, *(column for column in optional if column)]))

    @property
    def tensor_parallel_size(self) -> int:
        return int(self.vllm_kwargs.get("tensor_parallel_size", 1))

    @property
    def ranks(self) -> int:
        """TP x PP: the devices of one engine."""
        return self.tensor_parallel_size * int(self.vllm_kwargs.get("pipeline_parallel_size", 1))

    @property
    def min_workers(self) -> int:
        return self.num_workers if isinstance(self.num_workers, int) else self.num_workers[0]

    @property
    def max_workers(self) -> int:
        return self.num_workers if isinstance(self.num_workers, int) else self.num_workers[1]
