"""What a reply says of its call, whichever way the service has of saying it."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Self

_STATUS_OF_KIND = {"rate_limit_exceeded": 429, "rate_limit_error": 429, "invalid_request_error": 400}
_EMPTY_ACCOUNT = {"insufficient_quota", "billing_hard_limit_reached", "billing_not_active", "billing_error"}
# Only at the start, since the rest of a message may quote a row.
_SAYS_IT_IS_EMPTY = re.compile(r"your credit balance is too low|insufficient (balance|credit|funds)", re.I)
_MONEY = re.compile(r"\b(credits?|balance|billing|quota|payment|funds|(usage|spending|key) limits?)\b", re.I)


@dataclass(frozen=True)
class Reply:
    status: int
    """That of the error, if a 200 holds one. 0 if no reply came."""
    message: str
    data: Any = None
    kinds: frozenset[str] = frozenset()
    """The error's ``code`` and ``type``."""
    wanted_pause: float = 0
    timed_out: bool = False
    asked: Any = None
    """The request's body."""

    @classmethod
    def read(cls, status: int, headers: Mapping[str, str], text: str, asked: Any) -> Self:
        data = None
        with suppress(ValueError, RecursionError):
            data = json.loads(text)
        error = _error_in(data, status)
        kinds = frozenset(str(error[name]) for name in ("code", "type") if error.get(name))
        if status == 200 and error:
            named = [int(kind) for kind in kinds if re.fullmatch("[45][0-9][0-9]", kind)]
            status = max(named or [_STATUS_OF_KIND.get(kind, 0) for kind in kinds], default=0) or 502
        message = str(error.get("message") or text[:1000])[:1000].encode(errors="replace").decode()
        return cls(status, message, data, kinds, _wanted_pause(headers), asked=asked)

    @property
    def is_an_answer(self) -> bool:
        return self.status == 200 and self.data is not None

    @property
    def is_throttled(self) -> bool:
        """A request that is larger than the limit itself gets a 429 too, however long it waits."""
        return self.status == 429 and "too large" not in self.message.lower() and not self.is_out_of_credit

    @property
    def is_a_refusal(self) -> bool:
        """Another try would get the same."""
        is_passing = self.is_an_answer or self.is_throttled or self.status in (408, 409)
        return 200 <= self.status < 500 and not is_passing

    @property
    def is_out_of_credit(self) -> bool:
        return self.status == 402 or bool(
            self.kinds & _EMPTY_ACCOUNT or _SAYS_IT_IS_EMPTY.match(self.message)
        )

    @property
    def speaks_of_money(self) -> bool:
        """In words of its own, and not in those of a row, a label or a schema that it quotes."""
        words = (found[0].lower() for found in _MONEY.finditer(self.message))
        return self.status in (400, 401, 403) and any(word not in str(self.asked).lower() for word in words)

    @property
    def tokens(self) -> tuple[int, int] | None:
        """Read and written. Some services count thinking only in the total."""
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            usage = self.data["usage"]
            read, written = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
            total = max(int(usage.get("total_tokens") or 0), read + written)
            return ((read, total - read) if read else (total - written, written)) if total else None
        return None


def _error_in(data: Any, status: int) -> dict[str, Any]:
    match data:
        case {"error": error} | {"choices": [{"error": error}]} | [{"error": error}] if error:
            return error if isinstance(error, dict) else {"message": error}
        case {"choices": [{"error": dict(error)}]}:
            return error
        case dict() if status != 200 or data.get("object") == "error":
            return data
    return {}


def _wanted_pause(headers: Mapping[str, str]) -> float:
    text = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(text or float(headers.get("Retry-After-Ms", "")) / 1000))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    return 0
