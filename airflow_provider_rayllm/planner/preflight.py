"""Checks a run before any work. What shows only in a full scan or in the stored output is the planner's."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import State
from airflow_provider_rayllm.checkpoint.layout import Layout, is_part
from airflow_provider_rayllm.checkpoint.pieces import PIECE_COLUMNS
from airflow_provider_rayllm.checkpoint.plan import Plan, decode_schema
from airflow_provider_rayllm.errors import ConfigError, RayLLMError
from airflow_provider_rayllm.io.columns import find_column, fold, match_columns, with_partition_columns
from airflow_provider_rayllm.io.partitions import is_partition_folder
from airflow_provider_rayllm.io.sources.contract import InputPartition, source_at
from airflow_provider_rayllm.io.sources.documents.kinds import MAY_BE_DOCUMENTS
from airflow_provider_rayllm.io.sources.files.names import MAY_BE_PROMPTS, is_text, may_lack_a_header
from airflow_provider_rayllm.io.sources.filters import Filters, column_of
from airflow_provider_rayllm.io.storage.paths import join, normalize, parent_of
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.inputs import find_input
from airflow_provider_rayllm.planner.model import ResolvedModel, resolve_models
from airflow_provider_rayllm.planner.pieces.cutter import require_text
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.columns import about
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.status.partitions import read_partitions
from airflow_provider_rayllm.tasks.columns import (
    answer_schema,
    earlier_answers,
    needed_of_the_input,
    refuse_clashes,
    with_earlier_columns,
)
from airflow_provider_rayllm.tasks.placeholders import Placeholders

log = logging.getLogger(__name__)

# Below this size the peek sees every record, so a column that it lacks is not a late one.
_SEEN_WHOLE_BYTES = 2**18


@dataclass(frozen=True)
class CheckedRun:
    partitions: list[InputPartition]
    models: list[ResolvedModel]
    columns_look_right: bool
    """If not, another file or a later record may have the column. Planning reads them all, and decides."""


def check_run(storage: Store, job: Job, access: Access, task_run: str | None = None) -> CheckedRun:
    """Raises for a wrong path, column, model or setting. It takes a second, and writes nothing."""
    partitions = find_input(storage, job, task_run)
    if not job.source.is_a_trial:
        _refuse_unfinished_input(storage, partitions)
    if not job.sink.output_table:
        _refuse_hidden_folders(storage, normalize(job.sink.output_path), partitions)
    look_right = columns_look_right(storage, job, partitions)
    return CheckedRun(partitions, resolve_models(job.steps, job.pool, access), look_right)


def _refuse_hidden_folders(storage: Store, output: str, partitions: list[InputPartition]) -> None:
    """An output that already has such folders goes on, as its readers must be of the kind that sees them."""
    for steps in (join(output, one.name).rstrip("/").split("/") for one in partitions):
        folders = list(takewhile(is_partition_folder, reversed(steps)))
        if key := next((name.partition("=")[0] for name in folders if name[0] in "_."), None):
            text = f"pandas and pyarrow skip folders named {key}=..., and would find no rows in the output."
            with suppress(RayLLMError):  # the job may have rights to its own folder only
                stored = read_partitions(storage, "/".join(steps[: -len(folders)]))
                if any(f"/{key}=" in one.layout.folder for one in stored):
                    return log.warning("%s Give them ignore_prefixes=['_rayllm', '_SUCCESS', '.'].", text)
            raise ConfigError(
                f"{text} Rename the key to {key.lstrip('_.')}. Or give one partition's folder as input_path, "
                "with an output_path that lacks the key. Or set output_table, and read that."
            )


def _refuse_unfinished_input(storage: Store, partitions: list[InputPartition]) -> None:
    """This job's ``_SUCCESS`` would pass it on as the whole."""
    paths = (file.info.path for partition in partitions for file in partition.files)
    layouts = map(Layout, sorted({parent_of(path) for path in paths if is_part(path)}))
    for why in filter(None, map_calls(lambda layout: _why_unfinished(storage, layout), layouts)):
        raise ConfigError(f"{why} To try this job on those rows, make it a trial, with limit or sample=1.")


def _why_unfinished(storage: Store, layout: Layout) -> str | None:
    """``_SUCCESS`` decides. The state may tell of a replacement, which leaves the old output whole."""
    with suppress(RayLLMError):  # the job may have rights to the rows only
        if storage.stat(layout.success):
            return None
        state = State.load(storage, layout.state)
        if state and state.progress.is_a_trial:
            return (
                f"The input in {layout.folder} is the output of a trial, and so only a part of the rows. "
                "Run that job in full first."
            )
        if state or storage.list_folder(layout.checkpoints).files:
            return (
                f"The input in {layout.folder} has no _SUCCESS: the job that writes it has failed, was "
                "stopped or still runs, so rows may be missing. Wait for that job or retry it, or choose "
                "only finished partitions with partitions."
            )
    return None


def columns_look_right(storage: Store, job: Job, partitions: list[InputPartition]) -> bool:
    source = source_at(storage, job.source.input_paths, job.source.input_options)
    files = [(partition, file.info) for partition in partitions for file in partition.files]
    needed = needed_of_the_input(job.steps)
    for partition, file in files[:1]:
        try:
            if columns := source.peek_columns(file, job.source.input_options, needed):
                check_columns(job, columns, partition)
                return _has_the_checked_columns(
                    job, [*(job.source.keep_columns or columns), *partition.values]
                )
        except ConfigError:
            if is_text(file.path) and not job.source.input_options.format:  # far likelier a document
                raise
            # Our own file for an empty day has only the columns that were known that day.
            is_seen_whole = len(files) == 1 and file.size <= _SEEN_WHOLE_BYTES and not is_part(file.path)
            if is_seen_whole or job.source.input_options.reads_whole_files:
                raise
            return False
    return True


def _has_the_checked_columns(job: Job, written: list[str]) -> bool:
    """Only the plan knows enough to refuse a check."""
    known = [*written, *(name for step in job.steps for name in answer_schema(step).names)]
    known += PIECE_COLUMNS.names if job.source.chunk else []
    with suppress(ConfigError):
        for name in (name for check in job.sink.checks for name in check.named_columns if name):
            column_of(name, known)
        return True
    return False


def may_be_without_a_header(partition: InputPartition) -> bool:
    is_of_rows = not partition.snapshot and partition.root is None
    return is_of_rows and any(may_lack_a_header(file.name) for file in partition.files)


def require_columns(wanted: list[str], available: list[str], partition: InputPartition) -> None:
    try:
        match_columns(wanted, available)
    except ConfigError as error:
        if not may_be_without_a_header(partition):
            raise
        documents = f"{MAY_BE_DOCUMENTS} " if any(is_text(file.name) for file in partition.files) else ""
        raise ConfigError(
            f"{error}\n{documents}If the file has no header, name its columns in order, as in "
            'input_options={"columns": ["id", "question"]}. ' + MAY_BE_PROMPTS
        ) from None


def check_columns(job: Job, columns: list[str], partition: InputPartition) -> None:
    available = list(dict.fromkeys([*columns, *partition.values]))
    added = PIECE_COLUMNS.names if job.source.chunk else []
    for number, (step, uses) in enumerate(zip(job.steps, earlier_answers(job.steps), strict=True)):
        with about(step):
            known = list(
                dict.fromkeys([*available, *added, *uses, *(one.output_column for one in job.steps[:number])])
            )
            require_columns(Placeholders(step, known).columns, known, partition)
            for name, _, _ in (condition for group in step.conditions for condition in group):
                column_of(name, known)
    for name, _, _ in (condition for group in job.source.filters or () for condition in group):
        column_of(name, available)
    if not job.step.writes_whole_replies:
        kept = job.source.keep_columns
        written = available if kept is None else match_columns(kept, [*available, *added]).values()
        for step in job.steps:
            with about(step):
                refuse_clashes([*written, *added], answer_schema(step))
        for name in (name for name in available if fold(name) in added):
            if name in written or name in partition.values:
                raise ConfigError(
                    f"The input already has {name!r}, which chunk would add. Rename it, or leave it out with "
                    "keep_columns."
                )
    elif not {"custom_id", "id"} & set(available):
        raise ConfigError("output_format='openai' names each result by custom_id or id. Add such a column.")


def check_fields(job: Job, plan: Plan) -> None:
    inputs = with_partition_columns(decode_schema(plan.input_schema), plan.partition_values, "")
    if job.source.chunk:
        require_text(job.step.input_column, inputs)
    kept = [*(job.source.keep_columns or inputs.names), *plan.partition_values]
    if plan.explosion and find_column(index := plan.explosion.index, kept):
        raise ConfigError(
            f"The input already has {index!r}, which explode would add. Set output_column to another name "
            f"than {plan.explosion.answer!r}."
        )
    for step, known in columns_known_to_each_step(job, plan):
        with about(step):
            Placeholders(step, known.names).check_fields(known)
            Filters(step.conditions, known, "when")


def columns_known_to_each_step(job: Job, plan: Plan) -> Iterator[tuple[Step, pa.Schema]]:
    answers = decode_schema(plan.answer_schema)
    for step, planned in zip(job.steps, plan.steps, strict=True):
        yield step, with_earlier_columns(plan.known_columns, answers, planned.uses)
