"""How many requests an engine holds."""

from airflow_provider_rayllm.engines.protocol import EngineLimits, Request
from airflow_provider_rayllm.runtime.inference.ordering import leading_text, shared_length

_MAX_IMAGES = 256


def window_rows(limits: EngineLimits) -> int:
    # A quarter more than it can run, so that a sequence that ends is replaced in the very next step.
    return limits.max_sequences + max(1, limits.max_sequences // 4)


class Window:
    """Enough to keep the engine full, and little more: a request that waits here can go to another engine."""

    def __init__(self, limits: EngineLimits) -> None:
        self.size = window_rows(limits)
        self._max_tokens = 2 * limits.cache_tokens if limits.cache_tokens else float("inf")
        self._running_size = limits.max_sequences
        self.rows = self._tokens = self._images = 0
        self._previous = ""

    @property
    def is_full(self) -> bool:
        return self.rows >= self.size or self._tokens >= self._max_tokens or self._images >= _MAX_IMAGES

    @property
    def engine_has_room(self) -> bool:
        return self.rows < self._running_size and self._tokens < self._max_tokens / 2

    def enter(self, request: Request) -> int:
        """Returns the tokens charged: those that the request does not share with the one before it."""
        text = leading_text(request)
        new_share = 1 - shared_length(text, self._previous) / max(len(text), 1)
        tokens = int(len(request.token_ids or ()) * new_share)
        self._previous = text
        self.rows += 1
        self._tokens += tokens
        self._images += len(request.image_sources)
        return tokens

    def leave(self, request: Request, tokens: int) -> None:
        self.rows -= 1
        self._tokens -= tokens
        self._images -= len(request.image_sources)


def lease_rows(limits: EngineLimits) -> int:
    """How many rows a worker is given at a time. It keeps two such leases ready."""
    return limits.batch_rows or max(8, min(256, limits.max_sequences // 2))


def smallest_lease(limits: EngineLimits) -> int:
    """An engine that takes whole batches needs as long for a few rows as for some hundreds."""
    return max(4, (limits.batch_rows or 0) // 4)
