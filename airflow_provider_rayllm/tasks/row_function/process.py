"""Starts the process of a row function, and ends it with all that it has started.

Apart from the worker, the function can neither stall or crash an engine, nor leave anything in a warm one.
"""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.columns import about
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.spec.row_function import RowFunction
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.row_function import host
from airflow_provider_rayllm.tasks.row_function.channel import Channel
from airflow_provider_rayllm.tasks.row_function.guard import CRASH_FILE, RUNNING_FILE

Spec = TypeVar("Spec", bound=InferenceSpec)
AnyStep = TypeVar("AnyStep", bound=Step)


@dataclass(frozen=True)
class Death:
    row: int
    """The one whose code was running, or 0."""
    was_killed: bool
    cause: str


class FunctionProcess:
    def __init__(
        self, function: RowFunction, receive: Callable[..., None], variables: dict[str, str] | None = None
    ) -> None:
        """``receive`` gets the messages that `host` lists, once it is ready."""
        self._function, self._receive, self._loop = function, receive, asyncio.get_running_loop()
        self._scratch = tempfile.TemporaryDirectory(prefix="rayllm-function-", ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)
        self._code = self.folder / host.CODE_FOLDER
        for name, text in function.files.items():
            (self._code / name).parent.mkdir(parents=True, exist_ok=True)
            (self._code / name).write_text(_as_utf_8(text), "utf-8")
        (self.folder / RUNNING_FILE).write_bytes(bytes(8))
        (self.folder / CRASH_FILE).touch()
        self._ready: asyncio.Future[tuple[str, Any]] = self._loop.create_future()
        self.ended: asyncio.Future[int] = self._loop.create_future()
        self._channel: Channel | None = None
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-uP",
                    "-m",
                    host.__name__,
                    function.name,
                    self.folder,
                    str(theirs.fileno()),
                ],
                env={**os.environ, **(variables or {}), "PYTHONPATH": search_path},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=2,  # a command's standard output is for its result
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=self._wait, daemon=True).start()

    def _wait(self) -> None:
        code = self._process.wait()
        with suppress(ProcessLookupError):  # it has left nothing running
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.ended.set_result, code)

    async def ready(self) -> dict[str, Any]:
        """The JSON schema of what the function returns. Raises `ConfigError` for one that cannot serve."""
        _, self._channel = await self._loop.create_connection(
            lambda: Channel(self._on_message, self._kill), sock=self._socket
        )
        self.send = self._channel.send
        both: list[asyncio.Future[Any]] = [self._ready, self.ended]
        await asyncio.wait(both, return_when="FIRST_COMPLETED")
        if not self._ready.done():
            raise ConfigError(f"Cannot import the row function. {(await self.death()).cause}")
        kind, detail = self._ready.result()
        if kind == "refused":
            raise ConfigError(detail)
        return dict(detail)

    async def begin(self, capacity: int, limit: float, save_tokenizer: Callable[[str], bool] | None) -> None:
        """It starts rows while fewer than ``capacity`` calls are open, and gives each ``limit`` seconds."""
        await self.ready()
        file = str(self.folder / "tokenizer.json")
        has_one = save_tokenizer is not None and await asyncio.to_thread(save_tokenizer, file)
        self.send("begin", capacity, limit, file if has_one else None)

    def _on_message(self, *message: Any) -> None:
        self._receive(*message) if self._ready.done() else self._ready.set_result(message)

    async def death(self) -> Death:
        code = await asyncio.shield(self.ended)
        dump = (self.folder / CRASH_FILE).read_text(errors="replace")
        # Each thread's innermost frame comes first, and the main thread last.
        pattern = rf'File "{re.escape(str(self._code))}/(.+)", line (\d+) in (.+)'
        threads = dump.partition("Current thread")[2].split("\n\n")[:1] + dump.split("\n\n")[::-1]
        found = next(filter(None, (re.search(pattern, thread) for thread in threads)), None)
        place = "{}, line {}, in {}".format(*found.groups()) if found else self._function.name
        if dump.startswith("Timeout"):
            what = "the row outlasted timeouts.row in code that cannot be interrupted."
        elif code == -signal.SIGKILL:
            what = "the function's process was killed, as happens when memory runs out."
        else:
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            what = f"the function's process ended ({how})."
        row = int.from_bytes((self.folder / RUNNING_FILE).read_bytes(), sys.byteorder)
        return Death(row, code == -signal.SIGKILL, f"{place}: {what}")

    def _kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)

    async def close(self) -> None:
        self._kill()
        self._channel.transport.abort() if self._channel else self._socket.close()
        self._scratch.cleanup()
        await asyncio.shield(self.ended)


def _as_utf_8(source: str) -> str:
    """Without a declaration of the encoding that it had."""
    first, *rest = source.split("\n", 2)
    head = [re.sub(r"^\s*#.*coding[:=].*", "#", line) for line in (first, *rest[:1])]
    return "\n".join([*head, *rest[1:]])


async def with_return_type(spec: Spec) -> Spec:
    """Imports each row function, so that what is wrong with it shows before any work."""
    if not spec.output_columns:
        return await _with_return_type(spec, spec.timeouts.row)
    columns = {}
    for name, column in spec.output_columns.items():
        with about(column):
            columns[name] = await _with_return_type(column, spec.timeouts.row)
    return spec.model_copy(update={"output_columns": columns})


async def _with_return_type(spec: AnyStep, row_seconds: float) -> AnyStep:
    if (function := spec.row_function) is None:
        return spec
    process = FunctionProcess(function, lambda *_: None)
    try:
        async with asyncio.timeout(row_seconds + 60):
            returns = await process.ready()
    except TimeoutError:
        raise ConfigError(
            f"Importing {function.name} does not end. Move that work into the function."
        ) from None
    finally:
        await process.close()
    return spec.model_copy(update={"row_function": function.model_copy(update={"returns": returns})})
