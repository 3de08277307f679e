"""An object in a bucket as a seekable stream."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

from airflow_provider_rayllm.io.storage.store import FileInfo, RefusedError, Store, UnavailableNameError

_READ_AHEAD = 4 * 2**20

ReadRange = Callable[[str, int, int], tuple[bytes, str]]
"""From a path, a start and an end to those bytes and the object's version."""


def open_in_ranges(store: Store, path: str, read_range: ReadRange) -> BinaryIO:
    info = store.stat(path)
    if info is None:
        raise UnavailableNameError(f"Cannot read {path}: there is no such object.", code="storage_failed")
    return io.BufferedReader(_RangeReader(info, read_range), _READ_AHEAD)


class _RangeReader(io.RawIOBase):
    """Reads one version of an object, so that a file replaced halfway is an error and not a mix."""

    def __init__(self, info: FileInfo, read_range: ReadRange) -> None:
        self._info, self._read_range, self._position = info, read_range, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._info.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._read_up_to(self._position + len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._read_up_to(self._info.size)

    def _read_up_to(self, end: int) -> bytes:
        end = min(end, self._info.size)
        if end <= self._position:
            return b""
        data, version = self._read_range(self._info.path, self._position, end)
        if version != self._info.version:
            raise RefusedError(f"{self._info.path} was replaced while it was being read. Try again.")
        self._position += len(data)
        return data
