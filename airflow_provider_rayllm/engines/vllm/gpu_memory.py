"""The GPU under an engine, and how engines share it."""

import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

GIB = 2**30
# What an engine takes outside its budget, or beside its weights and cache: the CUDA context, graphs,
# activations and the sampler's buffers.
_CONTEXT_BYTES = GIB
_WORKING_BYTES = 3 * GIB


def _device() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] or "0"


def gpu_bytes() -> int | None:
    """Asks without starting CUDA, which would take memory and seconds."""
    query = ["nvidia-smi", f"--id={_device()}", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        return int(subprocess.run(query, capture_output=True, check=True, timeout=30).stdout) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def cache_bytes(budget: float, weight_bytes: int) -> int | None:
    """A cache size that is safe without measuring, or ``None`` if the budget is too tight to guess.

    vLLM measures the whole GPU to size its cache, which goes wrong while another engine starts there.
    Engines whose caches are given can start together.
    """
    cache = int(budget) - weight_bytes - _CONTEXT_BYTES - _WORKING_BYTES
    return cache if cache >= budget / 3 else None


@contextmanager
def start_lock(measures_memory: bool) -> Iterator[None]:
    """An engine that measures the GPU starts alone on it."""
    path = Path(tempfile.gettempdir(), f"rayllm-{os.getuid()}-gpu-{_device().replace('/', '-')}.lock")
    with path.open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if measures_memory else fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked engine would otherwise keep it
