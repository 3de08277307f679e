"""``chunk``: a row for each piece of a long text."""

from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from airflow_provider_rayllm.spec.base import Settings


class ChunkConfig(Settings):
    """The size of the pieces of ``chunk``."""

    tokens: PositiveInt | None = None
    """The most tokens in a piece. By default, what the model's context holds beside the prompt and the
    answer."""
    overlap: NonNegativeInt = 0
    """The most tokens that a piece repeats of the one before."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tokens and self.overlap >= self.tokens:
            raise ValueError(f"overlap ({self.overlap}) must be below tokens ({self.tokens})")
        return self
