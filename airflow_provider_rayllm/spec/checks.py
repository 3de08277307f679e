"""What a partition's answers must meet before they are published."""

from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from airflow_provider_rayllm.spec.base import Effect, PathText, Settings
from airflow_provider_rayllm.spec.selection import Conditions

_Share = Annotated[float, Field(ge=0, le=1)]


class _Check(Settings):
    effect_of_all: ClassVar[Effect] = Effect.STEERS_THE_RUN

    name: str | None = Field(None, min_length=1, max_length=80)
    """Its name in the summary and the metrics. By default, its type."""
    severity: Literal["error", "warn"] = "error"
    """With ``warn``, a miss is a warning, and the partition is published."""

    def model_post_init(self, context: Any) -> None:
        self.model_fields_set.add("type")  # Airflow renders a check as a mapping of what is set


class ShareCheck(_Check):
    """The share of a partition's rows that meet a condition."""

    type: Literal["share"] = "share"
    """Selects this check in a mapping."""
    where: Conditions
    """The condition, written as for ``filters``, on the output's columns."""
    at_least: _Share | None = None
    """The lowest share that passes."""
    at_most: _Share | None = None
    """The highest share that passes."""

    @property
    def named_columns(self) -> list[str | None]:
        return [name for group in self.where or () for name, _, _ in group]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.where:
            raise ValueError('where needs a condition, such as [("response", "!=", "")]')
        if self.at_least is None and self.at_most is None:
            raise ValueError("give at_least or at_most, as a share such as 0.98")
        if self.at_most is not None and (self.at_least or 0) > self.at_most:
            raise ValueError(f"at_least ({self.at_least}) is above at_most ({self.at_most})")
        return self


class AccuracyCheck(_Check):
    """The share of right answers, among the rows that have a label."""

    type: Literal["accuracy"] = "accuracy"
    """Selects this check in a mapping."""
    against: str = Field(min_length=1)
    """The column of labels."""
    at_least: _Share
    """The lowest share that passes."""
    column: str | None = Field(None, min_length=1)
    """The column or field to hold against the labels. By default, the answer."""

    @property
    def named_columns(self) -> list[str | None]:
        return [self.column, self.against]


class DriftCheck(_Check):
    """The Jensen-Shannon distance from another output, from 0 to 1."""

    type: Literal["drift"] = "drift"
    """Selects this check in a mapping."""
    against: PathText = Field(min_length=1)
    """The other output, or one of its partitions."""
    at_most: _Share
    """The highest distance that passes."""
    column: str | None = Field(None, min_length=1)
    """The column or field to compare. By default, the answer."""

    @property
    def named_columns(self) -> list[str | None]:
        return [self.column]


def _type_of(check: Any) -> Any:
    return check.get("type") if isinstance(check, dict) else getattr(check, "type", None)


Check = Annotated[
    Annotated[ShareCheck, Tag("share")]
    | Annotated[AccuracyCheck, Tag("accuracy")]
    | Annotated[DriftCheck, Tag("drift")],
    Discriminator(
        _type_of,
        custom_error_type="check_type",
        custom_error_message="expected a check, or a mapping whose type is share, accuracy or drift",
    ),
]


def _named(checks: list[Check]) -> list[Check]:
    """The second share without a name is ``share_2``."""
    seen, named = Counter[str](), list[Check]()
    for check in checks:
        seen[check.type] += check.name is None
        name = check.name or check.type + (f"_{seen[check.type]}" if seen[check.type] > 1 else "")
        if any(other.name == name for other in named):
            raise ValueError(f"two checks are named {name!r}. Give each a name of its own.")
        named.append(check.model_copy(update={"name": name}))
    return named


Checks = Annotated[list[Check], AfterValidator(_named)]
