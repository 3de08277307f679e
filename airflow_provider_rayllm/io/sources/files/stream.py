"""A text file's bytes after decompression, and its lines."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.encoding import SPLIT_AS_BYTES, decode, not_valid
from airflow_provider_rayllm.io.storage.store import Store

CHUNK_BYTES = 2**18
BLANK = " \t\r\n\x1a"  # DOS tools end a file with Ctrl-Z
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}


def compression_of(file: BinaryIO) -> str | None:
    magic = file.read(4)
    file.seek(0)
    return next((name for start, name in _COMPRESSIONS.items() if magic.startswith(start)), None)


def decompressed(path: str, file: BinaryIO, compression: str | None) -> Iterator[bytes]:
    source, size = pa.CompressedInputStream(file, compression) if compression else file, 0
    try:
        while chunk := source.read(CHUNK_BYTES):
            size += len(chunk)
            if size > limits.EXPANSION_CHECKED_FROM and size > limits.MAX_EXPANSION * file.tell():
                raise limits.expands_too_much(path)
            yield chunk
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Write it again.") from None


def recoded(path: str, chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Encodings in which a line end may be more or less than one byte are turned into UTF-8."""
    if encoding in SPLIT_AS_BYTES:
        yield from chunks
        return
    line = 1
    try:
        for text in codecs.iterdecode(chunks, encoding):
            line += text.count("\n")
            yield text.encode("utf-8", "surrogatepass")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise InputError(f"{path}, line {line}: {not_valid(encoding)}") from None


def read_chunks(
    path: str, storage: Store, compression: str | None, encoding: str = "utf-8"
) -> Iterator[bytes]:
    with storage.open(path) as file:
        yield from recoded(path, decompressed(path, file, compression), encoding)


def first_megabyte(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """And all of ``chunks`` again."""
    head = bytearray()
    while len(head) < limits.HEAD_BYTES and (chunk := next(chunks, b"")):
        head += chunk
    return bytes(head), chain([bytes(head)], chunks)


class Span(NamedTuple):
    """A line, or a JSON value, and where it is. ``error`` says why ``text`` is not what the bytes meant."""

    offset: int
    size: int
    line: int
    text: str
    error: str | None


def read_lines(
    path: str, chunks: Iterable[bytes], encoding: str, offset: int = 0, line: int = 1
) -> Iterator[Span]:
    """Lines with their ends, which may be LF, CRLF or CR."""
    for number, data in enumerate(_split(chunks), line):
        if len(data) > limits.MAX_RECORD_BYTES:
            raise limits.record_too_large(path, number)
        unmarked = data if offset else data.removeprefix(codecs.BOM_UTF8)
        yield Span(offset, len(data), number, *decode(unmarked, encoding))
        offset += len(data)


def _split(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        if b"\n" in chunk or b"\r" in chunk or len(pending) > limits.MAX_RECORD_BYTES:
            # The last line may go on in the next chunk, and its CR may be half of a CRLF.
            *lines, last = bytes(pending).splitlines(keepends=True)
            pending = bytearray(last)
            yield from lines
            if len(last) > limits.MAX_RECORD_BYTES:
                break
    yield from bytes(pending).splitlines(keepends=True)
