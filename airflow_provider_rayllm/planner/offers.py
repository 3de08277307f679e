"""Stored answers that hold for a step, and which of them a shard's rows take."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answer_index import MISSING, AnswerIndex
from airflow_provider_rayllm.checkpoint.answer_store import KEY, NOT_YET_ASKED, AnswerStore
from airflow_provider_rayllm.checkpoint.answers import as_saved, with_the_limit_chosen, without_a_chosen_limit
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, SetAside, Shard, encode_schema
from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.earlier_outputs import Output
from airflow_provider_rayllm.planner.file_shard import FileShard, shards_of
from airflow_provider_rayllm.planner.inputs import may_hold_messages
from airflow_provider_rayllm.planner.shard_keys import ShardKeys, keys_of, keys_to_look_up
from airflow_provider_rayllm.planner.shard_rows import ShardRows
from airflow_provider_rayllm.planner.wanted import Wanted, steps_of
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.columns import earlier_answers

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 512


@dataclass
class Offer:
    """Answers of one stored step."""

    answers: Iterable[pa.Table]
    made: SetAside
    """What they were made with, and what they are stored as if they are left over."""
    store: AnswerStore
    owner: Layout | None
    """``None`` for another output, which is only read."""
    step: int | None
    """The job's step that asks the same."""
    former_column: str | None = None
    """It does so only for texts that this column had too."""
    is_stored: bool = False
    """They were set aside before."""
    tables: list[int] = field(default_factory=list)
    """Their numbers in the index."""
    taken: int = 0
    lent: list[np.ndarray] = field(default_factory=list)
    """The positions of those that other partitions took."""
    lent_to: set[str] = field(default_factory=set)
    """Their folders."""

    @property
    def must_be_stored(self) -> bool:
        return bool(self.owner and (self.taken or self.made.lent_to or not self.is_stored))


class Held:
    """Samples that are there already, so that a copy does not pass for another one."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[bytes, int]]()

    def noted(self, answers: pa.Table) -> pa.Table:
        self._counts.update(_samples(answers))
        return answers

    def note_all(self, offers: Iterable[Offer]) -> None:
        for table in (table for offer in offers for table in offer.answers):
            self.noted(table)

    def others(self, answers: pa.Table) -> pa.Table:
        if not self._counts:
            return answers
        return answers.filter(pa.array(map(self._is_new, _samples(answers)), pa.bool_()))

    def _is_new(self, sample: tuple[bytes, int]) -> bool:
        if is_held := self._counts[sample] > 0:
            self._counts[sample] -= 1
        return not is_held


def draws_samples(step: Step) -> bool:
    """Whether equal requests may get different answers."""
    is_repeatable = task_of(step).is_repeatable(Request(step.sampling_params))
    return bool(step.sampling_column or step.row_function or not is_repeatable)


def _samples(answers: pa.Table) -> Iterator[tuple[bytes, int]]:
    name = answers.column_names[0]
    texts = answers[f"{name}_text" if f"{name}_text" in answers.column_names else name]
    return zip(answers[KEY].to_pylist(), (hash(repr(cell.as_py())) for cell in texts), strict=True)


class Offers:
    def __init__(self, storage: Store, job: Job, wanted: Wanted) -> None:
        self._storage, self._job, self._wanted = storage, job, wanted

    def of_files(
        self, layout: Layout, plan: Plan, files: list[PlannedFile], owner: Layout | None
    ) -> Iterator[Offer]:
        if not all(file.is_reusable for file in files):
            log.warning("The answers of the first release are not reused, since it sent other prompts.")
        store, holding = AnswerStore(self._storage, layout, plan), self._wanted.steps_that_hold(plan)
        for number, stored in enumerate(steps_of(plan)):
            step = holding.get(number)
            # Only the step that was first, and still is, knows the rows of a sample.
            reader = None if plan.selection.sample and (number or step) else step
            answers = store.reusable(number, files, partial(self._keys_of_input, layout, plan, reader))
            made = SetAside(
                key="",
                settings=stored.settings,
                adapters=stored.adapters,
                answer_schema=encode_schema(store.steps[number].schema),
                replaced_at=time.time(),
            )
            spare = store.chunks.each(plan.spare) if plan.spare else ()
            yield self._or_by_another_name(Offer(chain(answers, spare), made, store, owner, step))

    def of_another_output(self, output: Output) -> Iterator[Offer]:
        layout, plan, unfinished = output
        days = plan.spec.keep_replaced_days
        replaced = [made for made in plan.set_aside if not (made.lent_to or made.has_expired(days))]
        published = chain(
            self.of_files(layout, plan, plan.files, None),
            (replace(offer, owner=None) for offer in self.set_aside(layout, plan, replaced)),
        )
        if unfinished is None:
            yield from published
            return
        held = defaultdict[int | None, Held](Held)  # the replacement has copies of the published answers
        for offer in published:
            yield replace(offer, answers=map(held[offer.step].noted, offer.answers))
        for offer in self.of_files(layout, unfinished, unfinished.files_without(plan.files), None):
            yield replace(offer, answers=map(held[offer.step].others, offer.answers))

    def set_aside(self, layout: Layout, plan: Plan, entries: list[SetAside]) -> Iterator[Offer]:
        """What left last comes first."""
        for made in reversed(entries):
            store, step = AnswerStore(self._storage, layout, plan), self._wanted.steps_that_hold(made).get(0)
            offer = Offer(store.replaced.each(made.key), made, store, layout, step, is_stored=True)
            yield self._or_by_another_name(offer)

    def _or_by_another_name(self, offer: Offer) -> Offer:
        pairs = enumerate(zip(steps_of(self._wanted), self._job.steps, strict=True))
        found = [(at, one.former_column(offer.made, step)) for at, (one, step) in pairs if offer.step is None]
        name = steps_of(offer.made)[0].name
        for number, former in sorted(found, key=lambda pair: self._job.steps[pair[0]].output_column != name):
            if former and former != self._job.steps[number].input_column:
                return replace(offer, step=number, former_column=former)
        return offer

    def _keys_of_input(
        self, layout: Layout, plan: Plan, step: int | None, file: PlannedFile, one: Shard
    ) -> list[bytes] | None:
        """For a shard that has lost its file of keys. Only a step that asks the same can make them."""
        if step is not None and not earlier_answers(self._job.steps)[step]:
            (shard,) = shards_of(plan, layout, [file.model_copy(update={"shards": [one]})])
            with suppress(InputError):
                return keys_of(shard.read(self._storage, self._job.steps[step])).keys
        return None


class Offered:
    """The offers for one step, by their keys."""

    def __init__(self, storage: Store, job: Job, step: int, offers: list[Offer]) -> None:
        self._storage, self._job, self.step, self._settings = storage, job, step, job.steps[step]
        self._task, self._offer_of_table = task_of(self._settings), list[Offer]()
        self._names = [None, *{offer.former_column for offer in offers if offer.former_column}]
        self._index = AnswerIndex(self._numbered(offers))

    def _numbered(self, offers: list[Offer]) -> Iterator[pa.Table]:
        for offer in offers:
            for table in offer.answers:
                offer.tables.append(len(self._offer_of_table))
                self._offer_of_table.append(offer)
                yield table

    def __len__(self) -> int:
        return len(self._index.is_used)

    def keys(self, shard: FileShard, rows: ShardRows) -> list[ShardKeys]:
        """The rows' own, and then those under each name that ``input_column`` has had."""
        return [keys_to_look_up(self._storage, self._job, shard, rows, name) for name in self._names]

    def take(
        self,
        shard: FileShard,
        found: list[ShardKeys],
        but: Collection[int],
        on_taken: Callable[[Offer, int], None] = lambda offer, count: None,
    ) -> list[pa.Table]:
        """As chunks hold them, for the rows that are not in ``but``."""
        index, step, sampling = self._index, self._settings, self._settings.sampling_params
        wanted = [NOT_YET_ASKED if row in but else key for row, key in enumerate(found[0].keys)]
        positions, schema, saved = index.take(wanted), shard.plan.steps[self.step].schema, []
        is_a_body = shard.file.dialect.get("openai_batch") or may_hold_messages(shard.plan, step)
        rows_may_set_a_limit = is_a_body or step.sampling_column or step.row_function
        for others in (*(dict(enumerate(one.keys)) for one in found[1:]), *(one.former for one in found)):
            if rows := [row for row in others if positions[row] == MISSING and row not in but]:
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
                offer.lent_to.add(shard.layout.folder)
            on_taken(offer, len(which))
            saved += [as_saved(answers, which.tolist())] if answers else []
        return saved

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

    def left_over(self, offer: Offer) -> Iterator[pa.Table]:
        return map(self._index.unused, offer.tables)

    def lent(self, offer: Offer) -> Iterator[pa.Table]:
        return (table for positions in offer.lent for *_, table in self._index.read(positions))
