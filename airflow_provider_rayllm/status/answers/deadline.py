"""Work that may take longer than a page may. It goes on, and the page's next refresh finds it done."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from airflow_provider_rayllm.status.answers.files import FILES_AT_ONCE

Result = TypeVar("Result")

_KEPT_SECONDS = 300


class Background:
    """Its threads, and the results that someone has asked for lately."""

    def __init__(self) -> None:
        self._pool, self._lock = ThreadPoolExecutor(FILES_AT_ONCE, "rayllm-answers"), threading.Lock()
        self._work: dict[Hashable, tuple[Future[Any], float]] = {}

    def start(self, jobs: Sequence[tuple[Hashable, Callable[[], Result]]]) -> list[Future[Result]]:
        """A job's key must name all that its result depends on."""
        with self._lock:
            now = time.monotonic()
            for key in [key for key, (_, asked_at) in self._work.items() if now - asked_at > _KEPT_SECONDS]:
                self._work.pop(key)[0].cancel()
            for key, job in jobs:
                self._work[key] = self._work[key][0] if key in self._work else self._pool.submit(job), now
            return [self._work[key][0] for key, _ in jobs]

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._work.pop(key, None)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Deadline:
    """That of one page."""

    def __init__(self, background: Background, seconds: float) -> None:
        self._background, self._at = background, time.monotonic() + seconds
        self.left_work = False
        """Something was not ready in time."""

    @property
    def seconds_left(self) -> float:
        return max(self._at - time.monotonic(), 0)

    def results(self, jobs: Sequence[tuple[Hashable, Callable[[], Result]]]) -> list[Result | None]:
        """``None`` for each that is not ready. One that failed is tried again by the next page."""
        futures = self._background.start(jobs)
        done, running = wait(futures, self.seconds_left)
        self.left_work |= bool(running)
        for (key, _), future in zip(jobs, futures, strict=True):
            if future in done and future.exception():
                self._background.forget(key)
        return [future.result() if future in done else None for future in futures]
