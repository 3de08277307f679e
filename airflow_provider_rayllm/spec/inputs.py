"""Which input is read, and how."""

from datetime import date, datetime
from typing import Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from airflow_provider_rayllm.spec.base import Answers, Settings, Steers
from airflow_provider_rayllm.spec.tables import Catalog

_Rows = Literal["parquet", "jsonl", "json", "csv", "tsv", "text", "arrow", "delta", "iceberg"]
_WholeFiles = Literal["documents", "pages", "files"]


class InputOptions(Settings):
    """What the input leaves ambiguous. The format, encoding, delimiter and header are detected by default."""

    format: Answers[Literal[_Rows, _WholeFiles] | None] = None
    """The input's format. ``text`` makes a row of each line, ``documents`` and ``files`` of each file, and
    ``pages`` of each page. See docs/workloads/documents.md."""
    encoding: Answers[str | None] = None
    """Python's name for the encoding of text files, such as ``cp1250``."""
    delimiter: Answers[str | None] = Field(None, min_length=1, max_length=1)
    """The character between the cells of a CSV file."""
    header_line: Answers[PositiveInt | None] = None
    """The line that holds a CSV file's header, counted from 1."""
    columns: Answers[list[str] | None] = Field(None, min_length=1)
    """The column names for a CSV file that has no header, or the one name for a text file's lines."""
    escape: Answers[str | None] = Field(None, min_length=1, max_length=1)
    """The character that takes away the meaning of a quote, a delimiter or a line end after it."""
    null_values: Answers[list[str] | None] = None
    r"""The cells of a CSV file that stand for null, such as ``\N`` or ``NULL``. By default, all are text."""
    version: Steers[NonNegativeInt | None] = None
    """The version of a Delta table, or the snapshot id of an Iceberg table. By default, the newest."""
    catalog: Steers[Catalog | None] = None
    """An Iceberg catalog's name, or the arguments of pyiceberg's ``load_catalog``. ``input_path`` is then the
    name of a table in it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.columns and len(set(self.columns)) < len(self.columns):
            raise ValueError("columns has a name twice")
        if self.format == "text" and (
            self.delimiter or self.header_line or self.escape or self.null_values or (self.columns or [])[1:]
        ):
            raise ValueError("format 'text' takes each line as it is, and at most one name in columns")
        if self.reads_whole_files and (others := self.changed_fields().keys() - {"format", "encoding"}):
            raise ValueError(f"format {self.format!r} takes whole files, and no {min(others)}")
        if self.escape and self.escape in f'"\r\n{self.delimiter or ",;|"}':
            raise ValueError("escape is the character before a quote or a delimiter, usually a backslash")
        if self.catalog and self.format not in (None, "iceberg"):
            raise ValueError("catalog is for Iceberg tables")
        return self

    @property
    def reads_whole_files(self) -> bool:
        return self.format in get_args(_WholeFiles)


class DateRange(Settings):
    """The partitions whose date lies from ``start`` to ``end``, both included."""

    start: date | None = None
    """The first date. By default, there is no lower bound."""
    end: date | None = None
    """The last date. By default, there is no upper bound."""
    key: str | None = None
    """The partition key that holds the date. By default, the first whose value is a date."""

    @field_validator("start", "end", mode="before")
    @classmethod
    def _drop_the_time(cls, value: Any) -> Any:
        return value.date() if isinstance(value, datetime) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.start and self.end and self.start > self.end:
            raise ValueError(f"start ({self.start}) is after end ({self.end})")
        return self
