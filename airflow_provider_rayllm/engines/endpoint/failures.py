"""The errors that only an endpoint has."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider_rayllm.errors import RayLLMError, RowError, describe


class OutOfCreditError(RayLLMError):
    retryable = False
    code = "out_of_credit"


class RefusedRequestError(RowError):
    """The server would not take the request, so nothing was paid."""


class FailedTwiceError(RowError):
    """The server did not refuse the request, but failed on it while it answers others."""


@contextmanager
def reading_a_reply() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
        raise RowError(f"The endpoint's reply lacks what was asked for ({describe(error)}).") from None
