"""The ways in which an engine ends, and how many of them a pool puts up with."""

import re
from dataclasses import dataclass
from typing import Literal

from airflow_provider_rayllm.errors import ConfigError, ErrorCode, RayLLMError

_FAILED_STARTS = 3
_HEALTHY_SECONDS = 1800
_IN_THE_CODE = re.compile(r"(Attribute|Import|ModuleNotFound|Name|Syntax)Error\b")
# Later on, one odd row can cause these, and is then found and set aside.
_IN_THE_CODE_AT_A_START = re.compile(rf"{_IN_THE_CODE.pattern}|(NotImplemented|Type)Error\b")


@dataclass(frozen=True)
class EngineFailure:
    """The worker can do no more."""

    kind: Literal["died", "stalled", "killed", "lost", "fatal"]
    """A worker's process is killed, and its machine is lost. No restart cures a fatal one."""
    cause: str
    retryable: bool = True
    """Whether another try of the task could mend it."""
    versions: str = ""
    """Of what is installed on the worker's node."""
    code: ErrorCode | None = None

    def error(self, context: str = "", code: ErrorCode | None = None) -> RayLLMError:
        kind = RayLLMError if self.retryable else ConfigError
        return kind(f"{context} {self.cause}".lstrip(), code=code or self.code)


class IncurableError(RayLLMError):
    """The installed packages do not fit each other, so every worker would meet it."""

    retryable = False
    code = "packages_do_not_fit"


class WorkerLostError(Exception):
    """A call did not get through to the worker, or raised there."""

    def __init__(self, failure: EngineFailure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


@dataclass(frozen=True)
class Service:
    """What one engine did between its start and its end."""

    failure: EngineFailure | None
    """``None`` if it was no longer needed."""
    seconds: float = 0
    windows_saved: float = 0
    """Its saved rows, in multiples of what it holds at once."""
    found_a_poison_row: bool = False


class RestartBudget:
    """Counts the failures in one slot of the pool, for as long as they bring the job no further."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._restarts = self._failed_starts = 0
        self._errors_in_the_code = set[str]()

    def _incurable(self, failure: EngineFailure, kinds: re.Pattern[str]) -> RayLLMError | None:
        if not (found := kinds.match(failure.cause)):
            return None
        if found[0] not in self._errors_in_the_code:
            self._errors_in_the_code.add(found[0])
            return None
        return IncurableError(
            f"Two engines met an error that no restart can cure: {failure.cause}\n"
            f"The worker has {failure.versions}."
        )

    def after_a_failed_start(self, failure: EngineFailure) -> RayLLMError | None:
        """The reason to give this slot up, if there is one."""
        if error := self._incurable(failure, _IN_THE_CODE_AT_A_START):
            return error
        self._restarts += 1
        self._failed_starts += failure.kind != "lost"
        is_spent = self._failed_starts >= _FAILED_STARTS or self._restarts > self._max_restarts
        if is_spent or failure.kind == "stalled":
            return failure.error("The engine did not start.", "engine_did_not_start")
        return None

    def after(self, service: Service) -> RayLLMError | None:
        """The reason to give this slot up, if there is one."""
        assert service.failure
        is_a_loss = service.failure.kind in ("killed", "lost")
        # An engine that dies after every few answers does get further, but at the price of a start each time.
        got_further = service.windows_saved > 0 if is_a_loss else service.windows_saved >= 1
        if got_further or service.found_a_poison_row or service.seconds > _HEALTHY_SECONDS:
            self._restarts = 0
            self._errors_in_the_code.clear()
        if error := self._incurable(service.failure, _IN_THE_CODE):
            return error
        self._restarts, self._failed_starts = self._restarts + 1, 0
        if self._restarts <= self._max_restarts:
            return None
        return service.failure.error(
            f"{'A worker was lost' if is_a_loss else 'The engine died'} {self._restarts} time(s) without "
            "getting further, more than max_engine_restarts allows.",
            "workers_lost" if is_a_loss else "engine_keeps_dying",
        )
