"""Gives a plan's unanswered rows the answers that exist, and sets aside those that leave the output.

Answers are written as their shards' chunks, so the job resumes from them as from any other.
"""

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answer_store import ShardAnswers
from airflow_provider_rayllm.checkpoint.answers import ROW
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, SetAside
from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.decide import Decision
from airflow_provider_rayllm.planner.earlier_outputs import Output
from airflow_provider_rayllm.planner.file_shard import FileShard, a_few_at_a_time, shards_of
from airflow_provider_rayllm.planner.offers import Held, Offer, Offered, Offers, draws_samples
from airflow_provider_rayllm.planner.shard_keys import ShardKeys, unmatchable
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.spec.job import Job

_MOSTLY = 0.9


class _Asked(NamedTuple):
    """One step's requests in a shard."""

    shard: FileShard
    stored: ShardAnswers
    keys: list[ShardKeys]
    unasked: set[int]


class Reuse:
    def __init__(self, storage: Store, job: Job, wanted: Wanted, decisions: list[Decision]) -> None:
        self._storage, self._job, self._decisions = storage, job, decisions
        self._offers = Offers(storage, job, wanted)
        self.rows_in, self.rows_from = defaultdict[Layout, Counter[str]](Counter), Counter[Layout | None]()
        """How many answers each partition's columns got, and how many of those that it replaces were used."""
        self.set_aside = {one.layout: list(one.set_aside) for one in decisions}
        """For each partition's next plan."""
        self._holders = {
            one.layout.folder: one.found.state.attempt if one.found.state else "" for one in decisions
        }
        self._saved: dict[tuple[Layout, int], list[int]] = {}

    def carry_over(
        self, plans: list[tuple[Decision, Plan]], earlier: list[Output], on_new_rows: Callable[[int], None]
    ) -> None:
        """Step by step, since a request can be made from the answers that an earlier step has just got.

        ``on_new_rows`` hears about how many rows find no answer for the first, from when one is sure to.
        """
        shards = [new for one, plan in plans for new in shards_of(plan, one.layout, one.new_files_of(plan))]
        unfinished = [(one, plan) for one, plan in plans if one.has_unanswered_shards]
        offers, resumes = list[Offer](), self._job.sink.checkpoint_config.resume_from_checkpoint
        for offer in self._own_offers():
            if offer.step is not None and not (resumes or offer.former_column):
                self._forget(offer)  # the user wants others in their place
            elif offer.step is not None and (shards or unfinished) and resumes:
                offers.append(offer)
            elif offer.must_be_stored:
                self._forget(offer)
                self._store(offer, offer.answers)
        others = [one for output in earlier if shards for one in self._offers.of_another_output(output)]
        begun = [shard for draft in unfinished if offers or others for shard in self._unpublished(*draft)]
        for step in range(len(self._job.steps)):
            own, theirs = ([one for one in some if one.step == step] for some in (offers, others))
            if theirs:
                self._leave_out_what_is_copied(step, theirs, own)
            if not (own or theirs):
                continue
            offered = Offered(self._storage, self._job, step, own + theirs)
            self._give(offered, shards, (lambda rows: None) if step else on_new_rows)
            self._top_up(offered, begun)
            for offer in (offer for offer in own if offer.must_be_stored):
                self._forget(offer)
                self._store(offer, offered.left_over(offer))
                self._store(offer, offered.lent(offer), offer.lent_to)

    def _look_up(self, offered: Offered, shard: FileShard) -> _Asked:
        stored = shard.answers(self._storage)
        (rows,) = replace(shard, steps=(offered.step,)).read_for(self._storage, self._job.steps, stored)
        return _Asked(shard, stored, offered.keys(shard, rows), {*rows.skipped, *rows.waiting})

    def _take(self, offered: Offered, asked: _Asked, answered: Iterable[int] = ()) -> list[pa.Table]:
        shard, name = asked.shard, self._job.steps[offered.step].output_column

        def count(offer: Offer, taken: int) -> None:
            self.rows_from[None if offer.is_stored else offer.owner] += taken
            self.rows_in[shard.layout][name] += taken

        return offered.take(shard, asked.keys, asked.unasked.union(answered), count)

    def _give(self, offered: Offered, shards: list[FileShard], on_new_rows: Callable[[int], None]) -> None:
        def write(asked: _Asked, saved: list[pa.Table]) -> None:
            if saved:
                asked.stored.write_keys(offered.step, asked.keys[0].keys)
                asked.stored.write(offered.step, pa.concat_tables(saved))
                self._note_saved(asked.shard, offered.step, saved)

        rows, seen, found = sum(shard.planned.rows for shard in shards), 0, 0
        for batch in a_few_at_a_time(shards):
            taken = [
                (one, self._take(offered, one)) for one in map_calls(partial(self._look_up, offered), batch)
            ]
            map_calls(lambda one: write(*one), taken)
            seen += sum(shard.planned.rows for shard in batch)
            found += sum(len(table) for _, saved in taken for table in saved)
            if new := max(rows - len(offered), (seen - found) * rows // max(seen, 1)):
                on_new_rows(new)

    def _note_saved(self, shard: FileShard, step: int, saved: list[pa.Table]) -> None:
        counts = self._saved.setdefault((shard.layout, shard.planned.number), [0] * len(self._job.steps))
        counts[step] = sum(map(len, saved))
        shard.planned.is_mostly_reused = min(counts) >= _MOSTLY * shard.planned.rows

    def _unpublished(self, decision: Decision, plan: Plan) -> Iterator[FileShard]:
        """Of the kept files, without those of a redo, which wants longer answers than were given."""
        done = take_inventory(self._storage, decision.layout, plan).done
        files = [file.model_copy(deep=True) for file in decision.kept]  # the stored plan shares their shards
        plan.files[: len(files)] = files
        shards = shards_of(plan, decision.layout, (file for file in files if not file.is_gone))
        return (one for one in shards if one.planned.number not in done and not one.planned.max_tokens)

    def _top_up(self, offered: Offered, shards: list[FileShard]) -> None:
        def look_up_if_readable(shard: FileShard) -> _Asked | None:
            with suppress(InputError):  # which is for its worker to report
                return self._look_up(offered, shard)
            return None

        for batch in a_few_at_a_time(shards):
            for asked in filter(None, map_calls(look_up_if_readable, batch)):
                answered = asked.stored.saved(offered.step)[ROW].to_pylist()
                if gained := self._take(offered, asked, answered):
                    keys, before = asked.keys[0].keys, asked.stored.keys(offered.step)
                    # Only the stored keys name the images that were seen.
                    for row in asked.keys[0].media.keys() & answered:
                        keys[row] = before[row] if before else unmatchable()
                    self._move_to_a_new_key(asked, offered.step, gained)

    def _move_to_a_new_key(self, asked: _Asked, gaining: int, gained: list[pa.Table]) -> None:
        """So that what a shard gains counts only once the plan is claimed."""
        old, shard, steps = asked.stored, asked.shard, range(len(self._job.steps))
        saved = [[old.saved(step), *(gained if step == gaining else ())] for step in steps]
        keys = [asked.keys[0].keys if step == gaining else old.keys(step) for step in steps]
        new = shard.planned.model_copy(update={"key": uuid.uuid4().hex})
        for step, own, tables in zip(steps, keys, saved, strict=True):
            if own:
                old.write_keys(step, own, new.key_of(step))
            if table := pa.concat_tables(tables):
                old.write(step, table, key=new.key_of(step))
            self._note_saved(shard, step, tables)
        shard.planned.key = new.key

    def _own_offers(self) -> Iterator[Offer]:
        """What is about to leave comes first."""
        stored = [(one, plan) for one in self._decisions if (plan := one.found.plan)]
        for one, old in stored:
            if one.replaced_files() or one.has_spare_answers:
                yield from self._offers.of_files(one.layout, old, one.replaced_files(), one.layout)
            if plan := one.given_up:
                yield from self._offers.of_files(one.layout, plan, plan.files_without(old.files), one.layout)
                yield from self._set_aside_since(one.layout, old, plan)
        for one, old in stored:
            yield from self._offers.set_aside(one.layout, old, self._on_offer(one.set_aside))

    def _on_offer(self, entries: list[SetAside]) -> list[SetAside]:
        return [made for made in entries if not made.lent_to or made.lent_to.items() & self._holders.items()]

    def _set_aside_since(self, layout: Layout, published: Plan, given_up: Plan) -> Iterator[Offer]:
        """Under the published settings, without the copies of that plan's own answers."""
        for own in self._offers.of_files(layout, published, published.files, None):
            before, since = (
                [made for made in self._on_offer(plan.set_aside) if made.settings == own.made.settings]
                for plan in (published, given_up)
            )
            if since := [made for made in since if made not in before]:
                held, copied = Held(), [made for made in before if made not in given_up.set_aside]
                held.note_all([own, *self._offers.set_aside(layout, published, copied)])
                for offer in self._offers.set_aside(layout, published, since[::-1]):
                    yield replace(offer, answers=map(held.others, offer.answers), is_stored=False)

    def _leave_out_what_is_copied(self, number: int, theirs: list[Offer], own: list[Offer]) -> None:
        """The samples that this output has taken from the earlier ones already."""
        if not draws_samples(self._job.steps[number]):
            return
        held = Held()
        for one in self._decisions:
            if one.kept and (plan := one.found.plan):
                without_spares = plan.model_copy(update={"spare": None})
                kept = self._offers.of_files(one.layout, without_spares, one.kept, None)
                held.note_all(offer for offer in kept if offer.step == number)
        for offer in own:
            offer.answers = map(held.noted, offer.answers)
        for offer in theirs:
            offer.answers = map(held.others, offer.answers)

    def _forget(self, offer: Offer) -> None:
        if offer.owner and offer.is_stored:
            self.set_aside[offer.owner].remove(offer.made)

    def _store(self, offer: Offer, answers: Iterable[pa.Table], lent_to: Iterable[str] = ()) -> None:
        assert offer.owner
        holders = {folder: self._holders[folder] for folder in lent_to}
        made = offer.made.model_copy(update={"key": uuid.uuid4().hex, "lent_to": holders})
        if offer.store.set_aside(made.key, answers):
            self.set_aside[offer.owner].append(made)
