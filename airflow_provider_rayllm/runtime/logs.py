"""The job's log."""

import logging
import sys

from airflow_provider_rayllm.checkpoint.documents import cause_of
from airflow_provider_rayllm.spec.access import Secrets

_PACKAGE = "airflow_provider_rayllm"
_MOST_WARNINGS, _MOST_CHARACTERS = 10, 600


class _Redacting(logging.Formatter):
    def __init__(self, secrets: Secrets) -> None:
        super().__init__()
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname}: "
        return self._secrets.redact(level + super().format(record))


class FirstWarnings(logging.Handler):
    """Keeps the first warning of each kind that is logged within its ``with`` block, for the summary."""

    def __init__(self, secrets: Secrets) -> None:
        super().__init__(logging.WARNING)
        self._secrets, self._by_kind = secrets, dict[str, str]()

    def __enter__(self) -> None:
        logging.getLogger(_PACKAGE).addHandler(self)

    def __exit__(self, *error: object) -> None:
        logging.getLogger(_PACKAGE).removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and len(self._by_kind) < _MOST_WARNINGS:
            text = self._secrets.redact(record.getMessage()).encode(errors="replace").decode()
            self._by_kind.setdefault(cause_of(text), text[:_MOST_CHARACTERS])

    @property
    def texts(self) -> list[str]:
        return list(self._by_kind.values())


def log_to_standard_output(secrets: Secrets) -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Redacting(secrets))
    logger = logging.getLogger(_PACKAGE)
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
