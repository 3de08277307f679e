"""Reads a batch of documents on all cores of one machine, and writes their bundles."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import sha256

from airflow_provider_rayllm.errors import InputError, RowError
from airflow_provider_rayllm.io.sources.contract import InputFile, InputPartition
from airflow_provider_rayllm.io.sources.documents import limits
from airflow_provider_rayllm.io.sources.documents.bundle import (
    Content,
    Member,
    contents_of,
    storable,
    write_bundle,
)
from airflow_provider_rayllm.io.sources.documents.parsing.page import Omission, Page
from airflow_provider_rayllm.io.sources.documents.parsing.pool import ParserPool
from airflow_provider_rayllm.io.storage.paths import is_remote, relative_to
from airflow_provider_rayllm.io.storage.router import CALLS_AT_ONCE, in_batches
from airflow_provider_rayllm.io.storage.store import FileInfo, Store, UnavailableNameError
from airflow_provider_rayllm.spec.inputs import InputOptions

BUNDLE_BYTES = 32 * 2**20
# A thread takes small documents together, since handing one over costs as much as parsing it.
_GROUP_BYTES, _GROUP_DOCUMENTS = 2**18, 16
# So far the parsers may run ahead of a slow document.
_BYTES_AHEAD = 512 * 2**20

Read = tuple[Member, list[Content]]


@dataclass
class Item:
    member: Member
    file: FileInfo | None
    """``None`` if only its stored rows count."""
    stored: tuple[str, str] | None = None
    """The bundle that has its rows already, and its name there."""

    @classmethod
    def of(cls, file: InputFile, partition: InputPartition) -> "Item":
        info = file.info
        path = relative_to(info.path, partition.root) if partition.root else info.path
        return cls(
            Member(storable(file.name), storable(path), storable(info.path), info.version, info.size), info
        )


@dataclass(frozen=True)
class Batch:
    folder: str
    options: InputOptions
    items: list[Item]
    documents_a_bundle: int
    bytes_a_bundle: int = BUNDLE_BYTES


def pack(storage: Store, batch: Batch, cores: int) -> list[str]:
    """The paths of the bundles."""
    paths, rows, size, count = list[str](), list[tuple[Member, Content]](), 0, 0
    documents = _Reader(storage, batch.options, cores).in_order(batch.items)
    for number, (member, contents) in enumerate(documents, 1):
        rows += ((member, content) for content in contents)
        size, count = size + sum(content.size for content in contents), count + 1
        if size >= batch.bytes_a_bundle or count == batch.documents_a_bundle or number == len(batch.items):
            paths.append(write_bundle(storage, batch.folder, batch.options, rows))
            rows, size, count = [], 0, 0
    return paths


class _Reader:
    def __init__(self, storage: Store, options: InputOptions, cores: int) -> None:
        self._storage, self._options, self._cores = storage, options, cores
        self._parsers, self._lock = ParserPool(options, cores), threading.Lock()
        self._contents_of = lru_cache(4)(partial(contents_of, storage))

    def in_order(self, items: list[Item]) -> Iterator[Read]:
        makes_images = self._options.format == "pages"  # which are slow to make, and large
        least, most_ahead = (_GROUP_BYTES, 2) if makes_images else (_GROUP_BYTES // _GROUP_DOCUMENTS, 8)
        ahead, size = deque[Future[list[Read]]](), 0
        with closing(self._parsers), ThreadPoolExecutor(self._cores + CALLS_AT_ONCE, "documents") as threads:
            for group in in_batches(items, lambda item: max(item.member.size, least), _GROUP_BYTES):
                ahead.append(threads.submit(list, map(self._read, group)))
                size += sum(item.member.size for item in group)
                while len(ahead) > most_ahead * self._cores + CALLS_AT_ONCE or size > _BYTES_AHEAD:
                    for member, contents in ahead.popleft().result():
                        size -= member.size
                        yield member, contents
            while ahead:
                yield from ahead.popleft().result()

    def _read(self, item: Item) -> Read:
        if item.stored:
            try:
                with self._lock:
                    return item.member, self._contents_of(item.stored[0])[item.stored[1]]
            except InputError:
                if not item.file:
                    raise
        assert item.file
        return self._read_the_file(item.member._replace(error=None, omissions=None), item.file)

    def _read_the_file(self, member: Member, file: FileInfo) -> Read:
        try:
            if self._options.format == "files":
                return member._replace(fingerprint=self._storage.fingerprint(file)), [Content()]
            if file.size > limits.FILE_BYTES:
                raise limits.exceeded(f"is larger than {limits.FILE_BYTES >> 20} MiB")
            if (found := self._storage.read(file.path)) is None:
                raise UnavailableNameError("it went missing after it was listed. Run the job again.")
            file = FileInfo(file.path, len(found[0]), found[1])  # it may have changed since
            # That of a disk is this hash, for which it would read the file again.
            own = self._storage.fingerprint(file) if is_remote(file.path) else sha256(found[0]).hexdigest()
            member = member._replace(version=file.version, size=file.size, fingerprint=own)
            parts = self._parsers.parse(file.path, found[0])
            contents = _contents([part for part in parts if isinstance(part, Page)], self._options)
        except (RowError, UnavailableNameError) as error:
            if isinstance(
                error, UnavailableNameError
            ):  # no fault of this version, so the next run tries again
                member = member._replace(version="", fingerprint="")
            return member._replace(error=storable(f"{member.location}: {error}")), [Content()]
        omissions = dict.fromkeys(part.what for part in parts if isinstance(part, Omission))
        return member._replace(omissions=" and ".join(omissions) or None), contents


def _contents(pages: list[Page], options: InputOptions) -> list[Content]:
    if options.format == "pages" and pages:
        return [Content(number, *page) for number, page in enumerate(pages, 1)]
    text = "\n\n".join(page.text for page in pages if page.text)
    if not text or text.isspace():
        raise RowError(
            "it has no text. Take it out of the input. If it holds pictures of text, give it as a PDF to a "
            'vision model, with input_options={"format": "pages"}.'
        )
    return [Content(text=text)]
