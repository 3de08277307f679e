"""A local or shared disk."""

import errno
import hashlib
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.locks import locked
from airflow_provider_rayllm.io.storage.store import (
    ABSENT,
    FileInfo,
    Listing,
    RefusedError,
    UnavailableNameError,
    WriteConflictError,
)
from airflow_provider_rayllm.spec.access import Access

# Readers of datasets skip names that start with a dot.
TEMPORARY_PREFIX = ".rayllm-tmp-"
# A full disk or a mount that is away may recover.
_PASSING = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN}
_PASSING |= {errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.EMFILE, errno.ENFILE, errno.ENOMEM}
_OF_THE_NAME = {errno.EACCES, errno.EPERM, errno.ENOENT, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}


class LocalStore:
    """Writes go to a temporary file that is synced and renamed. Conditions are checked under a lock."""

    def __init__(self, access: Access | None = None) -> None:
        """A disk needs no keys."""

    def stat(self, path: str) -> FileInfo | None:
        with _explained("read", path):
            try:
                status = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                return None
        return FileInfo(path, status.st_size, _version(status)) if stat.S_ISREG(status.st_mode) else None

    def read(self, path: str) -> tuple[bytes, str] | None:
        with _explained("read", path):
            try:
                with open(path, "rb") as file:
                    return file.read(), _version(os.fstat(file.fileno()))
            except (FileNotFoundError, NotADirectoryError):
                return None

    def open(self, path: str) -> BinaryIO:
        with _explained("read", path):
            return open(path, "rb")

    def write(self, path: str, data: bytes, expect: str | None = None) -> str:
        folder = os.path.dirname(path)
        temporary = os.path.join(folder, f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}")
        with _explained("write", path):
            os.makedirs(folder, exist_ok=True)
            try:
                with open(temporary, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                    with self._expecting(path, expect):
                        os.replace(temporary, path)
                        version = _version(os.fstat(file.fileno()))
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(temporary)
            _sync_folder(folder)
        return version

    def delete(self, path: str, expect: str | None = None) -> None:
        with _explained("delete", path), suppress(FileNotFoundError):
            os.stat(path)
            with self._expecting(path, expect):
                os.unlink(path)

    def list_folder(self, folder: str) -> Listing:
        with _explained("list", folder):
            try:
                with os.scandir(folder) as found:
                    entries = sorted(found, key=lambda entry: entry.name)
            except (FileNotFoundError, NotADirectoryError):
                entries = []
            files = (self.stat(entry.path) for entry in entries if not entry.is_dir())
            return Listing(
                [file for file in files if file], [entry.path for entry in entries if entry.is_dir()]
            )

    def list_tree(self, folder: str) -> list[FileInfo]:
        files: list[FileInfo] = []
        pending, seen = [folder], set()
        while pending:
            current = pending.pop()
            if (real := os.path.realpath(current)) not in seen:  # links can form a loop
                seen.add(real)
                listing = self.list_folder(current)
                files += listing.files
                pending += listing.folders
        return sorted(files, key=lambda file: file.path)

    def fingerprint(self, info: FileInfo) -> str:
        with _explained("read", info.path), open(info.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def options_for(self, path: str) -> dict[str, str]:
        return {}

    @contextmanager
    def _expecting(self, path: str, expect: str | None) -> Iterator[None]:
        if expect is None:
            yield
            return
        with locked(os.path.dirname(path)):
            current = self.stat(path)
            if (current.version if current else ABSENT) != expect:
                raise WriteConflictError(path)
            yield


def _version(status: os.stat_result) -> str:
    # The change time moves with every edit, even one that restores the modification time.
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_ctime_ns:x}"


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # A write can lose its folder or its temporary file to another process's cleaning up.
        may_pass = error.errno in _PASSING or (action == "write" and error.errno == errno.ENOENT)
        refusal = UnavailableNameError if error.errno in _OF_THE_NAME else RefusedError
        is_limited = error.errno in (errno.ENOSYS, errno.EOPNOTSUPP)
        hint = " If this is a mounted bucket, give the bucket's own address." if is_limited else ""
        raise (StorageError if may_pass else refusal)(
            f"Cannot {action} {path}: {error.strerror or error}.{hint}", code="storage_failed"
        ) from error
