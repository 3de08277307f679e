"""Jobs and workers run in folders of Ray's, where a relative path would mean something else."""

import os

from airflow_provider_rayllm.io.storage.paths import normalize
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.step import Step


def make_paths_absolute(spec: InferenceSpec) -> None:
    if isinstance(spec, JobSpec):
        if not spec.input_options.catalog:  # then it is a table's name
            inputs = [normalize(path) for path in spec.input_paths]
            spec.input_path = inputs[0] if isinstance(spec.input_path, str) else inputs
        if spec.output_table and spec.output_table.path:
            spec.output_table.path = normalize(spec.output_table.path)
        spec.output_path = normalize(spec.output_path)
        spec.reuse_from = [normalize(path) for path in spec.reuse_paths] or None
        for check in (one for one in spec.checks if one.type == "drift"):
            check.against = normalize(check.against)
    if spec.checkpoint_config.path:
        spec.checkpoint_config.path = normalize(spec.checkpoint_config.path)
    for step in (spec, *(spec.output_columns or {}).values()):
        _make_the_models_paths_absolute(step)


def _make_the_models_paths_absolute(spec: Step) -> None:
    if not spec.endpoint:
        spec.model = _name_or_path(spec.model)
    if spec.proxy:
        spec.proxy.model = _name_or_path(spec.proxy.model)
    if tokenizer := spec.vllm_kwargs.get("tokenizer"):
        spec.vllm_kwargs["tokenizer"] = _name_or_path(tokenizer)
    if lora := spec.lora_config:
        lora.path = lora.path and _name_or_path(lora.path)
        lora.root = lora.root and normalize(lora.root)
        lora.adapters = {name: _name_or_path(source) for name, source in lora.adapters.items()}
    if (media := spec.media_config) and media.allowed_folders:
        media.allowed_folders = [normalize(path) for path in media.allowed_folders]


def _name_or_path(source: str) -> str:
    """``org/model`` is a name on the hub unless a file or folder here is called so."""
    return normalize(source) if source.startswith((".", "~")) or os.path.exists(source) else source
