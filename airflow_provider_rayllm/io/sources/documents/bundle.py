"""A bundle holds the rows of many documents, as Parquet. It is named by its content, and never changes."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayllm.errors import InputError, MissingInputError
from airflow_provider_rayllm.io.storage.paths import join, name_of
from airflow_provider_rayllm.io.storage.router import in_batches
from airflow_provider_rayllm.io.storage.store import Store, UnavailableNameError
from airflow_provider_rayllm.spec.inputs import InputOptions

_NAME = re.compile(r"[a-z]+-[0-9a-f]{4}-[0-9a-f]{32}\.rows")
_GROUP_BYTES = 2**21


class Member(NamedTuple):
    """One document, as it was when it was read."""

    name: str
    """As in `InputFile`."""
    path: str
    """What the column of that name holds."""
    location: str
    version: str
    size: int
    fingerprint: str = ""
    error: str | None = None
    omissions: str | None = None
    """Its parts that may hold text, and were not read."""


class Content(NamedTuple):
    """Of one row."""

    page: int | None = None
    text: str | None = None
    image: bytes | None = None

    @property
    def size(self) -> int:
        return len(self.text or "") + len(self.image or b"")


_TYPES = {"size": pa.int64(), "page": pa.int32(), "image": pa.binary()}
SCHEMA = pa.schema((name, _TYPES.get(name, pa.string())) for name in (*Member._fields, *Content._fields))


def prefix_for(options: InputOptions) -> str:
    """Of the names of the bundles that hold what these options give."""
    return f"{options.format}-{hashlib.sha256(str(options.encoding).encode()).hexdigest()[:4]}-"


def is_a_bundle(path: str) -> bool:
    return _NAME.fullmatch(name_of(path)) is not None


def format_of(path: str) -> str:
    return name_of(path).partition("-")[0]


def storable(name: str) -> str:
    """A disk's names need not be UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def write_bundle(
    storage: Store, folder: str, options: InputOptions, rows: list[tuple[Member, Content]]
) -> str:
    sink, repeating = pa.BufferOutputStream(), list(Member._fields)
    with pq.ParquetWriter(
        sink,
        SCHEMA,
        compression="zstd",
        use_dictionary=repeating,
        write_statistics=False,
        write_page_checksum=True,
    ) as writer:
        for group in in_batches(rows, lambda row: row[1].size, _GROUP_BYTES):
            columns = zip(*((*member, *content) for member, content in group), strict=True)
            writer.write_table(pa.table(list(map(list, columns)), schema=SCHEMA))
    data = sink.getvalue().to_pybytes()
    path = join(folder, f"{prefix_for(options)}{hashlib.sha256(data).hexdigest()[:32]}.rows")
    storage.write(path, data)
    return path


@contextmanager
def opened(storage: Store, path: str) -> Iterator[pq.ParquetFile]:
    try:
        with storage.open(path) as file:
            yield pq.ParquetFile(file, page_checksum_verification=True)
    except (pa.ArrowException, OSError, UnavailableNameError):
        raise lost(path, is_there=storage.stat(path) is not None) from None


def lost(path: str, is_there: bool = False) -> InputError:
    if is_there:
        return InputError(f"The parsed documents in {path} are damaged. Delete it, and run the job again.")
    return MissingInputError(
        f"The parsed documents in {path} are gone, as when another run completes there. Run the job again."
    )


def read_rows(storage: Store, path: str, columns: Sequence[str], first_row: int, rows: int) -> pa.Table:
    with opened(storage, path) as file:
        sizes = (file.metadata.row_group(at).num_rows for at in range(file.num_row_groups))
        spans = enumerate(pairwise(accumulate(sizes, initial=0)))
        starts = {at: start for at, (start, end) in spans if start < first_row + rows and end > first_row}
        table = file.read_row_groups(list(starts), columns, use_threads=False)
    return table.slice(first_row - min(starts.values()), rows)


def members_of(storage: Store, path: str) -> list[Member]:
    return list(dict.fromkeys(map(Member._make, _cells(storage, path, Member._fields))))


def contents_of(storage: Store, path: str, with_images: bool = True) -> dict[str, list[Content]]:
    """By each member's name."""
    found = dict[str, list[Content]]()
    for name, *cells in _cells(storage, path, ["name", "page", "text", *(["image"] if with_images else [])]):
        found.setdefault(name, []).append(Content(*cells))
    return found


def _cells(storage: Store, path: str, columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    with opened(storage, path) as file:
        table = file.read(list(columns), use_threads=False)
    return zip(*(column.to_pylist() for column in table.columns), strict=True)
