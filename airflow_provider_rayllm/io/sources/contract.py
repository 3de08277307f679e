"""What planning, workers and the preview ask of an input, whatever it is made of."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from airflow_provider_rayllm.errors import ConfigError, InputError
from airflow_provider_rayllm.io.media.expected import ListedFile
from airflow_provider_rayllm.io.partitions import Values
from airflow_provider_rayllm.io.sources import SOURCES
from airflow_provider_rayllm.io.storage.paths import normalize
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import FileInfo, Store
from airflow_provider_rayllm.spec.inputs import DateRange, InputOptions
from airflow_provider_rayllm.spec.tables import Snapshot

Columns = TypeVar("Columns")
_DEFAULT = "files"


@dataclass(frozen=True)
class InputFile:
    info: FileInfo
    name: str
    """Its path below the input root without the partition folders, so it is unique in a partition."""


@dataclass(frozen=True)
class InputPartition:
    name: str
    """The ``key=value`` folders below the input root, as they are spelled. None can be ``..``."""
    values: Values
    """Those folders' values, and the values of the ones that the root itself ends in."""
    files: list[InputFile]
    snapshot: Snapshot | None = None
    """Of the table that it is part of."""
    root: str | None = None
    """Of documents: the folder that their ``path`` starts from."""
    replaced: Mapping[str, str] = field(default_factory=dict)
    """Why planned bundles are not among ``files``, by their names. Their documents are accounted for."""


@dataclass
class Records:
    table: pa.Table
    rows: list[dict[str, Any]]
    """The requested columns, with the values as the file had them."""
    errors: dict[int, str]
    """Why a record could not be read, by its index in the split."""
    is_from_arrow: bool = True
    """Then a struct has the fields of all rows, and a null in it may be mere padding."""
    lines: Sequence[int] = ()
    """Where each record starts, in a text file."""
    files: Sequence[ListedFile] = ()
    """If each row stands for one."""


@dataclass(frozen=True)
class Scan(Generic[Columns]):
    """What a source learnt of one file. The plan stores ``dialect`` and ``splits`` as JSON."""

    dialect: dict[str, Any]
    """What reading any of its splits needs."""
    splits: list[dict[str, Any]]
    """Each has ``first_row`` and ``rows``. The rest is the source's own."""
    columns: Columns
    """What the source makes a schema from."""
    body_fields: frozenset[str] = frozenset()
    """What the lines of an OpenAI batch set, which no schema tells. ``inputs`` stands for a list of them."""


@dataclass(frozen=True)
class Source(ABC, Generic[Columns]):
    """A file is whatever arrives, changes and goes as a whole. Threads share a source."""

    name: str
    storage: Store
    files_can_change: ClassVar[bool] = True
    """If not, a planned file that is still there is as it was."""

    def recognizes(self, path: str, options: InputOptions) -> bool:
        """What no other source recognizes is read as files."""
        return False

    @abstractmethod
    def partitions(
        self,
        paths: list[str],
        options: InputOptions,
        chosen: list[str] | DateRange | None,
        exclude: Sequence[str],
    ) -> list[InputPartition]:
        """In ascending order. The folders in ``exclude`` are the job's own."""

    @abstractmethod
    def scan(self, file: FileInfo, options: InputOptions, rows: int, wanted: Sequence[str]) -> Scan[Columns]:
        """Splits have at most ``rows`` rows. ``wanted`` are the job's columns, the input column first."""

    @abstractmethod
    def schema(self, scans: Mapping[str, Scan[Columns]], base: pa.Schema | None = None) -> pa.Schema:
        """One schema for these files, by path. It follows ``base`` as far as that holds their values."""

    @abstractmethod
    def read(
        self,
        path: str,
        dialect: Mapping[str, Any],
        split: Mapping[str, Any],
        schema: pa.Schema,
        columns: Sequence[str],
        partition_values: Mapping[str, str | None],
    ) -> Records:
        """The same rows in the same order, every time. ``schema`` and ``columns`` may name partition keys."""

    def peek_columns(self, file: FileInfo, options: InputOptions, wanted: Sequence[str]) -> list[str]:
        """The columns that show without a slow read."""
        return list(self.schema({file.path: self.scan(file, options, 2**62, wanted)}).names)

    def check_fits(self, path: str, scan: Scan[Columns], schema: pa.Schema) -> None:
        if self.schema({path: scan}, schema) != schema:
            raise InputError(
                f"{path} does not fit the columns of the output that is already written.",
                code="file_does_not_fit",
            )

    def describe(self, dialect: Mapping[str, Any]) -> str:
        """For the preview."""
        return self.name

    def stat(self, path: str) -> FileInfo | None:
        return self.storage.stat(path)

    def originals(self, path: str) -> Iterator[FileInfo | None]:
        """The user's files that a planned one stands for, as they are now."""
        yield self.stat(path)

    def fingerprint(self, file: FileInfo) -> str:
        return self.storage.fingerprint(file)

    def signed(self, dialect: dict[str, Any]) -> dict[str, Any]:
        """With the name that `source_of` finds. Plans of files have never had one."""
        return dialect if self.name == _DEFAULT else {**dialect, "source": self.name}


def source_at(storage: Store, paths: list[str], options: InputOptions) -> Source[Any]:
    others = [_named(name, storage) for name in SOURCES if name != _DEFAULT]

    def name_at(path: str) -> str:
        return next((one.name for one in others if one.recognizes(normalize(path), options)), _DEFAULT)

    names = set(map_calls(name_at, paths))
    if len(names) > 1:
        raise ConfigError(f"input_path mixes {' and '.join(sorted(names))}. Run a job for each.")
    return _named(names.pop(), storage)


def source_of(storage: Store, dialect: Mapping[str, Any]) -> Source[Any]:
    """The source that a stored file came from."""
    return _named(dialect.get("source", _DEFAULT), storage)


def _named(name: str, storage: Store) -> Source[Any]:
    if name not in SOURCES:
        raise ConfigError(f"The plan reads a source of the kind {name!r}. Upgrade airflow-provider-rayllm.")
    source: Source[Any] = pkgutil.resolve_name(SOURCES[name])(name, storage)
    return source
