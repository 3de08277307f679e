"""A store in memory, with a hook before and after every call."""

import hashlib
import io
import itertools

from airflow_provider_rayllm.storage.store import ABSENT, FileInfo, Listing, WriteConflictError


class MemoryStore:
    def __init__(self, files=None):
        self.files = dict(files or {})
        self._versions = itertools.count(
            max((int(version) for _, version in self.files.values()), default=0) + 1
        )

    def stat(self, path):
        return FileInfo(path, len(self.files[path][0]), self.files[path][1]) if path in self.files else None

    def read(self, path):
        return self.files.get(path)

    def open(self, path):
        return io.BufferedReader(io.BytesIO(self.files[path][0]))

    def write(self, path, data, expect=None):
        self._expect(path, expect)
        self.files[path] = data, str(next(self._versions))
        return self.files[path][1]

    def delete(self, path, expect=None):
        if path in self.files:
            self._expect(path, expect)
            del self.files[path]

    def _expect(self, path, version):
        if version is not None and self.files.get(path, (b"", ABSENT))[1] != version:
            raise WriteConflictError(path)

    def list_tree(self, folder):
        return [self.stat(path) for path in sorted(self.files) if path.startswith(f"{folder}/")]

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

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            self.calls += 1
            self._before(self.calls)
            return getattr(self._store, name)(*arguments, **keywords)

        return call
