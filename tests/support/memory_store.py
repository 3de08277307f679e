"""A store in memory, with a hook before every call."""

import bisect
import hashlib
import io
import itertools
import json
import threading
from contextlib import contextmanager
from unittest import mock

from airflow_provider_rayllm.io.storage import STORES
from airflow_provider_rayllm.io.storage.store import ABSENT, FileInfo, Listing, WriteConflictError


class MemoryStore:
    def __init__(self, files=None):
        self.files = dict(files or {})
        self._paths, self._lock = sorted(self.files), threading.Lock()
        self._versions = itertools.count(
            max((int(version) for _, version in self.files.values()), default=0) + 1
        )

    def stat(self, path):
        found = self.files.get(path)
        return found and FileInfo(path, len(found[0]), found[1])

    def read(self, path):
        return self.files.get(path)

    def open(self, path):
        return io.BufferedReader(io.BytesIO(self.files[path][0]))

    def write(self, path, data, expect=None):
        with self._lock:
            self._expect(path, expect)
            if path not in self.files:
                bisect.insort(self._paths, path)
            self.files[path] = data, str(next(self._versions))
            return self.files[path][1]

    def delete(self, path, expect=None):
        with self._lock:
            if path in self.files:
                self._expect(path, expect)
                del self.files[path], self._paths[bisect.bisect_left(self._paths, path)]

    def _expect(self, path, version):
        if version is not None and self.files.get(path, (b"", ABSENT))[1] != version:
            raise WriteConflictError(path)

    def list_tree(self, folder):
        with self._lock:
            start, stop = (bisect.bisect_left(self._paths, folder + end) for end in "/0")  # "0" follows "/"
            return [self.stat(path) for path in self._paths[start:stop]]

    def list_folder(self, folder):
        below = {file: file.path[len(folder) + 1 :].split("/") for file in self.list_tree(folder)}
        folders = sorted({f"{folder}/{parts[0]}" for parts in below.values() if len(parts) > 1})
        return Listing([file for file, parts in below.items() if len(parts) == 1], folders)

    def fingerprint(self, info):
        return hashlib.sha256(self.files[info.path][0]).hexdigest()


class Intercepted:
    """Calls `before(number)` ahead of each storage call. A crash after a call is one before the next."""

    def __init__(self, store, before):
        self._store, self._before, self.calls = store, before, 0
        self.log, self._lock = [], threading.Lock()

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            with self._lock:
                self.calls = number = self.calls + 1
                self.log.append((name, getattr(arguments[0], "path", arguments[0])))
            self._before(number)
            return getattr(self._store, name)(*arguments, **keywords)

        return call


@contextmanager
def registered(store):
    """Jobs in this process find `store` under mem://."""
    with (
        mock.patch.dict(STORES, mem=f"{__name__}:connect"),
        mock.patch(f"{__name__}.connect", return_value=store, create=True),
    ):
        yield store


def write_partitions(store, root, count, rows=2):
    """The settings of a job over them."""
    for part in range(count):
        lines = (json.dumps({"id": part * rows + row, "question": "q"}) + "\n" for row in range(rows))
        store.write(f"{root}/in/part={part:04d}/a.jsonl", "".join(lines).encode())
    return {"input_path": f"{root}/in", "output_path": f"{root}/out"}
