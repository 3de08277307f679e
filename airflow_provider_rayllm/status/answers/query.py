"""Which rows a page of answers shows. The fields are the parameters of its address."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.status.answers.spread import Kind

EARLIER_SHOWN = 3

Only = Literal["all", "error", "cut-off", "empty", "null", "check", "changed", "replaced"]


class QueryError(ConfigError):
    """The address asks for what the output does not have."""


class Query(BaseModel, frozen=True):
    partition: str = ""
    """Without one, all of them."""
    before: int = Field(0, ge=0, le=EARLIER_SHOWN)
    """Show the partition that comes this far before it."""
    column: str = ""
    only: Only = "all"
    """``changed`` is since the partition before, and ``replaced`` since the run that this one replaces."""
    cause: str = ""
    check: str = ""
    """Without one, all that failed."""
    search: str = Field("", max_length=1000)
    of: Kind | None = None
    """A bar of the chart, with its label or its range."""
    label: str = ""
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None
    start: int = Field(0, ge=0, lt=2**62)
    back: str = Field("", pattern=r"^(\d{1,18}(,\d{1,18})*)?$")
    """The starts of the pages before."""

    @classmethod
    def parse(cls, parameters: Mapping[str, str]) -> Self:
        try:
            return cls.model_validate(dict(parameters))
        except ValidationError as error:
            problems = (f"{one['loc'][0]}: {one['msg']}." for one in error.errors())
            raise QueryError(" ".join(problems)) from None
