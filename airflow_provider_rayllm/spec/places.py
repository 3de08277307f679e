"""Points a setting that stands in the wrong place to the right one."""

from collections.abc import Iterable

from airflow_provider_rayllm.errors import did_you_mean
from airflow_provider_rayllm.spec.checkpoint import CheckpointConfig
from airflow_provider_rayllm.spec.engine import EndpointConfig, LoRAConfig
from airflow_provider_rayllm.spec.inputs import InputOptions
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.prompts import AudioConfig, MultimodalConfig, SharedPrefixConfig
from airflow_provider_rayllm.spec.sampling import SamplingParams, StructuredOutputs

# An Airflow worker has no vLLM to ask, so these are the ones that people set most.
_OF_VLLM = """
    attention_backend dtype enable_prefix_caching enforce_eager gpu_memory_utilization hf_overrides
    kv_cache_dtype max_model_len max_num_batched_tokens max_num_seqs pipeline_parallel_size quantization
    revision speculative_config tensor_parallel_size tokenizer trust_remote_code
"""
_PLACES = {
    "sampling_params": [*SamplingParams.model_fields],
    "sampling_params.structured_outputs": [*StructuredOutputs.model_fields],
    "vllm_kwargs": _OF_VLLM.split(),
    "prompt_config": [*SharedPrefixConfig.model_fields, *MultimodalConfig.model_fields],
    "audio_config": [*AudioConfig.model_fields],
    "input_options": [*InputOptions.model_fields],
    "checkpoint_config": [*CheckpointConfig.model_fields],
    "endpoint": [*EndpointConfig.model_fields],
    "lora_config": [*LoRAConfig.model_fields],
    "proxy": ["agreement"],
    "chunk": ["tokens", "overlap"],
    "a column in output_columns": ["when"],
}


def hint_for(name: str, known: Iterable[str]) -> str:
    """For a name that is not among the ``known`` ones of its place."""
    places = ["the job itself"] * (name in JobSpec.model_fields and "num_workers" not in known)
    places += [place for place, names in _PLACES.items() if name in names and not places]
    return (
        f"It is a setting of {' or of '.join(places)}: move it there."
        if places
        else did_you_mean(name, known)
    )
