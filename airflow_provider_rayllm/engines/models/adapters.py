"""LoRA adapters: checked by the driver when they are named, and loaded by a worker on demand."""

import asyncio
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from airflow_provider_rayllm.engines.models import hub
from airflow_provider_rayllm.engines.models.adapter_checks import (
    CONFIG_FILE,
    WEIGHT_FILES,
    BaseModel,
    rank_of,
)
from airflow_provider_rayllm.engines.models.fetch import local_model
from airflow_provider_rayllm.engines.models.identity import fingerprint_files, identify
from airflow_provider_rayllm.engines.models.sources import kind_of, model_files
from airflow_provider_rayllm.errors import ConfigError, RowError, did_you_mean
from airflow_provider_rayllm.io.storage import paths
from airflow_provider_rayllm.io.storage.router import Storage, map_calls
from airflow_provider_rayllm.io.storage.store import UnavailableNameError
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.engine import EngineSettings, LoRAConfig

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_RANK_FOR_UNKNOWN_ADAPTERS = 64
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "chat_template.jinja")


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: str
    """On this node's disk."""
    is_a_copy: bool = False
    """It was fetched, so other nodes lack it."""


@dataclass(frozen=True)
class AdapterSet:
    fingerprints: dict[str, str]
    """By the name that rows use. The job's own adapter is named ``""``."""
    max_rank: int
    under_root: dict[str, str] = field(default_factory=dict)
    """The fingerprints of what ``root`` holds now. A new one changes no answer; a changed one does."""


def inspect_adapters(config: LoRAConfig, access: Access) -> AdapterSet:
    storage = Storage(access)
    named = {**({"": config.path} if config.path else {}), **config.adapters}
    fingerprints, ranks = {}, [1]
    for name, source in named.items():
        try:
            ranks.append(_named_rank(source, access, storage))
            _check_rank(ranks[-1], config.max_lora_rank or _VLLM_RANKS[-1])
        except ConfigError as error:
            raise ConfigError(_refusal(source, error)) from None
        fingerprints[name] = identify(source, access).fingerprint
    if config.column and not config.adapters:
        ranks.append(_RANK_FOR_UNKNOWN_ADAPTERS)
    wanted = config.max_lora_rank or max(ranks)
    max_rank = next((rank for rank in _VLLM_RANKS if rank >= wanted), wanted)
    return AdapterSet(fingerprints, max_rank, _fingerprint_root(config.root, storage) if config.root else {})


class AdapterLoader:
    """Fetches and checks each adapter once, however many rows wait for it."""

    def __init__(
        self,
        config: LoRAConfig,
        engine: EngineSettings,
        access: Access,
        revision: str | None,
        max_rank: int | None,
    ) -> None:
        self._config, self._engine, self._access = config, engine, access
        self._revision, self._max_rank = revision, max_rank or _RANK_FOR_UNKNOWN_ADAPTERS
        self._loads: dict[str, asyncio.Future[Adapter | str]] = {}

    async def load(self, name: str) -> Adapter:
        """``name`` is the row's cell, or ``""`` for the job's own adapter."""
        if name not in self._loads:
            self._loads[name] = asyncio.ensure_future(asyncio.to_thread(self._adapter_or_refusal, name))
        try:
            result = await asyncio.shield(self._loads[name])
        except Exception:
            self._loads.pop(name, None)  # the storage may be back for the next try
            raise
        if isinstance(result, str):
            # Every row would fail alike, so the job's own adapter fails the job.
            raise (RowError if name else ConfigError)(result)
        return result

    def _adapter_or_refusal(self, name: str) -> Adapter | str:
        try:
            folder = _fetch(source := self._source_of(name), self._access)
            rank = rank_of((folder / CONFIG_FILE).read_bytes())
            _check_rank(rank, self._max_rank)
            self._model.check_weights(folder, rank)
            self._tokenizer.check_tokenizer(folder)
        except (ConfigError, UnavailableNameError) as error:
            return _refusal(name or str(self._config.path), error)
        return Adapter(name, str(folder), kind_of(source) != "local")

    def _source_of(self, name: str) -> str:
        config = self._config
        if not name and config.path:
            return config.path
        if config.adapters:
            if name not in config.adapters:
                raise ConfigError(f"lora_config.adapters lacks it. {did_you_mean(name, config.adapters)}")
            return config.adapters[name]
        if "\0" in name or len(name) > 1000:
            raise ConfigError("that is not a name")
        if config.root:
            if any(part in ("", ".", "..") for part in name.split("/")):
                raise ConfigError("the name must be that of a folder below lora_config.root")
            return paths.join(paths.normalize(config.root), name)
        return name

    @cached_property
    def _model(self) -> BaseModel:
        return self._files_of(self._engine.model, self._revision)

    @cached_property
    def _tokenizer(self) -> BaseModel:
        arguments = self._engine.vllm_kwargs
        if not arguments.get("tokenizer"):
            return self._model
        return self._files_of(arguments["tokenizer"], arguments.get("tokenizer_revision"))

    def _files_of(self, source: str, revision: str | None) -> BaseModel:
        if kind_of(source) == "hub":  # the engine has downloaded it
            return BaseModel(hub.cached_snapshot(source, revision))
        return BaseModel(Path(local_model(source, self._access)))


def _fetch(source: str, access: Access) -> Path:
    if kind_of(source) == "hub":
        commit, files = hub.resolve(source, access, None)
        wanted = [CONFIG_FILE, _weight_file(files), *(name for name in _TOKENIZER_FILES if name in files)]
        return Path(hub.download(source, access, commit, wanted))
    source = paths.normalize(source)
    _weight_file(model_files(source, Storage(access)))
    return Path(local_model(source, access))


def _weight_file(files: Container[str]) -> str:
    weights = [name for name in WEIGHT_FILES if name in files]
    if CONFIG_FILE not in files or not weights:
        raise ConfigError(f"there is no {CONFIG_FILE} with an {WEIGHT_FILES[0]} at that place")
    return weights[0]


def _named_rank(source: str, access: Access, storage: Storage) -> int:
    if kind_of(source) == "hub":
        commit, files = hub.resolve(source, access, None)
        _weight_file(files)
        folder = hub.download(source, access, commit, [CONFIG_FILE])
    else:
        folder = paths.normalize(source)
        _weight_file(model_files(folder, storage))
    text, _version = storage.read(paths.join(folder, CONFIG_FILE)) or (b"", "")
    return rank_of(text)


def _fingerprint_root(root: str, storage: Storage) -> dict[str, str]:
    root = paths.normalize(root)
    folders = storage.list_folder(root).folders
    if not folders:
        raise ConfigError(f"lora_config.root is {root}, which has no subfolders. Each adapter needs one.")
    found = map_calls(lambda folder: fingerprint_files(model_files(folder, storage), storage), folders)
    return dict(zip(map(paths.name_of, folders), found, strict=True))


def _check_rank(rank: int, limit: int) -> None:
    if rank > limit:
        raise ConfigError(f"its rank is {rank}, above the limit of {limit}. Raise lora_config.max_lora_rank")


def _refusal(adapter: str, error: Exception) -> str:
    return f"Cannot use the adapter {adapter[:200]!r}: {str(error).rstrip('.')}."
