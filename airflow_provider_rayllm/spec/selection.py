"""Which of the input's rows and columns a job takes, and how many rows it makes of each."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PositiveInt, field_validator
from pydantic_core import to_jsonable_python

from airflow_provider_rayllm.spec.base import Settings, Steers
from airflow_provider_rayllm.spec.chunk import ChunkConfig

Condition = tuple[str, Literal["=", "==", "!=", "<", "<=", ">", ">=", "in", "not in"], JsonValue]


def _accept_one_list(conditions: Any) -> Any:
    conditions = to_jsonable_python(conditions)  # dates and sets travel as JSON
    match conditions:
        case [[str(), *_], *_]:
            return [conditions]
        case [str(), *_]:
            raise ValueError('expected a list of conditions, such as [("lang", "=", "en")]')
    return conditions


def _check_the_values(groups: list[list[Condition]]) -> list[list[Condition]]:
    for column, operator, value in (condition for group in groups for condition in group):
        if operator.endswith("in") != isinstance(value, list) or value is None:
            wanted = "a list" if operator.endswith("in") else "one value, and not None"
            raise ValueError(f"{column} {operator} takes {wanted}")
        if isinstance(value, list):
            value.sort(key=repr)  # a set has another order in each process
    return groups


Conditions = Annotated[
    list[Annotated[list[Condition], Field(min_length=1)]],
    BeforeValidator(_accept_one_list),
    AfterValidator(_check_the_values),
]
"""A row must meet all conditions of one of the groups."""


class Selection(Settings):
    """None of these changes the answer to a request, so a plan compares them apart from the rest."""

    filters: Steers[Conditions | None] = None
    """Conditions that a row must meet. See docs/cost.md#answer-only-what-you-need."""
    keep_columns: Steers[list[str] | None] = None
    """The input columns to write to the output. By default, all."""
    limit: Steers[PositiveInt | None] = None
    """Make the job a trial of the first rows, up to this many. See docs/cost.md#try-first."""
    sample: Steers[Annotated[float, Field(gt=0, le=1)] | None] = None
    """Make the job a trial of this share of each partition, such as 0.01."""
    chunk: Steers[ChunkConfig | None] = None
    """A row for each piece of ``input_column``. A change needs ``overwrite``, and reuses the answers to equal
    pieces. See docs/workloads/chunks.md."""
    explode: Steers[bool] = False
    """Write a row for each sample, or each item of a list answer. Changing it keeps the answers. See
    docs/workloads/chunks.md#explode."""

    @field_validator("filters", mode="before")
    @classmethod
    def _take_none_for_empty(cls, filters: Any) -> Any:
        return filters or None

    @property
    def selection(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(Selection.model_fields), exclude_defaults=True)

    @property
    def is_a_trial(self) -> bool:
        return self.limit is not None or self.sample is not None

    @property
    def leaves_out_rows(self) -> bool:
        return self.is_a_trial or self.filters is not None
