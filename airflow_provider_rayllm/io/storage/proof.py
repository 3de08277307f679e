"""Proof that a store honours conditional writes. Without them, two runs would overwrite each other unseen."""

import uuid
from contextlib import suppress

from airflow_provider_rayllm.errors import ConfigError, StorageError
from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.store import ABSENT, RefusedError, Store, WriteConflictError


def prove_conditional_writes(storage: Store, folder: str) -> None:
    """It takes five calls on a file of its own, which it removes."""
    path = join(folder, f"{uuid.uuid4().hex}.probe")
    try:
        fault = _fault(storage, path)
    except WriteConflictError:
        fault = "it refused a write whose condition held"
    except RefusedError as error:
        if "NotImplemented" not in str(error):
            raise
        fault = "it answered NotImplemented"
    with suppress(StorageError):
        storage.delete(path)
    if fault:
        raise ConfigError(
            f"The store at {folder} does not honour conditional writes: {fault}. They keep each row in the "
            "output exactly once. Upgrade the server, or write the output to another store."
        )


def _fault(storage: Store, path: str) -> str | None:
    first = storage.write(path, b"1", ABSENT)
    with suppress(WriteConflictError):
        storage.write(path, b"22", ABSENT)
        return "it replaced a file that was only to be created"
    storage.write(path, b"333", first)
    with suppress(WriteConflictError):
        storage.write(path, b"4444", first)
        return "it replaced a file that had changed since it was read"
    return None
