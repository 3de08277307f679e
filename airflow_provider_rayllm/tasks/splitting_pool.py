"""Cuts many texts on all cores. Most of that work is Python's, so it takes processes."""

import multiprocessing
import os
import pickle
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from airflow_provider_rayllm.engines.cores import usable_cores
from airflow_provider_rayllm.tasks.rulers import Ruler
from airflow_provider_rayllm.tasks.splitting import Limit, Span, spans_of

_CHARACTERS_IN_A_BATCH = 2**18
_CHARACTERS_WORTH_PROCESSES = 2**21
_rulers_of_this_process: list[Ruler] = []


class Text(NamedTuple):
    text: str
    tokens: list[int]
    """By each ruler."""
    overlap: int


class SplittingPool:
    def __init__(self, rulers: Sequence[Ruler]) -> None:
        self._rulers, self._characters, self._closing = rulers, 0, ExitStack()
        self._processes: ProcessPoolExecutor | None = None

    def spans(self, texts: Sequence[Text]) -> Iterator[list[Span]]:
        """The work begins at once, if there is enough for processes."""
        self._characters += sum(len(one.text) for one in texts)
        # One that is not exact holds a tokenizer that cannot travel.
        if self._characters < _CHARACTERS_WORTH_PROCESSES or not all(one.is_exact for one in self._rulers):
            return iter(_spans(texts, self._rulers))
        self._processes = self._processes or self._start()
        return chain.from_iterable(self._processes.map(_spans, _batches(texts)))

    def _start(self) -> ProcessPoolExecutor:
        # As an argument, a tokenizer would fill the pipe, and each start would wait for the one before.
        file = Path(self._closing.enter_context(tempfile.TemporaryDirectory()), "rulers")
        file.write_bytes(pickle.dumps(self._rulers))
        processes = ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn"), _begin, (file,))
        self._closing.callback(processes.shutdown, cancel_futures=True)
        return processes

    def close(self) -> None:
        self._closing.close()
        self._processes, self._characters = None, 0


def _batches(texts: Sequence[Text]) -> Iterator[Sequence[Text]]:
    first = size = 0
    for end, one in enumerate(texts, 1):
        if (size := size + len(one.text)) >= _CHARACTERS_IN_A_BATCH or end == len(texts):
            yield texts[first:end]
            first, size = end, 0


def _begin(rulers: Path) -> None:
    def end_with_the_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    _rulers_of_this_process[:] = pickle.loads(rulers.read_bytes())
    threading.Thread(target=end_with_the_parent, daemon=True).start()


def _spans(texts: Sequence[Text], rulers: Sequence[Ruler] = _rulers_of_this_process) -> list[list[Span]]:
    found = []
    for text, tokens, overlap in texts:
        least = dict[Ruler, int]()
        for ruler, most in zip(rulers, tokens, strict=True):  # steps of one model tokenize it once
            least[ruler] = min(most, least.get(ruler, most))
        found.append(spans_of(text, [Limit(*one) for one in least.items()], overlap))
    return found
