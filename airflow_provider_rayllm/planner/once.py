"""What many partitions share while they are planned in threads."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

Result = TypeVar("Result")


class Once:
    def __init__(self) -> None:
        self._known, self._lock = dict[Hashable, Any](), threading.RLock()

    def __call__(self, key: Hashable, make: Callable[[], Result]) -> Result:
        """Unlike with ``functools.cache``, a second caller waits for the first one's result."""
        with self._lock:
            if key not in self._known:
                self._known[key] = make()
        return cast(Result, self._known[key])
