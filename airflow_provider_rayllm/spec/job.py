"""The one spec behind the operator's arguments and the YAML file of ``rayllm run``."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, PositiveFloat, PositiveInt, Tag, field_validator, model_validator

from airflow_provider_rayllm.spec.base import Answers, Steers, path_text
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.spec.inputs import DateRange, InputOptions
from airflow_provider_rayllm.spec.selection import Selection
from airflow_provider_rayllm.spec.tables import OutputTable

Partitions = Annotated[
    Annotated[list[str], Field(min_length=1), Tag("list")] | Annotated[DateRange, Tag("range")],
    Discriminator(lambda value: "list" if isinstance(value, list | tuple) else "range"),
]


class JobSpec(InferenceSpec, Selection):
    """Inference over files."""

    input_path: Steers[str | list[str]] = Field(min_length=1)
    """A file, folder or glob, or a list of them, on a disk or in a bucket; or a Delta or Iceberg table. Files
    are recognized by their content, so moving the input keeps the answers. See docs/input.md."""
    output_path: Steers[str] = Field(min_length=1)
    """The folder for the answers and their checkpoints. See docs/output.md."""
    input_options: Answers[InputOptions] = Field(default_factory=InputOptions)
    """How to read the input, where detection is not enough."""
    output_format: Answers[Literal["parquet", "jsonl", "openai"]] = "parquet"
    """The format of the output files. ``openai`` is OpenAI's batch result format."""
    output_table: Steers[OutputTable | None] = None
    """A table to which each finished partition is also committed."""
    partitions: Steers[Partitions | None] = None
    """The partitions to answer, such as ``["dt=2026-12-01"]``, or a range of dates. By default, all."""
    partition_order: Steers[Literal["ascending", "descending"]] = "ascending"
    """The order in which partitions are answered and published."""
    overwrite: Steers[bool] = False
    """Replace answers although the requests have changed, or their input is gone. See docs/reruns.md."""
    keep_replaced_days: Steers[float] = Field(7, ge=0)
    """How long answers that have left the output still count for reuse. With 0 they are deleted as soon as
    their replacement is complete."""
    reuse_from: Steers[str | list[str] | None] = None
    """Earlier outputs, whose answers are copied for equal requests. See docs/cost.md#daily-snapshots."""
    missing_input: Steers[Literal["stale", "keep", "drop"]] = "stale"
    """What becomes of the answers to a file that is gone, and whose rows turn up nowhere. They stay in the
    output with ``keep``, and leave it with ``drop``. With ``stale`` the run is refused."""
    max_failed_rows: Steers[int | float | None] = None
    """How many error rows a partition may have and still succeed: a count, or a share such as 0.05. By
    default 1%, rounded up, but never all of its rows."""
    max_shard_retries: Steers[int] = Field(2, ge=0)
    """How often a shard is tried again when the store refuses to read or publish it."""
    rows_per_shard: Steers[PositiveInt] = 20_000
    """The most rows in a shard, and so in one output file."""
    gpu_hour_price: Steers[PositiveFloat | None] = None
    """The price of one GPU-hour, for the cost in the report and in a trial's projection."""
    max_gpu_hours: Steers[PositiveFloat | None] = None
    """Stop after this many GPU-hours, counted over all tries of a task. Raise it to resume."""

    @field_validator("input_path", "output_path", "reuse_from", mode="before")
    @classmethod
    def _accept_path_objects(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [cls._accept_path_objects(item) for item in value]
        return path_text(value)

    @field_validator("partitions", mode="before")
    @classmethod
    def _accept_one_partition(cls, value: Any) -> Any:
        return (None if value == "all" else [value]) if isinstance(value, str) else value

    @field_validator("max_failed_rows", mode="before")
    @classmethod
    def _count_or_share(cls, value: Any) -> int | float:
        if isinstance(value, str):
            value = int(value) if value.strip().isdigit() else float(value)
        is_count = isinstance(value, int) and value >= 0
        if not (is_count or (isinstance(value, float) and 0 <= value <= 1)):
            raise ValueError("expected a count such as 10, or a share from 0.0 to 1.0")
        return int(value) if is_count else float(value)

    @model_validator(mode="after")
    def _check_the_output(self) -> Self:
        if self.output_table and self.output_format != "parquet":
            raise ValueError("output_table is filled from Parquet output. Remove output_format.")
        if self.output_format == "openai" and self.typed_output:
            raise ValueError("OpenAI's result format has no place for typed_output. Write Parquet.")
        if self.output_format == "openai" and self.keep_columns is not None:
            raise ValueError("OpenAI's result format holds no input columns. Remove keep_columns.")
        return self

    def as_stored(self) -> dict[str, Any]:
        """Without code, or anything that brings code. A retry gets those from whoever submits it."""
        return self.model_dump(mode="json", exclude={"runtime_env": True, "row_function": {"files"}})

    @property
    def writes_whole_replies(self) -> bool:
        return self.output_format == "openai"

    @property
    def input_paths(self) -> list[str]:
        return [self.input_path] if isinstance(self.input_path, str) else self.input_path

    @property
    def reuse_paths(self) -> list[str]:
        paths = self.reuse_from if isinstance(self.reuse_from, list) else [self.reuse_from]
        return [path for path in paths if path]
