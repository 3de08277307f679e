"""Reads a batch of documents on all cores of one machine, and writes their bundles."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache, partial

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
from airflow_provider_rayllm.io.storage.paths import relative_to
from airflow_provider_rayllm.io.storage.router import CALLS_AT_ONCE
from airflow_provider_rayllm.io.storage.store import FileInfo, Store, UnavailableNameError
from airflow_provider_rayllm.spec.inputs import InputOptions

_BUNDLE_BYTES = 32 * 2**20
# So far the parsers may run ahead of a slow document.
_BYTES_AHEAD, _DOCUMENTS_AHEAD = 512 * 2**20, 1024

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


def pack(storage: Store, batch: Batch, cores: int) -> list[str]:
    """The paths of the bundles."""
    paths, rows, size, count = list[str](), list[tuple[Member, Content]](), 0, 0
    for number, (member, contents) in enumerate(_read_in_order(storage, batch, cores), 1):
        rows += ((member, content) for content in contents)
        size, count = size + sum(content.size for content in contents), count + 1
        if size >= _BUNDLE_BYTES or count == batch.documents_a_bundle or number == len(batch.items):
            paths.append(write_bundle(storage, batch.folder, batch.options, rows))
            rows, size, count = [], 0, 0
    return paths


def _read_in_order(storage: Store, batch: Batch, cores: int) -> Iterator[Read]:
    stored_contents = lru_cache(2)(partial(contents_of, storage))
    most = 2 * cores if batch.options.format == "pages" else _DOCUMENTS_AHEAD  # images are large
    ahead, size = deque[tuple[Read | Future[Read], int]](), 0

    def begin(item: Item) -> Read | Future[Read]:
        if item.stored:
            with suppress(*([InputError] if item.file else [])):
                return item.member, stored_contents(item.stored[0])[item.stored[1]]
        return threads.submit(_read, storage, parsers, batch.options, item)

    with (
        closing(ParserPool(batch.options, cores)) as parsers,
        ThreadPoolExecutor(cores + CALLS_AT_ONCE, "documents") as threads,
    ):
        for number, item in enumerate(batch.items, 1):
            ahead.append((begin(item), item.member.size))
            size += item.member.size
            while ahead and (len(ahead) > most or size > _BYTES_AHEAD or number == len(batch.items)):
                read, its_size = ahead.popleft()
                size -= its_size
                yield read.result() if isinstance(read, Future) else read


def _read(storage: Store, parsers: ParserPool, options: InputOptions, item: Item) -> Read:
    member, file = item.member._replace(error=None, omissions=None), item.file
    assert file
    try:
        if options.format != "files" and file.size > limits.FILE_BYTES:
            raise limits.exceeded(f"is larger than {limits.FILE_BYTES >> 20} MiB")
        # First, so that the next run sees a change that comes in between.
        member = member._replace(fingerprint=storage.fingerprint(file))
        if options.format == "files":
            return member, [Content()]
        if (found := storage.read(file.path)) is None:
            raise RowError("it went missing after it was listed. Run the job again.")
        parts = parsers.parse(file.path, found[0])
        contents = _contents([part for part in parts if isinstance(part, Page)], options)
    except (RowError, UnavailableNameError) as error:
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
