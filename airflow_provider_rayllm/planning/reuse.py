"""Gives the shards of a new plan the answers that exist, and sets aside those that leave the output.

Answers are written as the new shards' chunks, so the job resumes from them as from any other.
"""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import as_saved
from airflow_provider_rayllm.checkpoint.chunks import Chunks
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, SetAside, decode_schema
from airflow_provider_rayllm.checkpoint.requests import write_requests
from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.planning.answer_index import AnswerIndex
from airflow_provider_rayllm.planning.diff import PlanDiff
from airflow_provider_rayllm.planning.earlier_outputs import Output
from airflow_provider_rayllm.planning.image_versions import keys_to_look_up
from airflow_provider_rayllm.planning.shard_job import ShardJob, in_batches
from airflow_provider_rayllm.planning.stored_answers import (
    Answers,
    good_answers,
    read_set_aside,
    write_set_aside,
)
from airflow_provider_rayllm.planning.wanted import Wanted
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.storage.router import map_calls
from airflow_provider_rayllm.storage.store import Store
from airflow_provider_rayllm.tasks import task_of

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 512


@dataclass
class _Offer:
    answers: Iterable[Answers]
    made: SetAside
    """What they were made with, and what they are stored as if they are left over."""
    owner: Layout | None
    """``None`` for another output, which is only read."""
    is_stored: bool = False
    """They were set aside before."""
    taken: int = 0

    def __post_init__(self) -> None:
        self.column = decode_schema(self.made.answer_schema).names[0]


class Reuse:
    def __init__(self, storage: Store, spec: JobSpec, wanted: Wanted, diffs: list[PlanDiff]) -> None:
        self._storage, self._spec, self._wanted, self._diffs = storage, spec, wanted, diffs
        self._task = task_of(spec)
        self.rows_in, self.rows_from = Counter[Layout](), Counter[Layout | None]()
        """How many answers each partition got, and how many of those that it replaces were used."""
        self.set_aside = {diff.found.layout: list(diff.set_aside) for diff in diffs}
        """For each partition's next plan."""

    def carry_over(self, jobs: list[ShardJob], earlier: list[Output]) -> None:
        offers = []
        for offer in self._own_offers():
            holds = not self._wanted.other_requests(offer.made)
            if holds and not self._spec.checkpoint_config.resume_from_checkpoint:
                self._forget(offer)  # the user wants others in their place
            elif holds and jobs:
                offers.append(offer)
            elif not offer.is_stored:
                self._store(offer, offer.answers)
        if jobs and earlier:
            offers += self._earlier_offers(earlier, offers)
        if not offers:
            return
        with AnswerIndex() as index:
            for number, offer in enumerate(offers):
                for requests, answers in offer.answers:
                    index.add(number, requests, answers)
            index.seal()
            for batch in in_batches(jobs):
                keys = map_calls(partial(keys_to_look_up, self._storage, self._spec), batch)
                taken = [self._take(index, offers, *pair) for pair in zip(batch, keys, strict=True)]
                map_calls(self._write, taken)
            for number, offer in enumerate(offers):
                if offer.owner and (offer.taken or not offer.is_stored):
                    self._forget(offer)
                    self._store(offer, index.unused(number, decode_schema(offer.made.answer_schema)))

    def _own_offers(self) -> Iterator[_Offer]:
        """What is about to leave comes first, and then what left last."""
        for diff in self._diffs:
            if (old := diff.found.plan) and (diff.replaced_files() or diff.has_spare_answers):
                yield self._offer(diff.found.layout, old, diff.replaced_files(), diff.found.layout)
            if old and (plan := diff.given_up):
                shared = {shard.key for _, shard in old.shards()}
                yield self._offer(diff.found.layout, plan, plan.files_without(shared), diff.found.layout)
        for diff in self._diffs:
            for made in reversed(diff.set_aside):
                answers = read_set_aside(self._storage, diff.found.layout, made)
                yield _Offer(answers, made, diff.found.layout, is_stored=True)

    def _offer(self, layout: Layout, plan: Plan, files: list[PlannedFile], owner: Layout | None) -> _Offer:
        if not all(file.is_reusable for file in files):
            log.warning("The answers of the first release are not reused, since it sent other prompts.")
        spec = None if self._wanted.other_requests(plan) else self._spec
        made = SetAside(
            key="",
            settings=plan.settings,
            adapters=plan.adapters,
            answer_schema=plan.answer_schema,
            replaced_at=time.time(),
        )
        return _Offer(good_answers(self._storage, layout, plan, files, spec), made, owner)

    def _earlier_offers(self, earlier: list[Output], own: list[_Offer]) -> list[_Offer]:
        """Without the samples that this output has copied from them already."""
        offers = [self._offer(layout, plan, plan.files, None) for layout, plan in earlier]
        if self._task.is_repeatable(Request(self._spec.sampling_params)) and not self._spec.sampling_column:
            return offers
        held = Counter[tuple[bytes, int]]()

        def noted(answers: Iterable[Answers]) -> Iterator[Answers]:
            for one in answers:
                held.update(_samples(one))
                yield one

        def is_new(sample: tuple[bytes, int]) -> bool:
            if is_held := held[sample] > 0:
                held[sample] -= 1
            return not is_held

        def new(answers: Iterable[Answers]) -> Iterator[Answers]:
            for one in answers:
                mask = list(map(is_new, _samples(one))) if held else [True] * len(one[0])
                yield list(compress(one[0], mask)), one[1].filter(pa.array(mask, pa.bool_()))

        for diff in self._diffs:
            if diff.kept and (plan := diff.found.plan):
                layout, plan = diff.found.layout, plan.model_copy(update={"spare": None})
                for answers in good_answers(self._storage, layout, plan, diff.kept, self._spec):
                    held.update(_samples(answers))
        for offer in own:
            offer.answers = noted(offer.answers)
        for offer in offers:
            offer.answers = new(offer.answers)
        return offers

    def _take(
        self, index: AnswerIndex, offers: list[_Offer], job: ShardJob, keys: list[tuple[bytes, bytes | None]]
    ) -> tuple[ShardJob, list[bytes], pa.Table]:
        schema, name = decode_schema(job.answer_schema), self._spec.output_column

        def adopted(number: int, cells: dict[str, Any]) -> dict[str, Any] | None:
            if (offer := offers[number]).column != name:
                cells = {name + column.removeprefix(offer.column): cell for column, cell in cells.items()}
            if (found := self._task.adopted(cells, schema)) is not None:
                offer.taken += 1
                self.rows_from[None if offer.is_stored else offer.owner] += 1
            return found

        def take(key: bytes, former_key: bytes | None) -> dict[str, Any] | None:
            return index.take(key, adopted) or (index.take(former_key, adopted) if former_key else None)

        tables = [as_saved(schema.empty_table(), [])]
        for start in range(0, len(keys), _ROWS_AT_ONCE):
            rows = enumerate(keys[start : start + _ROWS_AT_ONCE], start)
            found = {row: cells for row, both in rows if (cells := take(*both))}
            tables.append(as_saved(pa.Table.from_pylist(list(found.values()), schema), list(found)))
            self.rows_in[job.layout] += len(found)
        return job, [key for key, _ in keys], pa.concat_tables(tables)

    def _write(self, taken: tuple[ShardJob, list[bytes], pa.Table]) -> None:
        job, requests, saved = taken
        if saved.num_rows:
            write_requests(self._storage, job.layout, job.key, requests)
            Chunks(self._storage, job.chunk_folder).write(job.key, saved)

    def _forget(self, offer: _Offer) -> None:
        if offer.owner and offer.is_stored:
            self.set_aside[offer.owner].remove(offer.made)

    def _store(self, offer: _Offer, answers: Iterable[Answers]) -> None:
        """Under a new key, which counts only once a plan that names it is claimed."""
        assert offer.owner
        made = offer.made.model_copy(update={"key": uuid.uuid4().hex})
        if write_set_aside(self._storage, offer.owner, made, answers):
            self.set_aside[offer.owner].append(made)


def _samples(answers: Answers) -> Iterator[tuple[bytes, int]]:
    requests, table = answers
    return zip(requests, (hash(repr(cell.as_py())) for cell in table[0]), strict=True)
