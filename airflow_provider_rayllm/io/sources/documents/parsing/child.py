"""A parser's process. It answers each document with its pages, and then with ``None`` or an error's text."""

import pickle
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from airflow_provider_rayllm.errors import RowError, describe
from airflow_provider_rayllm.io.sources.documents import kinds, limits
from airflow_provider_rayllm.io.sources.documents.parsing.page import Omission, Page
from airflow_provider_rayllm.io.sources.documents.parsing.text import decoded
from airflow_provider_rayllm.io.sources.documents.parsing.word import NOT_A_DOCX, word_parts

_BUFFER_BYTES = 2**17


def _parts(data: bytes, extension: str, as_pages: bool, encoding: str | None) -> Iterator[Page | Omission]:
    """A library is imported by the first file that needs it."""
    if not data:
        raise RowError("it is empty. Write it again, or take it out of the input.")
    if data.startswith(b"%PDF-") or extension == "pdf":
        from airflow_provider_rayllm.io.sources.documents.parsing.pdf import pdf_pages

        yield from pdf_pages(data, as_pages)
    elif as_pages:
        from airflow_provider_rayllm.io.sources.documents.parsing.tiff import tiff_pages

        yield from tiff_pages(data)
    elif data.startswith(b"PK\x03\x04"):
        yield from word_parts(data)
    elif extension in kinds.WORD | kinds.OLD_WORD:
        raise RowError(NOT_A_DOCX)
    elif extension in kinds.HTML:
        from airflow_provider_rayllm.io.sources.documents.parsing.html import html_text

        yield Page(html_text(data, encoding))
    else:
        yield Page(decoded(data, encoding))


def _messages(*document: Any) -> Iterator[Page | Omission | str | ImportError | None]:
    try:
        for part in _parts(*document):
            part[0].encode()  # half of a surrogate pair cannot be stored
            yield part
        yield None
    except RowError as error:
        yield str(error)
    except MemoryError:
        yield str(limits.exceeded(f"takes more than {limits.MEMORY_BYTES >> 30} GiB of memory to parse"))
    except ImportError as error:
        yield error
    except Exception as error:  # parsers raise many kinds
        yield f"it is damaged ({describe(error):.200}). Save it again, or take it out of the input."


def main() -> None:
    with suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_DATA, (limits.MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, OSError), socket.socket(fileno=int(sys.argv[1])) as parent:
        documents, answers = parent.makefile("rb"), parent.makefile("wb", _BUFFER_BYTES)
        while document := pickle.load(documents):
            signal.alarm(10 * limits.SECONDS)  # ends one that hangs after its parent was killed
            sent_at = time.monotonic()
            for message in _messages(*document):
                answers.write(pickle.dumps(message))
                if time.monotonic() - sent_at > 1:  # the parent's sign of life
                    answers.flush()
                    signal.alarm(10 * limits.SECONDS)
                    sent_at = time.monotonic()
            answers.flush()
            signal.alarm(0)


if __name__ == "__main__":
    main()
