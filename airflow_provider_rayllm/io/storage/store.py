"""What the rest of the package needs from a disk or a bucket."""

from dataclasses import dataclass
from typing import BinaryIO, Final, Protocol

from airflow_provider_rayllm.errors import StorageError

ABSENT: Final = ""
"""The version of a file that does not exist."""
LACKS_HEADERS: Final = "rayllm_lacks_headers"
"""Is among `Store.options_for` if a write by those options lacks something, such as an ACL."""


class RefusedError(StorageError):
    """A failure that waiting does not mend, such as a lack of rights. Any other may pass."""


class UnavailableNameError(RefusedError):
    """This one name is missing or forbidden, while the store itself works."""


def no_credentials(path: str, settings: str) -> RefusedError:
    return RefusedError(
        f"Cannot read or write {path}: no credentials were found. Set {settings}. A remote cluster uses its "
        "own identity, unless forward_credentials is on. A private Ray uses its machine's only with "
        "RAYLLM_INSTANCE_METADATA=true.",
        code="storage_failed",
    )


class WriteConflictError(Exception):
    """The file was not at the expected version, so it was left as it is."""


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int
    version: str
    """Changes whenever the content does."""


@dataclass(frozen=True)
class Listing:
    files: list[FileInfo]
    folders: list[str]


class Store(Protocol):
    """Paths are normalized. Failures are `StorageError`, and `Storage` does the trying again."""

    def stat(self, path: str) -> FileInfo | None:
        """``None`` for a folder or a missing file."""

    def read(self, path: str) -> tuple[bytes, str] | None:
        """The content with its version, or ``None`` if there is no such file."""

    def open(self, path: str) -> BinaryIO:
        """A seekable stream, for files too large to hold."""

    def write(self, path: str, data: bytes, expect: str | None = None) -> str:
        """Publish the whole file or nothing, and return its version.

        With ``expect``, raise `WriteConflictError` unless the file is at that version, or `ABSENT`.
        """

    def delete(self, path: str, expect: str | None = None) -> None:
        """A missing file is no error. Some buckets can check ``expect`` only just before they delete."""

    def list_folder(self, folder: str) -> Listing:
        """The direct children, sorted. A missing folder is empty."""

    def list_tree(self, folder: str) -> list[FileInfo]:
        """Every file below, sorted."""

    def fingerprint(self, info: FileInfo) -> str:
        """Identifies the content: unlike the version, it survives writing the same bytes again."""

    def options_for(self, path: str) -> dict[str, str]:
        """The keys and settings of this moment, for a library on Rust's object_store, such as deltalake."""
