"""Locks on a disk, which may be a mount whose file locks are absent or reach only one node."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from airflow_provider_rayllm.errors import StorageError

# Readers of datasets skip names that start with a dot.
_LOCK_NAME, _TOKEN_NAME = ".rayllm.lock", ".rayllm.held"
# A frozen process can hold a lock for ever, so the wait has an end.
_WAIT_SECONDS = 60
# A token is held for one stat and one rename.
_ABANDONED_SECONDS = 10
_PAUSE_SECONDS = 0.002


def lock_file(file: BinaryIO, flags: int = 0) -> bool:
    """``False`` where there are no locks, as on NFS without its lock service or on Lustre."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            return False
        raise
    return True


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Takes the folder's file lock, and then its token.

    Under NFS's ``nolock`` and on most FUSE mounts a file lock succeeds and other nodes never see it.
    They do see the token, a file that only one can create.
    """
    token, give_up = os.path.join(folder, _TOKEN_NAME), time.monotonic() + _WAIT_SECONDS
    with open(os.path.join(folder, _LOCK_NAME), "ab") as lock:
        while True:
            with suppress(BlockingIOError):
                lock_file(lock, fcntl.LOCK_NB)
                break
            _pause(lock.name, give_up)
        _take(token, give_up)
        try:
            yield
        finally:
            with suppress(FileNotFoundError):
                os.unlink(token)


def _take(token: str, give_up: float) -> None:
    holder, since = None, 0.0
    while True:
        with suppress(FileExistsError):
            return os.close(os.open(token, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
        with suppress(FileNotFoundError):
            # Timed on our own clock, since the server's may differ.
            if (created := os.stat(token).st_ctime_ns) != holder:
                holder, since = created, time.monotonic()
            elif time.monotonic() - since > _ABANDONED_SECONDS:
                os.unlink(token)
        _pause(token, give_up)


def _pause(path: str, give_up: float) -> None:
    if time.monotonic() > give_up:
        raise StorageError(f"Another process holds {path}. End it, then try again.")
    time.sleep(_PAUSE_SECONDS)
