"""The process of vLLM's engine core: started sooner, and tied to the life of its worker.

Inside a Ray actor vLLM spawns that process, which then imports torch and vLLM a second time. Here it
is forked from a clean server, which does its importing while the worker does its own.
"""

import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess

_SINGLE_NODE_EXECUTORS = ("vllm.v1.executor.uniproc_executor", "vllm.v1.executor.multiproc_executor")


def scratch_folder() -> str | None:
    """Workers end by being killed, so their files go where the private Ray cleans up after them."""
    folder = os.environ.get("RAY_TMPDIR")
    return folder if folder and os.path.isdir(folder) else None


def start_importing() -> None:
    forkserver.set_forkserver_preload(["vllm.v1.engine.core", *_SINGLE_NODE_EXECUTORS])
    forkserver.ensure_running()


@functools.cache
def use_for_engine_cores() -> None:
    from vllm.v1.engine import utils

    vllms_choice: Callable[[], object] = utils.get_mp_context

    def choose() -> ForkServerContext:
        vllms_choice()  # it sets variables that the core needs
        return _Context()

    utils.get_mp_context = choose


class _CoreProcess(ForkServerProcess):
    def start(self) -> None:
        self._environment = dict(os.environ)  # vLLM has added to it since the server started
        super().start()

    def run(self) -> None:
        os.environ.update(self._environment)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # this process has threads
        threading.Thread(target=_die_with_the_worker, daemon=True).start()
        with tempfile.TemporaryDirectory(prefix="rayllm-ranks-", dir=scratch_folder()) as folder:
            _meet_in_a_file(folder)
            super().run()


class _Context(ForkServerContext):
    Process = _CoreProcess


def _die_with_the_worker() -> None:
    # An engine that outlived a killed worker would keep the GPU's memory from its replacement.
    if worker := multiprocessing.parent_process():
        worker.join()
        for pid in [*(child.pid for child in multiprocessing.active_children()), os.getpid()]:
            with suppress(ProcessLookupError):
                os.kill(pid or os.getpid(), signal.SIGKILL)


def _meet_in_a_file(folder: str) -> None:
    # In vLLM 0.26 the ranks meet over TCP: they listen on every interface, and engines race for a port.
    # vLLM names its shared memory by what follows the last colon.
    for name in _SINGLE_NODE_EXECUTORS:
        if hasattr(module := sys.modules.get(name), "get_distributed_init_method"):
            vars(module)["get_distributed_init_method"] = lambda *_: f"file://{folder}/store:{os.getpid()}"
