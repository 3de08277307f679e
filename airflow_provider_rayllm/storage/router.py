"""One store for all paths."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeVar

from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.storage.local import LocalStore
from airflow_provider_rayllm.storage.paths import is_s3
from airflow_provider_rayllm.storage.store import FileInfo, Listing, Store

Item = TypeVar("Item")
Result = TypeVar("Result")


class Storage:
    """A `Store` that sends each call to the disk or to S3. It is safe to share between threads."""

    def __init__(self, access: Access | None = None) -> None:
        self._access = access or Access()
        self._local = LocalStore()
        self._s3: Store | None = None
        self._lock = threading.Lock()

    def _store(self, path: str) -> Store:
        if not is_s3(path):
            return self._local
        with self._lock:
            if self._s3 is None:
                from airflow_provider_rayllm.storage.s3 import S3Store  # local jobs need no boto3

                self._s3 = S3Store(self._access)
            return self._s3

    def stat(self, path: str) -> FileInfo | None:
        return self._store(path).stat(path)

    def read(self, path: str) -> tuple[bytes, str] | None:
        return self._store(path).read(path)

    def open(self, path: str) -> BinaryIO:
        return self._store(path).open(path)

    def write(self, path: str, data: bytes, expect: str | None = None) -> str:
        return self._store(path).write(path, data, expect)

    def delete(self, path: str, expect: str | None = None) -> None:
        self._store(path).delete(path, expect)

    def list_folder(self, folder: str) -> Listing:
        return self._store(folder).list_folder(folder)

    def list_tree(self, folder: str) -> list[FileInfo]:
        return self._store(folder).list_tree(folder)

    def fingerprint(self, info: FileInfo) -> str:
        return self._store(info.path).fingerprint(info)


def map_calls(call: Callable[[Item], Result], items: Iterable[Item], near: str) -> list[Result]:
    """Apply ``call`` to each item, in order. On S3, where a call mostly waits, many run at once."""
    items = list(items)
    if len(items) < 2 or not is_s3(near):
        return [call(item) for item in items]
    pool = ThreadPoolExecutor(16)
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(cancel_futures=True)
