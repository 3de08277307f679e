"""Turns each new split into shards of the pieces that ``chunk`` cuts. It takes the place of `select_rows`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.pieces import Piece, pack, unpack
from airflow_provider_rayllm.checkpoint.plan import Plan, Shard
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.decide import Decision
from airflow_provider_rayllm.planner.file_shard import FileShard, a_few_at_a_time, shards_of
from airflow_provider_rayllm.planner.pieces.cutter import Cutter
from airflow_provider_rayllm.planner.shard_rows import ShardRows
from airflow_provider_rayllm.planner.tokenizer import require_transformers
from airflow_provider_rayllm.spec.job import Job


class _Cut(NamedTuple):
    passing: int
    """The split's rows that pass the filters."""
    pieces: int
    sampled: str


class Pieces:
    def __init__(self, storage: Store, job: Job, cutter: Cutter) -> None:
        self._storage, self._job, self._cutter = storage, job, cutter
        self._cuts: dict[tuple[Layout, str, int], _Cut] = {}
        """A partition may be drafted several times."""

    def prepare(self) -> None:
        """Fails before documents are parsed or engines start, if the driver could not cut."""
        if not all(step.endpoint for step in self._job.steps_with_pieces.values()):
            require_transformers("chunk cuts with the model's tokenizer, on the head node.")
        self._cutter.prepare()

    def cut(self, plans: list[tuple[Decision, Plan]], rows_elsewhere: int = 0) -> None:
        """``rows_elsewhere`` count against the limit. Past that, the number of pieces is only estimated."""
        source, made = self._job.source, defaultdict[tuple[Layout, str], list[Shard]](list)
        room = math.inf if source.limit is None else source.limit - rows_elsewhere
        files = {(one.layout, file.name): file for one, plan in plans for file in one.new_files_of(plan)}
        splits = [new for one, plan in plans for new in shards_of(plan, one.layout, one.new_files_of(plan))]
        with self._cutter.at_work():
            for batch in a_few_at_a_time(splits):
                cuts = self._cut(batch) if room > 0 else self._guess(batch)
                for split, cut in zip(batch, cuts, strict=True):
                    taken, file = unpack(cut.sampled), files[split.layout, split.file.name]
                    taken = taken[: int(max(0, min(room, len(taken))))]
                    room -= len(taken)
                    file.rows_skipped += split.planned.slice.rows - cut.passing
                    file.rows_untried += cut.pieces - len(taken)
                    made[split.layout, file.name] += _even_shards(split.planned, taken, source.rows_per_shard)
        for one, plan in plans:
            kept = {shard.number for file in one.kept for shard in file.shards}
            free = itertools.filterfalse(kept.__contains__, itertools.count())
            for file in one.new_files_of(plan):
                file.shards = made[one.layout, file.name]
                for shard in file.shards:
                    shard.number = next(free)

    def _cut(self, splits: list[FileShard]) -> list[_Cut]:
        def name(split: FileShard) -> tuple[Layout, str, int]:
            what = digest(split.file.name, split.file.fingerprint, split.plan.input_schema)
            return split.layout, what, split.planned.slice.first_row

        def read(split: FileShard) -> ShardRows:
            return split.read(self._storage, self._job.step, columns[split.plan.input_schema])

        def begin(split: FileShard, rows: ShardRows) -> Callable[[], list[Piece]]:
            return self._cutter.cut(split.plan.known_columns, rows, split.planned.slice.first_row)

        new = [one for one in splits if name(one) not in self._cuts]
        columns = {one.plan.input_schema: self._cutter.columns(one.plan.known_columns) for one in new}
        found = zip(new, map_calls(read, new), strict=True)
        for split, passing, result in [(one, rows.passing, begin(one, rows)) for one, rows in found]:
            pieces = result()
            self._cuts[name(split)] = _Cut(passing, len(pieces), pack(self._sampled(split, pieces)))
        return [self._cuts[name(one)] for one in splits]

    def _sampled(self, split: FileShard, pieces: list[Piece]) -> list[Piece]:
        if not (pieces and (share := self._job.source.sample)):
            return pieces
        rows = replace(split, planned=_with(split.planned, pieces)).read(self._storage, self._job.step)
        return [one for at, one in enumerate(pieces) if rows.is_sampled(at, share)]

    def _guess(self, splits: list[FileShard]) -> list[_Cut]:
        def passing(split: FileShard) -> int:
            if self._job.source.filters:
                return split.read(self._storage, self._job.step).passing
            return split.planned.rows

        rows = sum(cut.passing for cut in self._cuts.values()) or 1
        pieces = sum(cut.pieces for cut in self._cuts.values()) or 1
        return [_Cut(count, count * pieces // rows, pack([])) for count in map_calls(passing, splits)]


def _even_shards(split: Shard, pieces: list[Piece], most: int) -> list[Shard]:
    count = math.ceil(len(pieces) / most)
    return [
        _with(split, pieces[len(pieces) * at // count : len(pieces) * (at + 1) // count])
        for at in range(count)
    ]


def _with(split: Shard, pieces: list[Piece]) -> Shard:
    packed = pack(pieces)
    return split.model_copy(
        update={"key": digest(split.key, packed), "selected": len(pieces), "pieces": packed}
    )
