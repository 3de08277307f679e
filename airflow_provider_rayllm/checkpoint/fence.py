"""Keeps an attempt that lost its partition from overwriting the attempt that has it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_rayllm.checkpoint.documents import State
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.errors import RayLLMError, StorageError
from airflow_provider_rayllm.io.storage.store import ABSENT, FileInfo, Store, WriteConflictError

TRIES = 8


class SupersededError(RayLLMError):
    code = "superseded"

    def __init__(self, folder: str) -> None:
        super().__init__(f"Another run took over {folder}, so this one stopped writing there.")


class CompletedMeanwhileError(SupersededError):
    """Its owner's last step may have removed what a new plan had carried over, so that is made again."""


def version_of(storage: Store, path: str) -> str:
    info = storage.stat(path)
    return info.version if info else ABSENT


@dataclass(frozen=True)
class Fence:
    """Every change goes: note the file's version, check the owner, write if the version still holds.

    A newer attempt claims the partition before it writes. So either the check sees the claim, or
    whatever that attempt has written since makes the write fail.
    """

    storage: Store
    layout: Layout
    attempt: str

    def check(self) -> State:
        state = State.load(self.storage, self.layout.state)
        if state is None:
            raise StorageError(f"{self.layout.state} went missing or was damaged. Run the job again.")
        if state.attempt != self.attempt:
            raise SupersededError(self.layout.folder)
        return state

    def write(self, path: str, data: bytes) -> str:
        for _ in range(TRIES):
            version = version_of(self.storage, path)
            self.check()
            with suppress(WriteConflictError):
                return self.storage.write(path, data, version)
        raise keeps_changing(path)

    def delete(self, files: Iterable[FileInfo | None]) -> None:
        """Delete each file unless it has changed since it was listed."""
        present = [file for file in files if file]
        if present:
            self.check()
        for file in present:
            with suppress(WriteConflictError):
                self.storage.delete(file.path, file.version)


def keeps_changing(path: str) -> StorageError:
    return StorageError(f"Something else keeps writing {path}. Stop it, then run the job again.")
