"""A leg is one system with one set of settings, run once over the prompts."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import yaml
from pydantic import BaseModel

from airflow_provider_rayllm.client.yaml_text import load_yaml
from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.status.summary import Summary

# The module of bench/systems that measures each.
SYSTEMS = {
    "rayllm": "product",
    "endpoint": "product",
    "vllm": "bare_vllm",
    "vllm-sorted": "bare_vllm",
    "vllm-tuned": "bare_vllm",
    "sentence-transformers": "sentence_transformer",
    "sentence-transformers-tuned": "sentence_transformer",
    "ray-data": "ray_data_llm",
    "ray-data-tuned": "ray_data_llm",
}

_PEER_SETTINGS = ("vllm_kwargs", "sampling_params", "num_workers", "distributed_executor_backend")
_OF_A_LEG = ("batch_size", "questions")
_FIXED_SETTINGS = ("input_path", "input_column", "output_path", "output_column", "sampling_column")


class Leg(BaseModel):
    name: str
    system: str
    spec: JobSpec
    """The work, as a job of this product. A peer takes the same model, sampling and engine arguments."""
    batch_size: int | None = None
    """Rows in a batch of Ray Data LLM or sentence-transformers."""


class Measurement(BaseModel):
    """What a system reports of its run. Times are Unix times."""

    rows: int
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int | None = None
    first_request_at: float
    last_result_at: float
    engines: int = 1
    summary: Summary | None = None


def parse_leg(text: str) -> tuple[str, str, dict[str, Any]]:
    """The name, system and own settings in ``SYSTEM`` or ``NAME={system: SYSTEM, SETTING: VALUE}``."""
    name, has_settings, mapping = text.partition("=")
    try:
        settings = load_yaml(mapping) if has_settings else {"system": name}
    except yaml.YAMLError:
        settings = None
    if not isinstance(settings, dict) or not re.fullmatch(r"\w[\w.-]*", name):
        raise ConfigError(f"Cannot read the leg {text!r}. Write a system, or 'name={{num_workers: 2}}'.")
    system = str(settings.pop("system", name if name in SYSTEMS else "rayllm"))
    if system not in SYSTEMS:
        raise ConfigError(f"Unknown system {system!r}. {did_you_mean(system, SYSTEMS)}")
    for setting in settings:
        if is_peer(system) and setting not in (*_PEER_SETTINGS, *_OF_A_LEG):
            known = did_you_mean(str(setting), (*_PEER_SETTINGS, *_OF_A_LEG))
            raise ConfigError(f"Leg {name}: {system} has no setting {setting!r}. {known}")
    return name, system, settings


def make_leg(name: str, system: str, work: Mapping[str, Any], own: Mapping[str, Any]) -> Leg:
    """Lay a leg's ``own`` settings over the ``work`` that all legs share."""
    for setting in _FIXED_SETTINGS:
        if setting in own:
            raise ConfigError(f"Leg {name}: the benchmark sets {setting} itself. Remove it.")
    settings = merge(work, own)
    batch_size = settings.pop("batch_size", None)
    if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
        raise ConfigError(f"Leg {name}: batch_size must be a whole number of at least 1.")
    if (questions := settings.pop("questions", None)) is not None:
        columns = list((settings.get("output_columns") or {}).items())
        if questions not in range(1, len(columns) + 1):
            raise ConfigError(
                f"Leg {name}: questions keeps the first of a workload's {len(columns)} columns."
            )
        settings["output_columns"] = dict(columns[:questions])
    if system == "endpoint":
        for setting in ("vllm_kwargs", "distributed_executor_backend"):
            settings.pop(setting, None)
        if not settings.get("endpoint"):
            raise ConfigError(f"Leg {name} needs --endpoint, the server's address.")
    try:
        spec = JobSpec.parse(settings)
    except ConfigError as error:
        raise ConfigError(f"Leg {name}: {error}") from None
    if lack := _lack_of(system, spec):
        raise ConfigError(f"Leg {name}: {system} {lack}.")
    return Leg(name=name, system=system, spec=spec, batch_size=batch_size)


def _lack_of(system: str, spec: JobSpec) -> str | None:
    sampling, module = spec.sampling_params, SYSTEMS[system]
    if is_peer(system) and sampling.uses_dry:
        return "has no DRY sampling. Measure it on the chat workload"
    if module == "ray_data_llm" and (spec.task != "generate" or sampling.structured_outputs):
        return "is measured on plain answers only. Use the chat workload"
    if module == "sentence_transformer" and spec.task != "embed":
        return "only embeds. Use the embed workload"
    if module == "sentence_transformer" and not find_spec("sentence_transformers"):
        return "is not installed. Run `pip install sentence-transformers`, or name other legs with --leg"
    return None


def is_peer(system: str) -> bool:
    return SYSTEMS[system] != "product"


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key at every depth."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            is_nested = isinstance(merged.get(name), dict) and isinstance(value, dict)
            merged[name] = merge(merged[name], value) if is_nested else value
    return merged
