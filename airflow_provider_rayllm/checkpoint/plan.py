"""The frozen list of a partition's shards."""

import base64
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, Field

from airflow_provider_rayllm.checkpoint.documents import Progress, Totals
from airflow_provider_rayllm.checkpoint.envelope import GATED_FORMAT, Document, digest, seal
from airflow_provider_rayllm.checkpoint.explosion import Explosion
from airflow_provider_rayllm.checkpoint.layout import Layout, part_name
from airflow_provider_rayllm.checkpoint.pieces import PIECE_COLUMNS, with_piece_columns
from airflow_provider_rayllm.io.columns import find_column, with_partition_columns
from airflow_provider_rayllm.io.sinks import SINKS
from airflow_provider_rayllm.io.sinks.contract import Sink
from airflow_provider_rayllm.spec.selection import Selection
from airflow_provider_rayllm.spec.stored import StoredJob
from airflow_provider_rayllm.spec.tables import Snapshot

# Plans are made on threads, and older pydantic fails if several are the first to use a deferred model.
Selection.model_rebuild()

PROMPT_RULES = 2
"""Stored with the answers. Those under lower rules were made for other prompts, and are never reused."""
COLUMNS = "output_columns"
"""Among the settings of such a job, a list with those of each step."""
VALUE_RULES = 2
"""Under lower rules, some filters took other rows, and some placeholders gave other text."""


class Split(BaseModel, extra="allow"):
    """Consecutive rows of a file. Any other field is for its source alone."""

    first_row: int
    rows: int


class Shard(BaseModel):
    number: int
    key: str
    """Names the settings and the rows. Chunks and markers under any other key are ignored."""
    slice: Split
    selected: int | None = None
    """How many of the split's rows the job takes, if it leaves some out."""
    pieces: str | None = None
    """With ``chunk``, its rows as `pack` gives them. Several shards may then share a split."""
    max_tokens: int | None = None
    """A retry redoes its cut-off answers with this limit."""
    is_mostly_reused: bool = False
    """Its other rows are sent in the input's order, since any other would take the prompts of all."""

    @property
    def rows(self) -> int:
        return self.slice.rows if self.selected is None else self.selected

    def key_of(self, step: int) -> str:
        """Names one step's chunks and requests."""
        return f"{self.key}-{step}" if step else self.key

    def cut_off_key(self, step: int) -> str:
        """Of the chunks with the answers that are redone, which stay if the longer ones fail."""
        return f"cut-{self.key_of(step)}"


class PlannedFile(BaseModel):
    name: str
    path: str
    version: str
    fingerprint: str
    size: int
    dialect: dict[str, Any]
    """For its source alone."""
    shards: list[Shard]
    rows_skipped: int = 0
    rows_untried: int = 0
    """They pass the filters, and a trial leaves them for the full run."""
    lacks_shards: bool = False
    """It left the input before all of it was answered, and only its published shards were kept."""
    is_gone: bool = False
    """An earlier run has found it missing, and kept its answers."""
    prompt_rules: int = 1
    """The rules by which its first rows became prompts."""
    value_rules: int = 1

    @property
    def is_reusable(self) -> bool:
        return self.prompt_rules >= PROMPT_RULES

    @property
    def is_a_bundle(self) -> bool:
        """It lies beside the checkpoint, and holds the rows of many documents."""
        return "bundle_of" in self.dialect


class SetAside(BaseModel):
    """Answers that have left the output, without their input. They count for reuse."""

    key: str
    settings: dict[str, Any]
    adapters: dict[str, str]
    answer_schema: str
    replaced_at: float
    lent_to: dict[str, str] = Field(default_factory=dict)
    """Other partitions that were given these answers, each with the attempt that held it before.

    The answers then count only if a kill has kept one of those from being claimed.
    """

    def has_expired(self, days: float) -> bool:
        return time.time() >= self.replaced_at + days * 86_400


@dataclass(frozen=True)
class PlannedStep:
    schema: pa.Schema
    """Its answer columns."""
    uses: dict[str, int]
    """The answer columns of earlier steps that it is made from, each with its step's number."""

    @property
    def name(self) -> str:
        return str(self.schema.names[0])


class Plan(Document):
    """Only dates in it are edited: a late file or a replacement makes a new plan, which the state names."""

    settings: dict[str, Any]
    """What changes answers."""
    spec: StoredJob
    """The whole job, so that a retry needs only the output path."""
    origin: dict[str, str] = Field(default_factory=dict)
    adapters: dict[str, str] = Field(default_factory=dict)
    """What ``lora_config.root`` held. A new adapter there changes no answer, but a changed one does."""
    partition_values: dict[str, str | None]
    input_schema: str
    answer_schema: str
    named_columns: list[str] = Field(default_factory=list)
    """Those that a row function's code mentions. The report shows a row by one of them."""
    columns: dict[str, dict[str, int]] = Field(default_factory=dict)
    """Each of ``output_columns``, with its `PlannedStep.uses`."""
    files: list[PlannedFile]
    retired: list[str] = Field(default_factory=list)
    """Output files that earlier plans had and this one has not."""
    set_aside: list[SetAside] = Field(default_factory=list)
    spare: str | None = None
    """Only in plans of release 7d99990: the key of chunks that it set aside, with this plan's settings."""
    moved_to: list[str] = Field(default_factory=list)
    """The output folders that get this partition's rows. It is emptied once those are complete."""
    looked_up: str | None = None
    """A mark of the outputs under ``reuse_from``, as they were when the rows were looked up there."""
    snapshot: Snapshot | None = None
    """Of an input table."""
    accepted_failures: int = 0
    """What a retry allowed. The job's next run has a lower limit, and would withdraw ``_SUCCESS``."""
    contexts: list[str] = Field(default_factory=list)
    """`Job.contexts`, as they were when the pieces were cut."""
    explosion: Explosion | None = None

    def sealed(self) -> bytes:
        if self.contexts or self.explosion:
            return seal(self.model_dump_json().encode(), GATED_FORMAT)
        return super().sealed()

    @property
    def selection(self) -> Selection:
        return self.spec.selection

    @property
    def steps(self) -> list[PlannedStep]:
        fields, uses = list(decode_schema(self.answer_schema)), list(self.columns.values()) or [{}]
        starts = [at for at, field in enumerate(fields) if field.name in self.columns or not at]
        spans = zip(itertools.pairwise([*starts, len(fields)]), uses, strict=True)
        return [PlannedStep(pa.schema(fields[start:end]), used) for (start, end), used in spans]

    @property
    def answer_names(self) -> list[str]:
        return list(self.columns) or [self.spec.output_column]

    def step_of(self, column: str) -> int:
        """The one that writes a column, or a field such as ``response.total``. Else the first."""
        steps = enumerate(self.steps if self.columns and column else ())
        return next((at for at, one in steps if find_column(column.partition(".")[0], one.schema.names)), 0)

    def settings_of(self, step: int) -> dict[str, Any]:
        """As it would have them in a job of its own."""
        shared = dict(self.settings)
        own: dict[str, Any] = shared.pop(COLUMNS, [{}])[step]
        return shared | own

    def has_the_settings_of(self, made: SetAside) -> bool:
        """In one of its steps."""
        return made.settings in self.settings.get(COLUMNS, [self.settings])

    def totals(self, of_steps: Mapping[str, Totals]) -> Totals:
        """Of a shard."""
        return Totals.side_by_side(of_steps) if self.columns else of_steps[self.spec.output_column]

    @property
    def sink(self) -> Sink:
        return SINKS[self.spec.output_format]

    @property
    def input_columns(self) -> list[str]:
        return list(dict.fromkeys([*decode_schema(self.input_schema).names, *self.partition_values]))

    @property
    def known_columns(self) -> pa.Schema:
        """What a filter or a template can name: the input's columns and the partition's keys."""
        inputs = with_partition_columns(decode_schema(self.input_schema), self.partition_values, "")
        return with_piece_columns(inputs, self.spec.input_column) if self.contexts else inputs

    @property
    def places(self) -> list[str]:
        """The columns that only say where a row is: in which partition, and where in its text."""
        return [*self.partition_values, *(PIECE_COLUMNS.names if self.contexts else ())]

    @property
    def written_answers(self) -> pa.Schema:
        """The answer columns as the output's files have them."""
        answers = decode_schema(self.answer_schema)
        return self.explosion.written(answers) if self.explosion else answers

    def written_columns(self, layout: Layout) -> pa.Schema:
        """Those that the output's files have before the answers."""
        kept = self.kept_columns(layout)
        return with_piece_columns(kept, self.spec.input_column) if self.contexts else kept

    def kept_columns(self, layout: Layout) -> pa.Schema:
        """What is read of the input, to be written."""
        inputs, kept = decode_schema(self.input_schema), self.selection.keep_columns
        if kept is not None:
            # An input without rows may lack them. For any other, planning has checked that they exist.
            names = {find_column(name, inputs.names) for name in [*kept, *self.partition_values]}
            inputs = pa.schema([field for field in inputs if field.name in names])
        return with_partition_columns(inputs, self.partition_values, layout.folder)

    def bare(self) -> "Plan":
        """Without what grows with the input or the prompt."""
        spec = StoredJob(**self.spec.model_dump(include={*StoredJob.model_fields, *Selection.model_fields}))
        spec.input_path = []
        lists = ("files", "retired", "set_aside")
        return self.model_copy(update={"spec": spec, "settings": {}} | {name: [] for name in lists})

    def progress_at_the_start(self) -> Progress:
        return Progress(
            rows_total=self.rows,
            rows_skipped=sum(file.rows_skipped for file in self.files),
            rows_untried=sum(file.rows_untried for file in self.files),
            is_a_trial=self.selection.is_a_trial,
            shards_total=sum(len(file.shards) for file in self.files),
        )

    @property
    def fingerprint(self) -> str:
        return digest(self.settings)

    @property
    def rows(self) -> int:
        return sum(shard.rows for _, shard in self.shards())

    def shards(self) -> Iterator[tuple[PlannedFile, Shard]]:
        return ((file, shard) for file in self.files for shard in file.shards)

    def step_keys(self) -> set[str]:
        steps = range(len(self.columns) or 1)
        return {shard.key_of(step) for _, shard in self.shards() for step in steps}

    def files_without(self, others: list[PlannedFile]) -> list[PlannedFile]:
        """Each with the shards that the others lack."""
        shard_keys = {shard.key for file in others for shard in file.shards}
        return [
            file.model_copy(update={"shards": shards})
            for file in self.files
            if (shards := [shard for shard in file.shards if shard.key not in shard_keys])
        ]

    def part_name(self, shard: Shard) -> str:
        return part_name(shard.number, self.sink.extension)

    @property
    def empty_part(self) -> str | None:
        """Input without rows gets a file that holds the schema."""
        is_empty = self.files and not (self.rows or self.selection.is_a_trial)
        return part_name(0, self.sink.extension) if is_empty else None

    def part_names(self) -> set[str]:
        return {self.empty_part} if self.empty_part else {self.part_name(shard) for _, shard in self.shards()}


def allowed_failures(max_failed_rows: float | None, rows: int) -> int:
    if max_failed_rows is None:
        # A stray bad row should not fail a small partition, and a wrong setting must not pass for a success.
        return min(math.ceil(rows / 100), max(rows - 1, 0))
    if isinstance(max_failed_rows, int):
        return max_failed_rows
    return math.floor(round(max_failed_rows * rows, 6))


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
