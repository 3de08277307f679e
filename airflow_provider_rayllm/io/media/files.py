"""Opens the files that rows name on a disk or in a bucket, from the allowed folders only."""

import io
import os
from contextlib import suppress
from typing import IO

from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.io.media.expected import CHANGED, Expected
from airflow_provider_rayllm.io.media.sizes import HELD_WHOLE_BYTES, SizeLimit
from airflow_provider_rayllm.io.storage import paths
from airflow_provider_rayllm.io.storage.store import FileInfo, Store, UnavailableNameError

# To a longer one, S3 gives the same bare 400 as to an expired token.
_LONGEST_KEY = 1024


class FolderReader:
    def __init__(self, folders: list[str], storage: Store) -> None:
        self._folders = [_resolve(paths.normalize(folder)) for folder in folders]
        self._storage = storage

    def open(self, name: str, limit: SizeLimit, expected: Expected | None = None) -> IO[bytes]:
        try:
            for place in self._places(name):
                if info := self._storage.stat(place):
                    limit.check(info.size)
                    if info.size > HELD_WHOLE_BYTES:
                        self._check(name, info, expected)
                        return self._storage.open(place)
                    if found := self._storage.read(place):
                        self._check(name, FileInfo(place, len(found[0]), found[1]), expected)
                        return io.BytesIO(found[0])
        except UnavailableNameError as error:
            raise RowError(str(error).rstrip(".")) from None
        raise RowError("there is no such file")

    def check_again(self, name: str, expected: Expected) -> None:
        """For a file that was read as a stream, and may have been written meanwhile."""
        try:
            self._check(name, self._stat(name), expected)
        except UnavailableNameError as error:
            raise RowError(str(error).rstrip(".")) from None

    def _check(self, name: str, found: FileInfo | None, expected: Expected | None) -> None:
        if expected is None:
            return
        listed = expected.listed
        if listed and name == listed.path.strip() and not listed.is_still(self._storage, found):
            raise RowError(CHANGED)
        expected.note(name, _version(found))

    def version(self, name: str) -> str | None:
        """Of the file that `open` would give."""
        with suppress(RowError, UnavailableNameError):
            return _version(self._stat(name))
        return None

    def _stat(self, name: str) -> FileInfo | None:
        return next(filter(None, map(self._storage.stat, self._places(name))), None)

    def _places(self, name: str) -> list[str]:
        """A relative name is looked for in each allowed folder."""
        try:
            is_relative = "://" not in name and not os.path.isabs(name)
            places = (
                [paths.join(top, name) for top in self._folders] if is_relative else [paths.normalize(name)]
            )
            allowed = [place for place in map(_resolve, places) if self._is_allowed(place)]
        except ConfigError:
            raise RowError("expected a path, a bucket's or an HTTP address, a data URI or bytes") from None
        except ValueError:
            raise RowError("that is not a valid path") from None
        # The same answer whether or not the file exists, so that rows learn nothing about other folders.
        if not allowed:
            raise RowError("it lies outside the allowed folders. If it is yours, add it to allowed_folders")
        keys = (place.encode(errors="replace") for place in allowed if paths.is_remote(place))
        if any(len(key) > _LONGEST_KEY for key in keys):
            raise RowError("that is too long for a name in a bucket")
        return allowed

    def _is_allowed(self, place: str) -> bool:
        # S3 takes ".." as a plain name, but servers that imitate it may step out of the prefix.
        return ".." not in place.split("/") and any(paths.is_within(place, top) for top in self._folders)


def _version(info: FileInfo | None) -> str | None:
    return f"{info.path} {info.version}" if info else None


def _resolve(path: str) -> str:
    return path if paths.is_remote(path) else os.path.realpath(path)
