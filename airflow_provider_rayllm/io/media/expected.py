"""Which content a row's key stands for, so that no answer is stored as that to other content."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.storage.store import FileInfo, Store, UnavailableNameError

CHANGED = "it is no longer the file that was planned. Retry with retry_failed_rows"


class ListedFile(NamedTuple):
    """The file that a row of the format ``files`` stands for, as it was planned."""

    path: str
    """What the column of that name holds."""
    location: str
    version: str
    fingerprint: str

    def is_still(self, storage: Store, found: FileInfo | None) -> bool:
        """One that was only touched or copied is."""
        if found is None or found.version == self.version:
            return found is not None
        return storage.fingerprint(found) == self.fingerprint and storage.stat(found.path) == found

    def require_in_place(self, storage: Store) -> None:
        try:
            if not self.is_still(storage, storage.stat(self.location)):
                raise RowError(f"Cannot use {self.location}: {CHANGED}.")
        except UnavailableNameError as error:
            raise RowError(str(error)) from None


@dataclass(slots=True)
class Expected:
    listed: ListedFile | None = None
    """The output answers for this very content, so the row fails on any other."""
    versions: Mapping[str, str | None] = field(default_factory=dict)
    """Of what the row only names. Other content is answered, but the answer is never reused."""
    is_unmet: bool = False

    def note(self, name: str, version: str | None) -> None:
        if version and self.versions.get(name) not in (None, version):
            self.is_unmet = True
