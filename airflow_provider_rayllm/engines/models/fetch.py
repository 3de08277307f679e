"""Brings a model or an adapter from a bucket to this node's disk, once."""

import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from airflow_provider_rayllm.engines.models.identity import fingerprint_files
from airflow_provider_rayllm.engines.models.sources import WEIGHT_SUFFIXES, kind_of, model_files
from airflow_provider_rayllm.errors import ConfigError, StorageError
from airflow_provider_rayllm.io.storage import paths
from airflow_provider_rayllm.io.storage.locks import lock_file
from airflow_provider_rayllm.io.storage.router import Storage, map_calls
from airflow_provider_rayllm.io.storage.store import FileInfo
from airflow_provider_rayllm.spec.access import Access

_COPY_BYTES = 16 * 2**20


def local_model(source: str, access: Access, cache: Path | None = None) -> str:
    """What vLLM can load: a copy of a folder in a bucket, or else ``source`` itself."""
    if kind_of(source) == "local" and not os.path.exists(source):
        raise ConfigError(f"There is no model at {source} on {socket.gethostname()}. Every node needs it.")
    if kind_of(source) != "bucket":
        return source
    prefix, storage = paths.normalize(source), Storage(access)
    files = model_files(prefix, storage)
    if not files:
        raise ConfigError(f"There is no model at {source}. The prefix must hold the config and the weights.")
    # Named by content, so that weights replaced under the same prefix are never served from an old copy.
    folder = (cache or cache_folder()) / fingerprint_files(files, storage)[:32]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(folder.with_suffix(".lock"), "ab") as lock:
            # On a shared disk the lock may be missing, or hold on this node alone. Then each makes a copy.
            writer = socket.gethostname() if lock_file(lock) else uuid.uuid4().hex
            if not folder.exists():
                _download(files, folder, folder.with_suffix(f".{writer}.partial"), storage, prefix)
    except OSError as error:
        raise StorageError(
            f"Cannot copy {source} to {folder}: {error.strerror or error}. Set RAYLLM_CACHE to a folder "
            "that every node may write, with room for it."
        ) from error
    is_one_file = [file.path for file in files.values()] == [prefix]
    return str(folder / paths.name_of(prefix) if is_one_file else folder)


@contextmanager
def without_weights(source: str, access: Access) -> Iterator[str]:
    """What a tokenizer can be loaded from."""
    if (kind := kind_of(source)) != "bucket":
        yield source if kind == "hub" else paths.normalize(source)
        return
    storage = Storage(access)
    with tempfile.TemporaryDirectory() as folder:
        for name, file in model_files(paths.normalize(source), storage).items():
            # The weights stay as empty files, since vLLM knows Mistral's layout by their names.
            found = None if name.endswith(WEIGHT_SUFFIXES) else storage.read(file.path)
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(found[0] if found else b"")
        yield folder


def can_read(source: str, access: Access) -> bool:
    """Whether the store hands out the model's files. A model is identified by their listing alone."""
    if kind_of(source) in ("hub", "local"):
        return True
    storage = Storage(access)

    try:
        largest = max(model_files(paths.normalize(source), storage).values(), key=lambda file: file.size)
        with storage.open(largest.path) as stream:
            return bool(stream.read(1))
    except (StorageError, ValueError):  # the latter if it lists no file
        return False


def cache_folder() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("RAYLLM_CACHE") or os.path.join(user_cache, "rayllm"), "models")


def _download(files: dict[str, FileInfo], folder: Path, partial: Path, storage: Storage, prefix: str) -> None:
    def copy(name: str) -> None:
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        with storage.open(files[name].path) as remote, open(partial / name, "wb") as local:
            shutil.copyfileobj(remote, local, _COPY_BYTES)

    try:
        map_calls(copy, files)
        if model_files(prefix, storage) != files:
            raise StorageError(f"{prefix} changed while it was being downloaded. Try again.")
        partial.rename(folder)
    except OSError:
        if not folder.exists():
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
