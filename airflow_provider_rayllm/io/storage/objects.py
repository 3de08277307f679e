"""What Google Cloud Storage and Azure share: a `Store` on obstore."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from airflow_provider_rayllm.errors import ConfigError, StorageError
from airflow_provider_rayllm.io.storage.paths import join, parent_of, split_bucket
from airflow_provider_rayllm.io.storage.ranges import open_in_ranges
from airflow_provider_rayllm.io.storage.store import (
    ABSENT,
    FileInfo,
    Listing,
    RefusedError,
    UnavailableNameError,
    WriteConflictError,
)
from airflow_provider_rayllm.spec.access import Access

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta, PutMode

_CLIENT = {
    # The default ends any call after 30 s, which is too soon for a large file.
    "client_options": {"allow_http": True, "connect_timeout": "10s", "timeout": "5m"},
    "retry_config": {"max_retries": 0},  # `Storage` does the waiting
}
_HINTS = {
    401: " Check the credentials.",
    403: " Check the credentials and their rights.",
    404: " Check the name of the bucket or container.",
    413: " The file is too large: lower rows_per_shard.",
}
_UNPACKED = (
    "Google sends it without a size or not in parts, as it does if it is stored with Content-Encoding: gzip. "
    "Upload it without that encoding. A text file may stay packed, under a name that ends in .gz."
)


class ObjectStore(ABC):
    """A version is an ETag, which is all that a listing tells."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._clients: dict[str, Any] = {}

    @abstractmethod
    def _config(self, bucket: str) -> dict[str, str]:
        """For ``scheme://bucket``. It raises rather than let obstore ask a metadata address unbidden."""

    @abstractmethod
    def _connect(self, bucket: str, **options: Any) -> Any: ...

    @abstractmethod
    def fingerprint(self, info: FileInfo) -> str: ...

    def _locate(self, path: str) -> tuple[Any, str]:
        bucket, key = split_bucket(path)
        if bucket not in self._clients:
            try:
                self._clients[bucket] = self._connect(bucket, config=self._config(bucket), **_CLIENT)
            except BaseError as error:
                raise ConfigError(f"Cannot use the settings for {bucket}: {self._cause(error)}") from None
        return self._clients[bucket], key

    def options_for(self, path: str) -> dict[str, str]:
        return self._config(split_bucket(path)[0]) | {"allow_http": "true"}

    def stat(self, path: str) -> FileInfo | None:
        meta = self._head(path)
        return FileInfo(path, meta["size"], _version(meta)) if meta else None

    def _head(self, path: str) -> ObjectMeta | None:
        with self._explained("read", path), suppress(FileNotFoundError):
            client, key = self._locate(path)
            found = obstore.get(client, key, options={"head": True}) if key else None
            # Azure keeps a folder as an empty blob with this mark.
            if found is not None and "hdi_isfolder" not in found.attributes:
                return found.meta
        return None

    def read(self, path: str) -> tuple[bytes, str] | None:
        with self._explained("read", path), suppress(FileNotFoundError):
            return self._get(path)
        return None

    def open(self, path: str) -> BinaryIO:
        return open_in_ranges(self, path, self._read_range)

    def _read_range(self, path: str, start: int, end: int) -> tuple[bytes, str]:
        with self._explained("read", path):
            return self._get(path, {"range": (start, end)})

    def _get(self, path: str, options: GetOptions | None = None) -> tuple[bytes, str]:
        found = obstore.get(*self._locate(path), options=options)
        version = _version(found.meta)
        return bytes(found.bytes()), version

    def write(self, path: str, data: bytes, expect: str | None = None) -> str:
        mode: PutMode = "create" if expect == ABSENT else "overwrite"
        if expect:
            # Google's condition is on the generation, which only the object's head tells.
            meta = self._head(path)
            if not meta or _version(meta) != expect:
                raise WriteConflictError(path)
            mode = {"e_tag": meta["e_tag"], "version": meta["version"] or ""}
        with self._explained("write", path):
            try:
                return _version(obstore.put(*self._locate(path), data, mode=mode, use_multipart=False))
            except (AlreadyExistsError, PreconditionError) as error:
                # Azure also answers so for a lease, or for a container that may not be changed.
                if expect is None or re.search("Lease|Immutab", str(error)):
                    raise
                raise WriteConflictError(path) from None

    def delete(self, path: str, expect: str | None = None) -> None:
        if expect and (info := self.stat(path)) and info.version != expect:  # obstore takes no condition
            raise WriteConflictError(path)
        with self._explained("delete", path), suppress(FileNotFoundError):
            obstore.delete(*self._locate(path))

    def list_folder(self, folder: str) -> Listing:
        with self._explained("list", folder):
            found = obstore.list_with_delimiter(*self._locate(folder))
        folders = sorted(join(split_bucket(folder)[0], key) for key in found["common_prefixes"])
        return Listing(_files(folder, found["objects"], folders), folders)

    def list_tree(self, folder: str) -> list[FileInfo]:
        with self._explained("list", folder):
            return _files(folder, obstore.list(*self._locate(folder)).collect(), [])

    def _cause(self, error: Exception) -> str:
        # A reply can echo the signed request, and the lines after the first repeat it for debugging.
        return self._access.secrets.redact(re.sub(r"\?\S+", "", str(error).partition("\n")[0]))[:300]

    @contextmanager
    def _explained(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (BaseError, FileNotFoundError, ValueError) as error:
            kind, cause = StorageError, self._cause(error)
            if answer := re.search(r"status code: (\d{3})", str(error)):  # a listing's error has no class
                status, code = int(answer[1]), re.search(r"<Code>(\w+)<", str(error))
                cause = f"the store answered {code[1] if code else status}.{_HINTS.get(status, '')}"
                if status < 500 and status not in (408, 429):
                    kind = UnavailableNameError if status in (403, 404) else RefusedError
            elif not isinstance(error, BaseError):
                kind = UnavailableNameError
            elif re.search("(?s)GCS error.*(MissingContentLength|NotPartial)", str(error)):
                kind, cause = UnavailableNameError, _UNPACKED
            elif re.search("InvalidPath|InvalidCertificate", str(error)):
                kind = RefusedError
            raise kind(f"Cannot {action} {path}: {cause}", code="storage_failed") from None


def _version(meta: Any) -> str:
    return str(meta["e_tag"]).strip('"')


def _files(folder: str, objects: Iterable[ObjectMeta], subfolders: list[str]) -> list[FileInfo]:
    """Without the empty objects that stand for folders, from whose names obstore takes the last slash."""
    bucket = split_bucket(folder)[0]
    files = [FileInfo(join(bucket, meta["path"]), meta["size"], _version(meta)) for meta in objects]
    folders = {folder, *subfolders}
    for file in files:
        path = file.path
        while len(path := parent_of(path)) > len(folder) and path not in folders:
            folders.add(path)
    return sorted(
        (file for file in files if file.size or file.path not in folders), key=lambda file: file.path
    )
