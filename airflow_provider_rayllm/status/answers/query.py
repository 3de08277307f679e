"""Which rows a page of answers shows. The fields are the parameters of its address."""

from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat

from airflow_provider_rayllm.status.answers.spread import Kind

EARLIER_SHOWN = 3

Only = Literal["all", "error", "cut-off", "empty", "null", "check", "changed", "replaced"]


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
