"""The three places that a model or an adapter can come from."""

import os
import re
from typing import Any, Literal

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage import paths
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.storage.store import FileInfo

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_MODEL_SUFFIXES = (*WEIGHT_SUFFIXES, ".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
# What a trainer leaves beside the weights. No engine reads it, and it can be far larger than the model.
_TRAINING_FILE = re.compile(r"(optimizer|scheduler|scaler|rng_state|training_args|trainer_state)[\w.]*")
# sentence-transformers keeps pooling and projection in folders such as 1_Pooling.
_MODEL_SUBFOLDER = re.compile(r"\d+_\w+|additional_chat_templates")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def kind_of(source: str) -> Literal["hub", "local", "bucket"]:
    if _HUB_NAME.fullmatch(source) and not os.path.exists(source):
        return "hub"
    return "bucket" if paths.is_remote(paths.normalize(source)) else "local"


def check_local_folders(model: str, vllm_kwargs: dict[str, Any]) -> None:
    """vLLM would take such a folder for a name on the hub, and say so only after its long import."""
    tokenizer = vllm_kwargs.get("tokenizer")
    if tokenizer and kind_of(tokenizer) == "local" and not os.path.exists(tokenizer):
        raise ConfigError(f"There is no tokenizer at {tokenizer}. Correct tokenizer in vllm_kwargs.")
    has_a_config = any(os.path.exists(os.path.join(model, name)) for name in ("config.json", "params.json"))
    if os.path.isdir(model) and not (has_a_config or "hf_config_path" in vllm_kwargs):
        raise ConfigError(f"There is no model at {model}: it has no config.json. Give the folder that has.")


def model_files(folder: str, storage: Storage) -> dict[str, FileInfo]:
    """The files that an engine may read, by their path below ``folder``."""
    if single_file := storage.stat(folder):
        return {paths.name_of(folder): single_file}
    listing = storage.list_folder(folder)
    files = list(listing.files)
    for subfolder in listing.folders:
        if _MODEL_SUBFOLDER.fullmatch(paths.name_of(subfolder)):
            files += storage.list_folder(subfolder).files
    return {
        paths.relative_to(file.path, folder): file
        for file in files
        if file.path.endswith(_MODEL_SUFFIXES)
        and not paths.name_of(file.path).startswith(".")
        and not _TRAINING_FILE.fullmatch(paths.name_of(file.path))
    }


def weight_bytes(sizes: dict[str, int | None]) -> int | None:
    """The size of the format that vLLM prefers, since many folders hold their weights twice."""
    for suffix in WEIGHT_SUFFIXES:
        found = {name: size for name, size in sizes.items() if name.endswith(suffix) and "/" not in name}
        in_shards = {name: size for name, size in found.items() if not name.startswith("consolidated")}
        if found:
            return sum(size or 0 for size in (in_shards or found).values()) or None
    return None
