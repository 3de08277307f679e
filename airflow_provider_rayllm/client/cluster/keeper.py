"""Runs a command for as long as its owner lives, then ends all that it started and removes its folder.

This is a program of its own, since an owner that gets SIGKILL cannot clean up.

    python keeper.py OWNER_PID FOLDER COMMAND...
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def kept(
    command: list[str], folder: Path, output: IO[bytes], **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """The keeper of ``command``, which this process owns. ``options`` are those of `subprocess.Popen`."""
    keeper = subprocess.Popen(
        [sys.executable, "-P", __file__, str(os.getpid()), str(folder), *command],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,  # Ctrl-C is for the owner, which first lets a job save its rows
        **options,
    )
    try:
        yield keeper
    finally:
        keeper.terminate()
        with suppress(subprocess.TimeoutExpired):
            keeper.wait(30)
        shutil.rmtree(folder, ignore_errors=True)


def keep(owner_pid: int, folder: str, command: list[str]) -> int:
    """The command's exit code as a shell gives it, or 0 if it had to be ended."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    # Ray starts drivers in sessions of their own. This way they stay our descendants when their parent dies.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        child = subprocess.Popen(command, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM))
        while os.getppid() == owner_pid and not signals:
            if (code := _reap().get(child.pid)) is not None:
                return code if code >= 0 else 128 - code
            time.sleep(0.05)
        return 0
    finally:
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _reap() -> dict[int, int]:
    exit_codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            exit_codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return exit_codes


def _kill_descendants() -> None:
    # A keeper among them gets a moment to remove its own folder.
    spare_until = time.monotonic() + 5
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                is_spared = time.monotonic() < spare_until and __file__ in process.cmdline()
                process.send_signal(signal.SIGTERM if is_spared else signal.SIGKILL)
        time.sleep(0.02)
        _reap()


if __name__ == "__main__":
    sys.exit(keep(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
