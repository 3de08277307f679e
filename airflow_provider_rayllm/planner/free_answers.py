"""What a pass needs no engine for, which shows only once the steps that it uses are answered."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.answer_store import ShardAnswers
from airflow_provider_rayllm.checkpoint.answers import ROW, are_cut_off, totals_of
from airflow_provider_rayllm.checkpoint.documents import Totals
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.earlier_outputs import earlier_outputs
from airflow_provider_rayllm.planner.file_shard import FileShard
from airflow_provider_rayllm.planner.offers import Held, Offer, Offered, Offers, draws_samples
from airflow_provider_rayllm.planner.shard_keys import keys_of
from airflow_provider_rayllm.planner.shard_rows import ShardRows
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.answers import Outcome, answer_table
from airflow_provider_rayllm.tasks.columns import earlier_answers


class Settled(NamedTuple):
    before: dict[str, Totals]
    after: dict[str, Totals]
    """Of all that the chunks of the pass's columns hold."""
    reused: Counter[str]


class FreeAnswers:
    """Threads may share it."""

    def __init__(self, storage: Store, job: Job, wanted: Wanted, own: Sequence[tuple[Layout, Plan]]) -> None:
        self._storage, self._job, self._wanted, self._own = storage, job, wanted, own
        self._offered, self._lock = dict[int, Offered | None](), threading.Lock()

    def leave_out_what_is_copied(self) -> None:
        """The samples that planning or an earlier run has given to a row. Before any shard is published."""
        steps, own = self._job.steps, Offers(self._storage, self._job, self._wanted)
        for number, uses in enumerate(earlier_answers(steps)):
            if not (uses and draws_samples(steps[number]) and (offers := self._offers_for(number))):
                continue
            held = Held()
            for layout, plan in self._own:
                with suppress(StorageError):  # its last try left staged files, which are being put in place
                    held.note_all(
                        one for one in own.of_files(layout, plan, plan.files, None) if one.step == number
                    )
            for offer in offers:
                offer.answers = map(held.others, offer.answers)

    def settle(self, shard: FileShard) -> Settled | None:
        """Saves the rows that are left out, cannot be asked, or have a stored answer.

        ``None`` if an earlier answer has gone missing.
        """
        stored, steps, reused = shard.answers(self._storage), self._job.steps, Counter[str]()
        totals = {steps[number].output_column: totals_of(stored.saved(number)) for number in shard.steps}
        before, is_open = dict(totals), any(one.rows < shard.planned.rows for one in totals.values())
        for rows in shard.read_for(self._storage, steps, stored) if is_open else ():
            if rows.waiting:
                return None
            step, saved = steps[rows.step], set(stored.saved(rows.step)[ROW].to_pylist())
            refusals = ((row, rows.refusal(row)) for row in range(len(rows.cells)) if row not in saved)
            unasked = [(row, Outcome(refusal)) for row, refusal in refusals if refusal]
            taken = self._take(shard, rows, stored, saved.union(row for row, _ in unasked))
            reused[step.output_column] = sum(map(len, taken))
            table = answer_table(task_of(step), shard.plan.steps[rows.step].schema, unasked)
            if table := pa.concat_tables([table, *taken]):
                if not (taken or rows.step):  # they tell a moved file's rows, and no worker may load it
                    stored.write_keys(0, stored.keys(0) or keys_of(rows).keys)
                stored.write(rows.step, table)
                totals[step.output_column] += totals_of(table)
        return Settled(before, totals, reused)

    def _take(self, shard: FileShard, rows: ShardRows, stored: ShardAnswers, but: set[int]) -> list[pa.Table]:
        """Planning has looked up every row of a step that uses no other."""
        offered = self._for(rows.step) if stored.uses(rows.step) and len(but) < len(rows.cells) else None
        if not offered:
            return []
        found = offered.keys(shard, rows)
        with self._lock:
            taken = offered.take(shard, found, but)
        if shard.planned.max_tokens:  # a redo wants longer ones
            taken = [table.filter(pc.invert(are_cut_off(table))) for table in taken]
        if taken := list(filter(None, taken)):
            before = stored.keys(rows.step) or found[0].keys  # a saved row's key names the image that it saw
            keys = [before[row] if row in but else key for row, key in enumerate(found[0].keys)]
            stored.write_keys(rows.step, keys)
        return taken

    def _for(self, step: int) -> Offered | None:
        with self._lock:
            if step not in self._offered:
                offers = self._offers_for(step)
                self._offered[step] = Offered(self._storage, self._job, step, offers) if offers else None
            return self._offered[step]

    def _offers_for(self, step: int) -> list[Offer]:
        return [offer for offer in self._offers if offer.step == step]

    @cached_property
    def _offers(self) -> list[Offer]:
        """They are only read, since no plan is edited. What is set aside stays so until its time is over."""
        storage, sink, offers = self._storage, self._job.sink, Offers(self._storage, self._job, self._wanted)
        if not sink.checkpoint_config.resume_from_checkpoint:
            return []
        unrefused, own = sink.model_copy(update={"overwrite": True}), {layout for layout, _ in self._own}
        earlier, _ = earlier_outputs(storage, unrefused, own, self._wanted.why_no_answer_holds)
        kept = (one for layout, plan in self._own for one in offers.set_aside(layout, plan, plan.set_aside))
        return [
            *(one for one in kept if not one.made.lent_to),
            *(one for output in earlier for one in offers.of_another_output(output)),
        ]
