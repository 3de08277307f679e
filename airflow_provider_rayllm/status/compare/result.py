"""A comparison, as ``rayllm compare --json`` prints it."""

from typing import Any

from pydantic import BaseModel, Field

from airflow_provider_rayllm.status.compare.accuracy import Accuracy


class Side(BaseModel):
    output: str
    column: str
    rows: int
    rows_failed: int
    prompt_tokens: int
    generated_tokens: int
    compared_prompt_tokens: int
    """Of the rows that both sides have, so that a trial can be held against a full run."""
    compared_generated_tokens: int
    compared_cost: float | None = None
    """Of those tokens, at an endpoint's ``token_prices``."""
    gpu_hours: float | None = None
    cost: float | None = None
    """Of every attempt on the output, as in its report."""


class LabelChange(BaseModel):
    a: str
    b: str
    rows: int


class Answer(BaseModel):
    answer: str | None
    error: str | None


class ChangedRow(BaseModel):
    input: dict[str, str | None]
    a: Answer
    b: Answer


class Setting(BaseModel):
    """``None`` stands for the default."""

    a: Any
    b: Any


class Comparison(BaseModel):
    rows_compared: int
    rows_changed: int
    only_in_a: int
    only_in_b: int
    agreement: float | None
    matched_by: list[str]
    """Columns, or none for the stored keys of the requests."""
    tolerance: float
    a: Side
    b: Side
    accuracy: Accuracy | None = None
    label_changes: list[LabelChange] = Field(default_factory=list)
    """The most frequent first. There are none unless the answers are labels."""
    changed_rows: list[ChangedRow] = Field(default_factory=list)
    """A few, with each change of label before a second row of any."""
    settings: dict[str, Setting] = Field(default_factory=dict)
    """Those that differ."""
    warnings: list[str] = Field(default_factory=list)
