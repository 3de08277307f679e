"""Gives a plan's unanswered rows the answers that exist, and sets aside those that leave the output.

Answers are written as their shards' chunks, so the job resumes from them as from any other.
"""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answer_index import MISSING, AnswerIndex
from airflow_provider_rayllm.checkpoint.answer_store import KEY, AnswerStore
from airflow_provider_rayllm.checkpoint.answers import (
    ROW,
    as_saved,
    with_the_limit_chosen,
    without_a_chosen_limit,
)
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, SetAside, Shard
from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.decide import Decision
from airflow_provider_rayllm.planner.earlier_outputs import Output
from airflow_provider_rayllm.planner.file_shard import FileShard, a_few_at_a_time, shards_of
from airflow_provider_rayllm.planner.inputs import may_hold_messages
from airflow_provider_rayllm.planner.shard_keys import ShardKeys, keys_of, keys_to_look_up, unmatchable
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.tasks import task_of

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 512
_MOSTLY = 0.9


@dataclass
class _Offer:
    answers: Iterable[pa.Table]
    made: SetAside
    """What they were made with, and what they are stored as if they are left over."""
    store: AnswerStore
    owner: Layout | None
    """``None`` for another output, which is only read."""
    is_stored: bool = False
    """They were set aside before."""
    tables: list[int] = field(default_factory=list)
    """Their numbers in the index."""
    taken: int = 0
    lent: list[np.ndarray] = field(default_factory=list)
    """The positions of those that other partitions took."""
    lent_to: dict[str, str] = field(default_factory=dict)

    @property
    def must_be_stored(self) -> bool:
        return bool(self.owner and (self.taken or self.made.lent_to or not self.is_stored))


class _Held:
    """Samples that are there already, so that a copy does not pass for another one."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[bytes, int]]()

    def noted(self, answers: pa.Table) -> pa.Table:
        self._counts.update(_samples(answers))
        return answers

    def others(self, answers: pa.Table) -> pa.Table:
        if not self._counts:
            return answers
        return answers.filter(pa.array(map(self._is_new, _samples(answers)), pa.bool_()))

    def _is_new(self, sample: tuple[bytes, int]) -> bool:
        if is_held := self._counts[sample] > 0:
            self._counts[sample] -= 1
        return not is_held


class Reuse:
    def __init__(self, storage: Store, job: Job, wanted: Wanted, decisions: list[Decision]) -> None:
        self._storage, self._job, self._wanted, self._decisions = storage, job, wanted, decisions
        self._task, self._offer_of_table = task_of(job.step), list[_Offer]()
        self.rows_in, self.rows_from = Counter[Layout](), Counter[Layout | None]()
        """How many answers each partition got, and how many of those that it replaces were used."""
        self.set_aside = {one.layout: list(one.set_aside) for one in decisions}
        """For each partition's next plan."""
        self._holders = {
            one.layout.folder: one.found.state.attempt if one.found.state else "" for one in decisions
        }

    def carry_over(
        self, plans: list[tuple[Decision, Plan]], earlier: list[Output], on_new_rows: Callable[[int], None]
    ) -> None:
        """``on_new_rows`` hears about how many rows find no answer, from when one is sure to."""
        shards = [new for one, plan in plans for new in shards_of(plan, one.layout, one.new_files_of(plan))]
        unfinished = [(one, plan) for one, plan in plans if one.has_unanswered_shards]
        offers, columns, lacks_answers = list[_Offer](), set[str](), bool(shards or unfinished)
        resumes = self._job.sink.checkpoint_config.resume_from_checkpoint
        for offer in self._own_offers():
            holds = not self._wanted.other_requests(offer.made)
            if holds and not resumes:
                self._forget(offer)  # the user wants others in their place
            elif holds and lacks_answers:
                offers.append(offer)
            elif (
                lacks_answers
                and resumes
                and (former := self._wanted.former_column(offer.made, self._job.step))
            ):
                offers.append(offer)
                columns.add(former)
            elif offer.must_be_stored:
                self._forget(offer)
                self._store(offer, offer.answers)
        if shards and earlier:
            offers += self._earlier_offers(earlier, offers)
        if not offers:
            return
        index = AnswerIndex(self._numbered(offers))

        def keys_under_each_name(shard: FileShard) -> list[ShardKeys]:
            return [keys_to_look_up(self._storage, self._job, shard, name) for name in (None, *columns)]

        def keys_if_readable(shard: FileShard) -> list[ShardKeys]:
            with suppress(InputError):
                return keys_under_each_name(shard)
            return []

        rows, seen = sum(shard.planned.rows for shard in shards), 0
        for batch in a_few_at_a_time(shards):
            keys = map_calls(keys_under_each_name, batch)
            map_calls(self._write, [self._take(index, *pair) for pair in zip(batch, keys, strict=True)])
            seen += sum(shard.planned.rows for shard in batch)
            if new := max(rows - len(index.is_used), (seen - self.rows_in.total()) * rows // max(seen, 1)):
                on_new_rows(new)
        for batch in a_few_at_a_time(chain.from_iterable(map(self._unpublished, unfinished))):
            # Whatever keeps a shard from being read is for its worker to report.
            for shard, found in zip(batch, map_calls(keys_if_readable, batch), strict=True):
                if found:
                    self._top_up(index, shard, found)
        for offer in offers:
            if offer.must_be_stored:
                self._forget(offer)
                self._store(offer, map(index.unused, offer.tables))
                lent = (table for positions in offer.lent for *_, table in index.read(positions))
                self._store(offer, lent, offer.lent_to)

    def _unpublished(self, draft: tuple[Decision, Plan]) -> Iterator[FileShard]:
        """Of the kept files, without those of a redo, which wants longer answers than were given."""
        decision, plan = draft
        done = take_inventory(self._storage, decision.layout, plan).done
        files = [file.model_copy(deep=True) for file in decision.kept]  # the stored plan shares their shards
        plan.files[: len(files)] = files
        shards = shards_of(plan, decision.layout, (file for file in files if not file.is_gone))
        return (one for one in shards if one.planned.number not in done and not one.planned.max_tokens)

    def _top_up(self, index: AnswerIndex, shard: FileShard, found: list[ShardKeys]) -> None:
        """A shard that gains answers gets a new key, so that they count only once the plan is claimed."""
        store = shard.store(self._storage)
        saved = store.saved(shard.key)
        _, keys, gained = self._take(index, shard, found, answered := saved[ROW].to_pylist())
        if gained:
            stored = store.keys(shard.planned)
            for row in found[0].images.keys() & answered:  # only these name the images that were seen
                keys[row] = stored[row] if stored else unmatchable()
            shard.planned.key = uuid.uuid4().hex
            self._write((shard, keys, [saved, *gained]))

    def _numbered(self, offers: list[_Offer]) -> Iterator[pa.Table]:
        for offer in offers:
            for table in offer.answers:
                offer.tables.append(len(self._offer_of_table))
                self._offer_of_table.append(offer)
                yield table

    def _own_offers(self) -> Iterator[_Offer]:
        """What is about to leave comes first, and then what left last."""
        stored = [(one, plan) for one in self._decisions if (plan := one.found.plan)]
        for one, old in stored:
            if one.replaced_files() or one.has_spare_answers:
                yield self._offer(one.layout, old, one.replaced_files(), one.layout)
            if plan := one.given_up:
                shared = {shard.key for _, shard in old.shards()}
                yield self._offer(one.layout, plan, plan.files_without(shared), one.layout)
                yield from self._set_aside_since(one.layout, old, plan)
        for one, old in stored:
            for made in filter(self._is_on_offer, reversed(one.set_aside)):
                store = AnswerStore(self._storage, one.layout, old)
                yield _Offer(store.replaced.each(made.key), made, store, one.layout, is_stored=True)

    def _is_on_offer(self, made: SetAside) -> bool:
        return not made.lent_to or bool(made.lent_to.items() & self._holders.items())

    def _set_aside_since(self, layout: Layout, published: Plan, given_up: Plan) -> Iterator[_Offer]:
        """Under the published settings, without the copies of that plan's own answers."""
        store, held = AnswerStore(self._storage, layout, published), _Held()
        before, since = (
            [
                made
                for made in filter(self._is_on_offer, plan.set_aside)
                if made.settings == published.settings
            ]
            for plan in (published, given_up)
        )
        if since := [made for made in since if made not in before]:
            copied = (store.replaced.each(made.key) for made in before if made not in given_up.set_aside)
            for table in chain(self._offer(layout, published, published.files, None).answers, *copied):
                held.noted(table)
        for made in since:
            yield _Offer(map(held.others, store.replaced.each(made.key)), made, store, layout)

    def _offer(self, layout: Layout, plan: Plan, files: list[PlannedFile], owner: Layout | None) -> _Offer:
        if not all(file.is_reusable for file in files):
            log.warning("The answers of the first release are not reused, since it sent other prompts.")
        store = AnswerStore(self._storage, layout, plan)
        answers = store.reusable(files, partial(self._keys_of_input, layout, plan))
        made = SetAside(
            key="",
            settings=plan.settings,
            adapters=plan.adapters,
            answer_schema=plan.answer_schema,
            replaced_at=time.time(),
        )
        return _Offer(chain(answers, store.chunks.each(plan.spare) if plan.spare else ()), made, store, owner)

    def _keys_of_input(self, layout: Layout, plan: Plan, file: PlannedFile, one: Shard) -> list[bytes] | None:
        """For a shard that has lost its file of keys. Only a step that asks the same can make them."""
        if not self._wanted.other_requests(plan):
            (shard,) = shards_of(plan, layout, [file.model_copy(update={"shards": [one]})])
            with suppress(InputError):
                return keys_of(shard.read(self._storage, self._job.step)).keys
        return None

    def _earlier_offers(self, earlier: list[Output], own: list[_Offer]) -> list[_Offer]:
        """Without the samples that this output has copied from them already."""
        offers, step = (
            [self._offer(layout, plan, plan.files, None) for layout, plan in earlier],
            self._job.step,
        )
        is_repeatable = self._task.is_repeatable(Request(step.sampling_params))
        if is_repeatable and not (step.sampling_column or step.row_function):
            return offers
        held = _Held()
        for one in self._decisions:
            if one.kept and (plan := one.found.plan):
                store = AnswerStore(self._storage, one.layout, plan)
                for table in store.reusable(one.kept, partial(self._keys_of_input, one.layout, plan)):
                    held.noted(table)
        for offer in own:
            offer.answers = map(held.noted, offer.answers)
        for offer in offers:
            offer.answers = map(held.others, offer.answers)
        return offers

    def _take(
        self, index: AnswerIndex, shard: FileShard, found: list[ShardKeys], answered: Sequence[int] = ()
    ) -> tuple[FileShard, list[bytes], list[pa.Table]]:
        keys, schema, saved = found[0].keys, shard.store(self._storage).schema, []
        positions, is_open = np.full(len(keys), MISSING), np.ones(len(keys), bool)
        is_open[list(answered)] = False
        positions[is_open] = index.take(list(compress(keys, is_open.tolist())))
        step, sampling = self._job.step, self._job.step.sampling_params
        is_a_body = shard.file.dialect.get("openai_batch") or may_hold_messages(shard.plan)
        rows_may_set_a_limit = is_a_body or step.sampling_column or step.row_function
        for others in (*(dict(enumerate(one.keys)) for one in found[1:]), *(one.former for one in found)):
            if rows := [row for row in others if is_open[row] and positions[row] == MISSING]:
                positions[rows] = index.take([others[row] for row in rows])
        for number, which, answers in index.read(positions):
            offer, answers = self._offer_of_table[number], answers.drop_columns(KEY)
            if answers.schema != schema:
                answers, fits = self._adopted(answers, schema)
                which = which[fits]
            if sampling.has_a_chosen_limit:
                answers = with_the_limit_chosen(answers)
            elif offer.owner is None and not rows_may_set_a_limit:
                answers = without_a_chosen_limit(answers, sampling.max_tokens)
            index.is_used[positions[which]] = True
            offer.taken += len(which)
            if offer.owner not in (None, shard.layout):
                offer.lent.append(positions[which])
                offer.lent_to[shard.layout.folder] = self._holders[shard.layout.folder]
            self.rows_from[None if offer.is_stored else offer.owner] += len(which)
            self.rows_in[shard.layout] += len(which)
            saved += [as_saved(answers, which.tolist())] if answers else []
        return shard, keys, saved

    def _adopted(self, answers: pa.Table, schema: pa.Schema) -> tuple[pa.Table, np.ndarray]:
        """In other columns, and which of them fit those."""
        old, new = answers.field(0).name, schema.field(0).name
        answers = answers.rename_columns([new + name.removeprefix(old) for name in answers.column_names])
        tables, fits = [schema.empty_table()], list[bool]()
        for batch in answers.to_batches(_ROWS_AT_ONCE):
            rows = [self._task.adopted(cells, schema) for cells in batch.to_pylist()]
            fits += map(bool, rows)
            tables.append(pa.Table.from_pylist(list(filter(None, rows)), schema))
        return pa.concat_tables(tables), np.array(fits, bool)

    def _write(self, taken: tuple[FileShard, list[bytes], list[pa.Table]]) -> None:
        shard, keys, saved = taken
        if saved:
            store = shard.store(self._storage)
            store.write_keys(shard.planned, keys)
            store.chunks.write(shard.key, pa.concat_tables(saved))
            shard.planned.is_mostly_reused = sum(map(len, saved)) >= _MOSTLY * len(keys)

    def _forget(self, offer: _Offer) -> None:
        if offer.owner and offer.is_stored:
            self.set_aside[offer.owner].remove(offer.made)

    def _store(
        self, offer: _Offer, answers: Iterable[pa.Table], lent_to: dict[str, str] | None = None
    ) -> None:
        assert offer.owner
        made = offer.made.model_copy(update={"key": uuid.uuid4().hex, "lent_to": lent_to or {}})
        if offer.store.set_aside(made.key, answers):
            self.set_aside[offer.owner].append(made)


def _samples(answers: pa.Table) -> Iterator[tuple[bytes, int]]:
    name = answers.column_names[0]
    texts = answers[f"{name}_text" if f"{name}_text" in answers.column_names else name]
    return zip(answers[KEY].to_pylist(), (hash(repr(cell.as_py())) for cell in texts), strict=True)
