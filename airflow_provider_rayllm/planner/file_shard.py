"""One shard of a plan, and the rows that it stands for. Planning and workers read them by this one way."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from airflow_provider_rayllm.checkpoint.answer_store import AnswerStore, ShardAnswers, weight_of
from airflow_provider_rayllm.checkpoint.earlier import Earlier
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.pieces import unpack
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, Shard, decode_schema
from airflow_provider_rayllm.errors import InputError, NotAskedError
from airflow_provider_rayllm.io.sources.contract import source_of
from airflow_provider_rayllm.io.sources.filters import Filters
from airflow_provider_rayllm.io.sources.locations import folder_above, without_globs
from airflow_provider_rayllm.io.storage.router import in_batches
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.inputs import require_unchanged
from airflow_provider_rayllm.planner.shard_rows import ShardRows, passing_rows, rows_in_pieces
from airflow_provider_rayllm.planner.value_rules import why_outdated
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.columns import with_earlier_columns
from airflow_provider_rayllm.tasks.gate import Gate
from airflow_provider_rayllm.tasks.prompt import PromptBuilder


@dataclass(frozen=True)
class FileShard:
    """All that a worker needs to answer and publish one shard."""

    layout: Layout
    plan: Plan
    """Without its files, as ``file`` is without its shards: these travel with every lease."""
    file: PlannedFile
    planned: Shard
    input_folder: str
    """Where a relative name of an image starts."""
    attempt: str = ""
    is_staged: bool = False
    steps: tuple[int, ...] = (0,)
    """Those that are asked in this pass over its rows."""
    turn: int = 0
    """Tells its passes apart, if it takes several."""
    is_the_last_pass: bool = True
    embedding_sizes: Mapping[int, int | None] = field(default_factory=dict)
    """By step, as the engines of other passes have told."""

    @property
    def key(self) -> str:
        return f"{self.planned.key}/{self.turn}" if self.turn else self.planned.key

    @property
    def lasting_name(self) -> str:
        """Of its file, for seeds. That of a bundle would be another for each copy of the input."""
        name = self.planned.number if self.file.is_a_bundle else self.file.name
        return f"{json.dumps(self.plan.partition_values, sort_keys=True)}/{name}"

    def store(self, storage: Store) -> AnswerStore:
        return AnswerStore(storage, self.layout, self.plan)

    def answers(self, storage: Store) -> ShardAnswers:
        return self.store(storage).of(self.planned)

    def read_for(self, storage: Store, steps: Sequence[Step], stored: ShardAnswers) -> list[ShardRows]:
        """The rows as each of this pass's steps sees them. ``steps`` are all of the job's."""
        if not self.plan.columns:
            return [self.read(storage, steps[0])]
        plan, planned, answers = self.plan, self.plan.steps, decode_schema(self.plan.answer_schema)
        views, also = list[tuple[int, PromptBuilder, Gate]](), list[str]()
        for number in self.steps:
            step, uses = steps[number], list(planned[number].uses)
            known = with_earlier_columns(plan.known_columns, answers, uses)
            available = step.columns_for_requests(known.names, plan.places)
            builder = PromptBuilder(step, planned[number].schema.names, available, self.input_folder)
            views.append((number, builder, gate := Gate(step, known, uses)))
            also += gate.of_the_input([*builder.columns, *gate.columns])
        shared, found = self.read(storage, steps[0], also), []
        for number, builder, gate in views:
            rows, is_open = (
                replace(shared, step=number, builder=builder),
                not (steps[number].conditions or planned[number].uses),
            )
            found.append(rows if is_open else _through(gate, rows, stored.earlier(number)))
        return found

    def read(self, storage: Store, step: Step, also: Sequence[str] = ()) -> ShardRows:
        """The cells are those that requests are made from, and those of ``also``."""
        plan, file, split, chosen = self.plan, self.file, self.planned.slice, self.plan.selection
        if why := why_outdated(file, plan, step):  # its stored answers are to other rows or prompts
            raise InputError(f"{why}.", code="input_changed")
        known = plan.known_columns
        available = step.columns_for_requests(known.names, plan.places)
        builder = PromptBuilder(step, decode_schema(plan.answer_schema).names, available, self.input_folder)
        filters, schema = Filters(chosen.filters or [], known), plan.kept_columns(self.layout)
        to_cut = [plan.spec.input_column] if chosen.chunk else []
        columns = list(dict.fromkeys([*builder.columns, *also, *filters.columns, *to_cut]))
        try:
            records = source_of(storage, file.dialect).read(
                file.path, file.dialect, split.model_dump(), schema, columns, plan.partition_values
            )
        finally:  # afterwards, so that a change during the read counts too, and explains a failed read
            require_unchanged(storage, file)
        if self.planned.pieces is not None:  # planning has chosen them
            pieces = unpack(self.planned.pieces)
            return rows_in_pieces(records, split.first_row, builder, pieces, plan.spec.input_column, known)
        rows = passing_rows(records, split.first_row, builder, filters)
        numbers: Sequence[int] = range(rows.passing)
        if (share := chosen.sample) and not chosen.chunk:
            numbers = [at for at in numbers if rows.is_sampled(at, share)]
        if len(numbers) < (self.planned.selected or 0):
            raise InputError(f"{file.path} gives other rows than when it was planned.", code="input_changed")
        return rows.only(numbers[: self.planned.selected])


def _through(gate: Gate, rows: ShardRows, earlier: list[Earlier | None]) -> ShardRows:
    cells, errors, skipped, waiting = list(rows.cells), dict(rows.errors), set(rows.skipped), set[int]()
    for row, one in enumerate(earlier):
        if one is None:
            waiting.add(row)
        elif row not in errors:
            cells[row] = gate.cells(cells[row], one)
            if row in skipped or isinstance(refusal := gate.refusal(cells[row], one), NotAskedError):
                skipped.add(row)
            elif refusal:
                errors[row] = str(refusal)
    return replace(rows, cells=cells, errors=errors, skipped=skipped, waiting=waiting)


def shards_of(
    plan: Plan, layout: Layout, files: Iterable[PlannedFile], attempt: str = "", is_staged: bool = False
) -> Iterator[FileShard]:
    inputs, bare_plan = without_globs(plan.spec.input_paths), plan.bare()
    for file in files:
        bare_file, folder = file.model_copy(update={"shards": []}), folder_above(file.path, inputs)
        folder = "" if file.is_a_bundle else folder  # its rows go by their files' content
        for shard in file.shards:
            yield FileShard(layout, bare_plan, bare_file, shard, folder, attempt, is_staged)


def a_few_at_a_time(shards: Iterable[FileShard]) -> Iterator[list[FileShard]]:
    return in_batches(shards, lambda shard: weight_of(shard.file, shard.planned), 1)
