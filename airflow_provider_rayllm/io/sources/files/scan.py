"""What one pass over a file learns. The plan stores it, so that workers need not guess again."""

from typing import Any, Literal, NamedTuple

import pyarrow as pa
from pydantic import BaseModel, Field


class Dialect(BaseModel):
    """How a file is read."""

    format: Literal["parquet", "jsonl", "json", "csv", "text", "arrow"]
    compression: str | None = None
    encoding: str = "utf-8"
    columns: list[str] = Field(default_factory=list)
    openai_batch: bool = False
    int96_unit: str = "ns"
    """The unit for the timestamps of Spark and Impala."""
    index: tuple[str, int, int] | None = None
    """The name, start and step of an index that pandas has stored as a range. ``columns`` lacks it."""

    delimiter: str | None = None
    """None in a CSV file of one column, where each line is one cell."""
    quoted: bool = True
    space_after_delimiter: bool = False
    header_line: int = 1
    """0 if there is none."""
    escape: str | None = None
    null_values: list[str] | None = None

    def stored(self) -> dict[str, Any]:
        """Without the later fields, for a file that has no use for them."""
        return self.model_dump(exclude={name for name in ("index", "null_values") if not getattr(self, name)})


class Columns(NamedTuple):
    schema: pa.Schema
    from_json: bool = False
    unreadable: str | None = None
    """Why the first record cannot be read, which explains a file without columns."""


class TextRecord(NamedTuple):
    """Exactly one of ``fields`` and ``error`` is set."""

    offset: int
    size: int
    line: int
    fields: dict[str, Any] | None
    error: str | None = None
    values: int = 0
    """About how many values a JSON record holds. Each takes far more memory than its text."""
