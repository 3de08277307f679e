"""One store for all paths, which waits out failures that pass."""

import io
import itertools
import logging
import pkgutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, BinaryIO, TypeVar

from airflow_provider_rayllm.errors import ConfigError, StorageError
from airflow_provider_rayllm.io.storage import STORES
from airflow_provider_rayllm.io.storage.paths import is_remote, normalize, scheme_of
from airflow_provider_rayllm.io.storage.store import (
    FileInfo,
    Listing,
    RefusedError,
    Store,
    WriteConflictError,
)
from airflow_provider_rayllm.spec.access import Access

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

CALLS_AT_ONCE = 16
_PAUSES = (0.25, 0.5, 1, 2, 4)
# A network drops a call now and then, so even a caller with no retry timeout gets these.
_LEAST_REMOTE_TRIES = 5
_share = threading.local()


class Storage:
    """A `Store` that sends each call to the store of its path. It is safe to share between threads."""

    def __init__(self, access: Access | None = None, retry_timeout: float | None = None) -> None:
        """Unless refused, a call is tried again for ``retry_timeout`` seconds: by default, the access's."""
        self.access, self._retry_timeout = access or Access(), retry_timeout
        self._stores: dict[str, Store] = {}
        self._lock, self._stopping = threading.Lock(), threading.Event()

    def stop_waiting(self) -> None:
        """Calls that wait fail now, and later ones get one try."""
        self._stopping.set()

    def _store(self, path: str) -> Store:
        scheme = scheme_of(path) and scheme_of(normalize(path))
        with self._lock:
            if scheme not in self._stores:
                try:
                    self._stores[scheme] = pkgutil.resolve_name(STORES[scheme])(self.access)
                except ModuleNotFoundError as error:  # the job brings our code to a cluster, but no library
                    library = str(error.name).partition(".")[0]
                    raise ConfigError(
                        f"{scheme}:// paths need {library}. Run `pip install {library}` on each machine."
                    ) from None
            return self._stores[scheme]

    def _with_retries(self, path: str, call: Callable[[Store], Result]) -> Result:
        return self.with_retries(lambda: call(self._store(path)), is_remote(path))

    def with_retries(self, call: Callable[[], Result], is_over_a_network: bool = True) -> Result:
        """Also for a database, which raises the same errors."""
        retry_timeout = self.access.retry_timeout if self._retry_timeout is None else self._retry_timeout
        give_up, tries = time.monotonic() + retry_timeout, itertools.count(1)
        while True:
            try:
                return call()
            except StorageError as error:
                tried, left = next(tries), give_up - time.monotonic()
                pause = _PAUSES[min(tried, len(_PAUSES)) - 1]
                if not (is_over_a_network and tried < _LEAST_REMOTE_TRIES):
                    pause = min(pause, left)
                if isinstance(error, RefusedError) or pause <= 0 or self._stopping.wait(pause):
                    raise
                if tried == 2:
                    log.warning("%s Trying again.", error)

    def stat(self, path: str) -> FileInfo | None:
        return self._with_retries(path, lambda store: store.stat(path))

    def read(self, path: str) -> tuple[bytes, str] | None:
        return self._with_retries(path, lambda store: store.read(path))

    def open(self, path: str) -> BinaryIO:
        file = self._with_retries(path, lambda store: store.open(path))
        return io.BufferedReader(_RetryingReader(file, partial(self._with_retries, path)))

    def write(self, path: str, data: bytes, expect: str | None = None) -> str:
        tries = itertools.count()

        def write(store: Store) -> str:
            is_repeated = next(tries)
            try:
                return store.write(path, data, expect)
            except WriteConflictError:
                # The try that seemed to fail may have landed.
                if is_repeated and (found := store.read(path)) and found[0] == data:
                    return found[1]
                raise

        return self._with_retries(path, write)

    def delete(self, path: str, expect: str | None = None) -> None:
        self._with_retries(path, lambda store: store.delete(path, expect))

    def list_folder(self, folder: str) -> Listing:
        return self._with_retries(folder, lambda store: store.list_folder(folder))

    def list_tree(self, folder: str) -> list[FileInfo]:
        return self._with_retries(folder, lambda store: store.list_tree(folder))

    def fingerprint(self, info: FileInfo) -> str:
        return self._with_retries(info.path, lambda store: store.fingerprint(info))

    def options_for(self, path: str) -> dict[str, str]:
        return self._with_retries(path, lambda store: store.options_for(path))


class _RetryingReader(io.RawIOBase):
    def __init__(self, file: BinaryIO, with_retries: Callable[[Callable[[Store], bytes]], bytes]) -> None:
        self._file, self._with_retries = file, with_retries

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def close(self) -> None:
        self._file.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._read(-1)

    def _read(self, size: int) -> bytes:
        start = self._file.tell()

        def read(_: Store) -> bytes:
            self._file.seek(start)  # a read that broke off has moved on
            return self._file.read(size)

        return self._with_retries(read)


def in_batches(
    items: Iterable[Item], weight_of: Callable[[Item], float], most: float
) -> Iterator[list[Item]]:
    """An item that weighs more than ``most`` comes alone."""
    batch, total = list[Item](), 0.0
    for item in items:
        if batch and total + weight_of(item) > most:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += weight_of(item)
    if batch:
        yield batch


def map_calls(call: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results in order. Many calls run at once, since on a bucket or a mount they mostly wait."""
    items = list(items)
    allowed = getattr(_share, "calls", CALLS_AT_ONCE)
    threads = min(len(items), allowed)
    if threads < 2:
        return [call(item) for item in items]
    # Nested maps share the allowance, or a deep tree would start a thread for each folder.
    pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_share, "calls", allowed // threads))
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(cancel_futures=True)
