"""What tells one model from another, so that the answers of two are never mixed."""

import hashlib
import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_rayllm.engines.models import hub
from airflow_provider_rayllm.engines.models.size import estimate_weight_bytes
from airflow_provider_rayllm.engines.models.sources import WEIGHT_SUFFIXES, kind_of, model_files, weight_bytes
from airflow_provider_rayllm.engines.models.tensors import read_tensors
from airflow_provider_rayllm.errors import ConfigError, StorageError
from airflow_provider_rayllm.io.storage import paths
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.storage.store import FileInfo
from airflow_provider_rayllm.spec.access import Access

# Stored fingerprints depend on these three.
_READ_WHOLE_BYTES = 8 * 2**20
_SAMPLE_BYTES = 4096
_EVEN_SAMPLES = 256


@dataclass(frozen=True)
class ModelIdentity:
    fingerprint: str
    revision: str | None
    """The commit, for a model on the hub."""
    weight_bytes: int | None
    has_own_format: bool = False
    """vLLM writes its chats by code, as for Mistral's layout and DeepSeek since V3.2."""
    files: frozenset[str] = frozenset()


def identify(source: str, access: Access, revision: str | None = None) -> ModelIdentity:
    """A folder keeps its identity when it is copied, moved or touched."""
    if kind_of(source) == "hub":
        commit, sizes = hub.resolve(source, access, revision)
        return ModelIdentity(
            f"{source}@{commit}",
            commit,
            weight_bytes(sizes),
            _has_own_format(sizes, source),
            frozenset(sizes),
        )
    storage = Storage(access)
    files = model_files(paths.normalize(source), storage)
    if not files:
        raise ConfigError(
            f"There is no model at {source}. Give a Hugging Face name, or a folder that holds "
            "the config and the weights. A local folder must exist on every node of the cluster."
        )
    sizes = {name: file.size for name, file in files.items()}
    config = storage.read(files["config.json"].path) if "config.json" in files else None
    return ModelIdentity(
        fingerprint_files(files, storage),
        None,
        weight_bytes(sizes) or estimate_weight_bytes(source),
        _has_own_format(sizes, config[0].decode(errors="replace") if config else ""),
        frozenset(files),
    )


def _has_own_format(files: Collection[str], name_or_config: str) -> bool:
    is_mistrals = "params.json" in files and any(name.startswith("consolidated") for name in files)
    return is_mistrals or bool(re.search(r"deepseek[-_]?v(3\.?2|4)", name_or_config, re.I))


def fingerprint_files(files: dict[str, FileInfo], storage: Storage) -> str:
    contents = {name: _fingerprint(file, storage) for name, file in files.items()}
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _fingerprint(info: FileInfo, storage: Storage) -> str:
    holds_large_weights = info.size > _READ_WHOLE_BYTES and info.path.endswith(WEIGHT_SUFFIXES)
    if not holds_large_weights:
        return storage.fingerprint(info)
    if paths.is_remote(info.path):  # Azure would have to read them all for a fingerprint
        return info.version
    digest = hashlib.sha256(str(info.size).encode())
    try:
        with open(info.path, "rb", buffering=0) as file:
            for offset in _sample_offsets(info):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise StorageError(
            f"Cannot read {info.path}: {error.strerror or error}.", code="storage_failed"
        ) from error
    return digest.hexdigest()


def _sample_offsets(info: FileInfo) -> list[int]:
    offsets = [index * (info.size - _SAMPLE_BYTES) // _EVEN_SAMPLES for index in range(_EVEN_SAMPLES + 1)]
    if info.path.endswith(".safetensors"):
        # A fine-tune may change only a few small tensors, so each one is sampled.
        with suppress(ValueError):
            offsets += [tensor.start for tensor in read_tensors(info.path).values()]
    return sorted(offsets)
