"""The rows of ``rayllm preview``, read and turned into prompts by the code that a job uses."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.earlier import Earlier
from airflow_provider_rayllm.checkpoint.pieces import PIECE_COLUMNS, Piece, with_piece_columns
from airflow_provider_rayllm.client.cli.preview_columns import question_comes_first
from airflow_provider_rayllm.client.cli.preview_documents import FirstDocuments
from airflow_provider_rayllm.client.cli.preview_tokens import TokenCounter
from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.errors import ConfigError, RowError, describe
from airflow_provider_rayllm.io.columns import with_partition_columns
from airflow_provider_rayllm.io.sources.contract import InputPartition, Scan, source_at
from airflow_provider_rayllm.io.sources.filters import Filters
from airflow_provider_rayllm.io.sources.locations import input_folders
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.inputs import find_input, list_input
from airflow_provider_rayllm.planner.pieces.cutter import Cutter, require_text
from airflow_provider_rayllm.planner.preflight import require_columns
from airflow_provider_rayllm.planner.shard_rows import passing_rows, rows_in_pieces
from airflow_provider_rayllm.planner.warnings import describe_repeats, id_column
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.prompts import AudioConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.columns import (
    answer_schema,
    earlier_answers,
    needed_of_the_input,
    row_sampling_fields,
    stand_in,
    with_earlier_columns,
)
from airflow_provider_rayllm.tasks.contract import Row
from airflow_provider_rayllm.tasks.explode import explosion_of
from airflow_provider_rayllm.tasks.gate import Gate
from airflow_provider_rayllm.tasks.placeholders import Placeholders
from airflow_provider_rayllm.tasks.prompt import PromptBuilder, check_prompt, preview_text
from airflow_provider_rayllm.tasks.row_function.first_calls import first_calls
from airflow_provider_rayllm.tasks.tokenize import TOOLS_ARE_HIDDEN

_SLICE_ROWS = 500
_SAMPLE_ROWS = 20_000


@dataclass
class PreviewRow:
    path: str
    number: int
    """Counts the file's rows from 1."""
    values: dict[str, Any]
    request: Request | None = None
    run: Row | None = None
    """For a row function, until its first call is known, and for a recording."""
    prompt: str | None = None
    error: str | None = None
    tokens: int | None = None
    is_too_long: bool = False
    max_generated_tokens: int = 0
    is_sampled: bool = True
    is_skipped: bool = False
    """By its column's ``when``."""
    piece: Piece | None = None
    is_blank: bool = False


class Preview:
    def __init__(
        self,
        job: JobSpec,
        access: Access,
        number: int = 0,
        first: "Preview | None" = None,
        *,
        has_output: bool,
        rows_needed: int | None,
        rows_shown: int | None = None,
        cutter: Cutter | None = None,
    ) -> None:
        """Of the job's step ``number``. Files after the first ``rows_needed`` rows are not opened."""
        steps, storage = job.steps, Storage(access)
        step, uses = steps[number], earlier_answers(steps)[number]
        self.spec = spec = job.model_copy(update={**dict(Step.part_of(step)), "output_columns": None})
        self.column, self.is_first = step.output_column if job.output_columns else None, first is None
        check_prompt(spec)
        self.source = source_at(storage, spec.input_paths, spec.input_options)
        self._storage = storage
        self.audio = media if isinstance(media := spec.media_config, AudioConfig) else None
        self.counter: TokenCounter | None = None
        self.partitions = find_input(storage, spec.as_job()) if has_output else list_input(storage, spec)
        self.documents: FirstDocuments | None = first.documents if first else None
        if spec.input_options.reads_whole_files:
            self.documents = self.documents or FirstDocuments(
                storage, spec.input_options, self.partitions, rows_shown
            )
            self.partitions = self.documents.partitions
        self.scans: dict[str, Scan[Any]] = {}
        self._slices: list[tuple[InputPartition, str, dict[str, Any]]] = []
        self.rows_total = 0
        files = [(partition, file) for partition in self.partitions for file in partition.files]
        skips_rows, needed = spec.filters or spec.sample or step.conditions, needed_of_the_input(steps)
        for partition, file in files:
            if rows_needed is not None and not skips_rows and self.rows_total >= max(rows_needed, 1):
                break
            scan = first.scans.get(file.info.path) if first else None
            scan = scan or self.source.scan(file.info, spec.input_options, _SLICE_ROWS, needed)
            self.scans[file.info.path] = scan
            self._slices += [(partition, file.info.path, part) for part in scan.splits]
            self.rows_total += sum(split["rows"] for split in scan.splits)
        self._file_schema = self.source.schema(self.scans)
        keys = dict.fromkeys(key for partition in self.partitions for key in partition.values)
        self.schema = inputs = with_partition_columns(self._file_schema, keys, "")
        self._cutter, self._cut_column = cutter if job.chunk and inputs.names else None, steps[0].input_column
        if self._cutter:
            require_text(self._cut_column, inputs)
            self.schema = with_piece_columns(inputs, self._cut_column)
        self.explosion = None
        if job.explode:
            fields = (
                field for one in steps for field in answer_schema(one, row_sampling_fields(one, inputs))
            )
            self.explosion = explosion_of(steps, pa.schema(fields))
        self._warnings = list(filter(None, [question_comes_first(steps, number)]))
        if self.is_first and self.documents and self.documents.warning:
            self._warnings.append(self.documents.warning)
        answers = (field for one in steps[:number] for field in answer_schema(one))
        known = with_earlier_columns(self.schema, answers, uses)
        self._gate, self.waits_for = None, list(uses)
        self._earlier = Earlier({name: stand_in(name, known.field(name).type) for name in uses})
        if self.schema.names:
            require_columns(spec.needed_columns, known.names, self.partitions[0])
            placeholders, self._gate = Placeholders(spec, known.names), Gate(step, known, uses)
            placeholders.check_fields(known)
            self._warnings += placeholders.warnings()
        places = [*keys, *(PIECE_COLUMNS.names if self._cutter else ())]
        columns = spec.columns_for_requests(known.names, places) if self.schema.names else None
        self._builder = PromptBuilder(spec, input_columns=columns or None)
        self._sampler: PromptBuilder = first._sampler if first else self._builder
        self.has_conditions = bool(step.conditions and self._gate and not uses.keys() & self._gate.columns)
        """That can be told without an answer."""
        self._filters = Filters((inputs.names and spec.filters) or [], inputs)
        self._id_column = id_column(spec.output_format, self.schema.names) or ""
        self._ids: dict[str, dict[tuple[str, int], Any]] = {}
        """By partition, and then by the row's place."""
        self._has_tools = False

    def warnings(self) -> list[str]:
        """Those about rows cover the rows that were read so far."""
        repeats = (describe_repeats(self._id_column, name, ids.values()) for name, ids in self._ids.items())
        hides_tools = self._has_tools and self.counter and not self.counter.tokenizer.shows_tools()
        of_rows = [*sorted(self._builder.warnings), *filter(None, repeats)]
        texts = [*self._warnings, *of_rows, *([TOOLS_ARE_HIDDEN] if hides_tools else [])]
        return [f"{self.column}: {text}" if self.column else text for text in texts]

    def rows(self, limit: int | None) -> Iterator[PreviewRow]:
        """Those that the job would take."""
        passing = chain.from_iterable(self._read(*entry) for entry in self._slices)
        rows = islice(islice((row for row in passing if row.is_sampled), self.spec.limit), limit)
        if self.audio:
            return self._with_recordings(rows, self.audio)
        return self._with_first_calls(rows) if self.spec.row_function else rows

    def _with_recordings(self, rows: Iterator[PreviewRow], config: AudioConfig) -> Iterator[PreviewRow]:
        from airflow_provider_rayllm.io.media.recordings import RecordingLoader  # it needs aiohttp

        folders = input_folders(self.spec.input_paths, self._storage)
        loader = RecordingLoader(config, self._storage, folders, self.spec.timeouts)
        with asyncio.Runner() as runner:
            try:
                for row in rows:
                    if row.run and not self.waits_for:
                        try:
                            row.prompt = runner.run(loader.describe(row.run.cells[self.spec.input_column]))
                        except RowError as error:
                            row.error = str(error)
                    yield row
            finally:
                runner.run(loader.close())

    def _with_first_calls(self, rows: Iterator[PreviewRow]) -> Iterator[PreviewRow]:
        while batch := list(islice(rows, _SLICE_ROWS)):
            asking = [(row, row.run) for row in batch if row.run]
            save_tokenizer = self.counter.tokenizer.save if self.counter else None
            calls = asyncio.run(first_calls(self.spec, [run for _, run in asking], save_tokenizer))
            for (row, _), call in zip(asking, calls, strict=True):
                row.request, row.error = (None, str(call)) if isinstance(call, RowError) else (call, None)
            yield from self._described(batch)

    def sample(self) -> Iterator[PreviewRow]:
        """All rows of a small input, and slices from all over a large one."""
        return chain.from_iterable(self._read(*entry) for entry in self._sampled_slices)

    @property
    def rows_sampled(self) -> int:
        """Before the filters."""
        return sum(part["rows"] for _, _, part in self._sampled_slices)

    @property
    def _sampled_slices(self) -> list[tuple[InputPartition, str, dict[str, Any]]]:
        return self._slices[:: max(1, -(-self.rows_total // _SAMPLE_ROWS))]

    def _read(self, partition: InputPartition, path: str, part: dict[str, Any]) -> list[PreviewRow]:
        names = self.schema.names
        own = self._gate.of_the_input(self._builder.columns) if self._gate else self._builder.columns
        dialect, columns = self.scans[path].dialect, [*names, *own, *self._sampler.columns]
        columns += self._cutter.columns(self.schema) if self._cutter else []
        records = self.source.read(path, dialect, part, self._file_schema, columns, partition.values)
        first_row, column, rows = part["first_row"], self._cut_column, []
        taken = passing_rows(records, first_row, self._sampler, self._filters)
        if self._cutter:
            with self._cutter.at_work():
                pieces = self._cutter.cut(self.schema, taken, first_row)()
            taken = rows_in_pieces(records, first_row, self._sampler, pieces, column, self.schema)
        for at, values in enumerate(taken.cells):
            row = PreviewRow(path, taken.places[at][0], {name: values[name] for name in names})
            row.piece, row.is_blank = taken.pieces[at] if taken.pieces else None, at in taken.skipped
            rows.append(row)
            if self.spec.sample and self.schema.names:
                row.is_sampled = taken.is_sampled(at, self.spec.sample)
            if self._id_column:
                self._ids.setdefault(partition.name, {})[path, row.number] = values[self._id_column]
            try:
                if at in taken.errors:
                    raise RowError(taken.errors[at])
                if row.is_blank:
                    continue
                if self._gate:
                    values = self._gate.cells(values, self._earlier)
                    if self.has_conditions and self._gate.refusal(values, self._earlier):
                        row.is_skipped = True
                        continue
                asked = self._builder.build(values, f"{path}:{row.number}", records.is_from_arrow)
                if isinstance(asked, Request):
                    row.request = asked
                else:
                    row.request, row.run = next(iter(asked.requests), None), asked
            except ConfigError:
                raise
            except (RowError, TypeError, ValueError, RecursionError) as error:  # a cell can hold anything
                row.error = describe(error)
        return rows if self.spec.row_function else self._described(rows)

    def _described(self, rows: list[PreviewRow]) -> list[PreviewRow]:
        requests = [(row, row.request) for row in rows if row.request]
        for row, request in requests:
            row.prompt = preview_text(request)
            self._has_tools |= "tools" in (request.chat_template_kwargs or ())
        if self.counter:
            counts = self.counter.count([request for _, request in requests])
            for (row, _), count in zip(requests, counts, strict=True):
                row.tokens, row.is_too_long, row.max_generated_tokens, row.error = count
        return rows
