"""Finds out why an engine died. vLLM tells its caller only to "see the root cause above"."""

import functools
import json
import logging
import os
import re
import tempfile
from pathlib import Path

from airflow_provider_rayllm.engines.vllm.internals.core_process import scratch_folder

_EXCEPTION = re.compile(r"^(?:[\w.]+\.)?(\w*(?:Error|Exception)): (.+)$", re.MULTILINE)
_SAYS_NOTHING = ("root cause", "EngineCore encountered an issue", "initialization failed")
# vLLM warns of these in every process, and they follow from settings that we chose.
_EXPECTED = re.compile(
    "Enforce eager set|TORCH_COMPILE_DISABLE is set|Inductor compilation was disabled|must use the `spawn`"
    "|is not found in LD_PRELOAD|Model Runner V2 requires Triton|Disabling Triton"
    "|gpu_memory_utilization=%s caps|%s during inference"
    r"|Attempted to load weight .* torch\.(float32|bfloat16), torch\.b?float16\)"  # once for each tensor
)


class UnexpectedOnly(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or not _EXPECTED.search(f"{record.msg} {record.args}")


@functools.cache
def _error_file() -> Path:
    """Has every process of the engine copy its errors to one file. It must precede the import of vLLM."""
    folder = Path(tempfile.mkdtemp(prefix="rayllm-vllm-", dir=scratch_folder()))
    errors = folder / "errors.log"
    level = os.environ.get("VLLM_LOGGING_LEVEL", "WARNING")
    config = {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"plain": {"format": "vLLM %(levelname)s %(message)s"}},
        "filters": {"unexpected": {"()": f"{__name__}.UnexpectedOnly"}},
        "handlers": {
            "console": {"class": "logging.StreamHandler", "formatter": "plain", "filters": ["unexpected"]},
            "errors": {"class": "logging.FileHandler", "filename": str(errors), "level": "ERROR"},
        },
        "loggers": {"vllm": {"handlers": ["console", "errors"], "level": level, "propagate": False}},
    }
    (folder / "logging.json").write_text(json.dumps(config))
    os.environ.setdefault("VLLM_LOGGING_CONFIG_PATH", str(folder / "logging.json"))
    errors.touch()
    return errors


class ErrorLog:
    """The errors that vLLM logs from now on."""

    def __init__(self) -> None:
        self._file = _error_file()
        self._start = self._file.stat().st_size

    @property
    def folder(self) -> Path:
        """With the logging config, which each of vLLM's ranks opens by its path."""
        return self._file.parent

    def root_cause(self) -> str | None:
        return root_cause_in(self._file.read_bytes()[self._start :].decode(errors="replace"))


def root_cause_in(log: str) -> str | None:
    causes = [f"{name}: {text}" for name, text in _EXCEPTION.findall(log)]
    telling = [cause for cause in causes if not any(phrase in cause for phrase in _SAYS_NOTHING)]
    return telling[-1][:1500] if telling else None
