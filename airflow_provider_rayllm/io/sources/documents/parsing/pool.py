"""Parsers in child processes, so that one which crashes, hangs or runs out of memory costs one document."""

import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec

from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.io.sources.documents import kinds, limits
from airflow_provider_rayllm.io.sources.documents.parsing.page import Omission, Page
from airflow_provider_rayllm.spec.inputs import InputOptions

_LIBRARIES = {"documents": ("pypdfium2", "selectolax"), "pages": ("pypdfium2", "PIL")}


def require_libraries(options: InputOptions) -> None:
    for name in _LIBRARIES.get(options.format or "", ()):
        if not find_spec(name):
            raise _lacks(name)


def _lacks(library: object) -> ConfigError:
    return ConfigError(
        f"Reading documents needs {library}. On each machine, install the extra "
        "airflow-provider-rayllm[documents], or run `pip install pillow pypdfium2 selectolax`."
    )


class _KilledError(RowError):
    """Something outside ended the parser, such as the kernel when the machine ran out of memory."""


class ParserPool:
    """Threads share it. A process starts only when all others are busy."""

    def __init__(self, options: InputOptions, size: int) -> None:
        self._options, self._idle = options, queue.LifoQueue[_Parser | None]()
        for _ in range(size):
            self._idle.put(None)

    def parse(self, path: str, data: bytes) -> list[Page | Omission]:
        """Raises `RowError`."""
        parser = self._idle.get()
        try:
            parser = parser if parser and parser.is_alive else _Parser()
            try:
                return parser.parse(data, kinds.extension_of(path), self._options)
            except _KilledError:  # once, that says nothing of the document
                parser = _Parser()
                return parser.parse(data, kinds.extension_of(path), self._options)
        finally:
            self._idle.put(parser)

    def close(self) -> None:
        for parser in filter(None, self._idle.queue):
            parser.close()


class _Parser:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._socket.settimeout(limits.SECONDS)
        self._messages = self._socket.makefile("rb")

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def parse(self, data: bytes, extension: str, options: InputOptions) -> list[Page | Omission]:
        parts, began, size = list[Page | Omission](), time.monotonic(), 0
        as_pages = options.format == "pages"
        try:
            self._socket.sendall(pickle.dumps((data, extension, as_pages, options.encoding)))
            while isinstance(message := pickle.load(self._messages), Page | Omission):
                parts.append(message)
                size += sum(len(cell or "") for cell in message)
                if as_pages and size > limits.IMAGE_BYTES:
                    raise limits.exceeded(f"gives more than {limits.IMAGE_BYTES >> 30} GiB of images")
                if not as_pages and size > limits.CHARACTERS:
                    raise limits.exceeded(f"has more than {limits.CHARACTERS:,} characters")
                if time.monotonic() - began > limits.SECONDS + limits.SECONDS_A_PAGE * len(parts):
                    raise TimeoutError
        except (RowError, OSError, EOFError, pickle.UnpicklingError) as error:
            self.close()
            raise self._explained(error) from None
        if isinstance(message, ImportError):
            raise _lacks(message.name)
        if message:
            raise RowError(message)
        return parts

    def _explained(self, error: Exception) -> RowError:
        if isinstance(error, RowError):
            return error
        if isinstance(error, TimeoutError):
            return limits.exceeded(
                f"takes over {limits.SECONDS} s to parse, plus {limits.SECONDS_A_PAGE} s a page"
            )
        is_killed = -self._process.returncode in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
        return (_KilledError if is_killed else RowError)(
            f"its parser crashed, or ran out of its {limits.MEMORY_BYTES >> 30} GiB of memory. Save it "
            "again, or take it out of the input."
        )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._messages.close()
        self._socket.close()
