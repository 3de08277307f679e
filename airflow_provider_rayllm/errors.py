"""The failures that we explain to the user. Each message names the cause and the way out."""

import difflib
from collections.abc import Iterable
from typing import Literal, NamedTuple

ErrorCode = Literal[
    "too_many_failed_rows",
    "answers_cut_off",
    "check_failed",
    "kept_answers_at_risk",
    "input_changed",
    "input_missing",
    "settings_changed",
    "input_repartitioned",
    "file_does_not_fit",
    "budget_spent",
    "out_of_credit",
    "endpoint_unavailable",
    "no_room",
    "packages_do_not_fit",
    "engine_did_not_start",
    "workers_lost",
    "engine_keeps_dying",
    "ray_did_not_start",
    "superseded",
    "newer_format",
    "unexpected_error",
    "stopped",
    "storage_failed",
    "shards_failed",
]
"""The causes that `remedies` has advice for. Outputs store them, so never rename one."""


class Cause(NamedTuple):
    """An error as it is handed on. Its text may quote a user's rows, so only its code decides anything."""

    text: str
    code: ErrorCode | None = None


class RayLLMError(Exception):
    """A failure whose message is enough, so it is shown without a traceback."""

    retryable = True
    code: ErrorCode | None = None
    """``None`` if the message names its own way out, as that of a wrong setting does."""

    def __init__(self, *args: object, code: ErrorCode | None = None) -> None:
        super().__init__(*args)
        self.code = code or self.code


class ConfigError(RayLLMError, ValueError):
    """A setting is wrong, so another try would fail the same way."""

    retryable = False


class InputError(RayLLMError):
    """An input file cannot be read as it is."""

    retryable = False


class MissingInputError(InputError):
    """The input is not there; it may still arrive."""

    retryable = True


class StaleOutputError(ConfigError):
    """The output holds answers to other settings or another input."""

    def __init__(self, *args: object, code: ErrorCode | None = None, folders: Iterable[str] = ()) -> None:
        super().__init__(*args, code=code)
        self.folders = list(folders)


class StorageError(RayLLMError):
    """A disk or a bucket refused a call."""


class CheckFailedError(RayLLMError):
    """The answers are stored, so another try would measure the same."""

    retryable = False
    code = "check_failed"


class RowError(RayLLMError):
    """One row cannot be answered. It becomes an error row and its neighbours go on."""


class NotAskedError(RowError):
    """A column's ``when`` leaves the row out. It gets null, and no error."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, if there is one, and the names that exist."""
    names = list(known)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    hint = f"Did you mean {by_lower_case[nearest[0]]!r}? " if nearest else ""
    shown = ", ".join(names[:40]) + (f" and {len(names) - 40} more" if len(names) > 40 else "")
    return f"{hint}There are: {shown}." if names else "There are none."


def code_of(error: BaseException) -> ErrorCode | None:
    return error.code if isinstance(error, RayLLMError) else "unexpected_error"


def describe(error: BaseException) -> str:
    """One short text for any exception."""
    text = str(error).strip()
    if not isinstance(error, RayLLMError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text if len(text) <= 2000 else f"{text[:2000]}..."
