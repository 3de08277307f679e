"""Takes each shard through its passes: it gives each to its engines' scheduler once the earlier ones end."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_rayllm.checkpoint.answer_store import weight_of
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.fence import SupersededError
from airflow_provider_rayllm.engines.protocol import VECTOR
from airflow_provider_rayllm.errors import InputError, RayLLMError, describe
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.planner.file_shard import FileShard
from airflow_provider_rayllm.planner.free_answers import Settled
from airflow_provider_rayllm.planner.passes import EngineGroup, Pass
from airflow_provider_rayllm.runtime.accounts import ShardAccount
from airflow_provider_rayllm.runtime.file_work import Unpublished
from airflow_provider_rayllm.runtime.messages import ShardFailure
from airflow_provider_rayllm.runtime.scheduler import Scheduler
from airflow_provider_rayllm.runtime.work import RowsMissingError, Saved
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.tasks import task_of


@dataclass(eq=False)
class _Route:
    account: ShardAccount
    rank: int
    done: set[Pass] = field(default_factory=set)
    lent: dict[Pass, _Loan] = field(default_factory=dict)
    waiting_for: set[Pass] = field(default_factory=set)
    """Those that it is ready for, and that are held."""
    on_drop: list[Callable[[], None]] = field(default_factory=list)
    turns: int = 0
    fresh_starts: int = 0


class _Loan:
    """One pass over one shard, as the scheduler's `Account`. Its rows are those of each step."""

    def __init__(
        self, router: Router, route: _Route, one: Pass, shard: FileShard, first_position: int
    ) -> None:
        self._router, self._route, self._pass, self._shard = router, route, one, shard
        self._account = account = route.account
        self.name, self.partition, self.is_taken_over = account.name, account.partition, account.is_taken_over
        self._names = {number: one.group.models[number].step.output_column for number in one.steps}
        self.rows, self.first_position = account.rows * len(one.steps), first_position
        self.saved_rows = sum(account.totals.of(name).rows for name in self._names.values())
        resumed = map(account.partition.resumed.of, self._names.values())
        self.has_answers = any(totals.rows > totals.failed + totals.skipped for totals in resumed)
        positions = (position - first_position for position in account.quarantined)
        self.quarantined = [position for position in positions if 0 <= position < self.rows]

    @property
    def shard(self) -> FileShard:
        if not self._shard.turn:
            return self._shard
        return replace(self._shard, is_the_last_pass=len(self._route.done) == len(self._router.passes) - 1)

    def mark_running(self) -> None:
        self._account.mark_running()

    def mark_interrupted(self) -> None:
        self._account.mark_interrupted()

    def add_saved(self, saved: Saved) -> None:
        totals = self._account.totals.of(name := self._names[saved.step]) + saved.totals
        if totals.rows <= self._account.rows:  # rows of a lost chunk come twice
            self._account.note_saved({name: totals})

    def mark_published(self, result: Marker | Unpublished) -> None:
        self._router.end_a_pass(self._route, self._pass, result)

    def mark_failed(self, failure: ShardFailure) -> None:
        del self._route.lent[self._pass]
        if failure.kind == "rows_missing" and self._shard.turn:
            self._router.start_afresh(self._route, failure.cause)
        else:
            self._router.fail(self._route, failure)


class Router:
    """A job without ``output_columns`` has one pass, and so all its shards are lent at the beginning."""

    def __init__(self, job: Job) -> None:
        self._job, self._routes, self._due = job, dict[ShardAccount, _Route](), OrderedDict[_Route, None]()
        self.schedulers = defaultdict[EngineGroup, Scheduler](lambda: Scheduler(job.sink.max_shard_retries))
        self._embedding_sizes: dict[int, int | None] = {}
        self._changed, self._busy = asyncio.Event(), 0
        self.held, self._one_more_waits = set[Pass](), asyncio.Event()
        """No shard is lent for these until their `release`, since a proxy must see all rows first."""
        self.on_lent: Callable[[EngineGroup], None] = lambda group: None

    def add(self, account: ShardAccount) -> None:
        self._routes[account] = _Route(account, len(self._routes))

    def __contains__(self, account: ShardAccount) -> bool:
        return account in self._routes

    async def all_waiting_for(self, one: Pass) -> list[ShardAccount]:
        """Returns once each has its earlier answers, and those for this pass that need no engine."""
        while not all(one in route.waiting_for for route in self._routes.values()):
            self._one_more_waits.clear()
            await self._one_more_waits.wait()
        return list(self._routes)

    def release(self, one: Pass) -> None:
        self.held.remove(one)
        for route in self._routes.values():
            route.waiting_for.discard(one)
            self._due[route] = None
        self._changed.set()

    def when_dropped(self, account: ShardAccount, call: Callable[[], None]) -> None:
        self._routes[account].on_drop.append(call)

    @contextmanager
    def about_to_lend(self) -> Iterator[None]:
        """Idle engines keep their room meanwhile."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1

    @property
    def is_finished(self) -> bool:
        return not self._routes

    @property
    def has_more_to_lend(self) -> bool:
        """Without any engine's help."""
        return bool(self._busy or self._due)

    def will_need(self, group: EngineGroup) -> bool:
        own = [one for one in self.passes if one.group is group]
        return any(one not in route.done for route in self._routes.values() for one in own)

    def rows_left_for(self, group: EngineGroup) -> int:
        names = [step.output_column for step in group.steps.values()]
        return sum(one.rows - one.totals.of(name).rows for one in self._routes for name in names)

    def begin(self, passes: Sequence[Pass]) -> None:
        self.passes, steps = passes, self._job.steps
        self._plain = {
            one for one in passes if not (one.after or any(steps[at].conditions for at in one.steps))
        } - self.held
        """Planning has done for these all that needs no engine."""
        self._vectors = {
            at for at, step in enumerate(steps) if task_of(step).pooling == VECTOR and not step.endpoint
        }
        # If engines start anyway, they also publish the shards that need no answer, side by side.
        lends_all = len(passes) == len(self._plain) == 1 and not all(
            self._is_answered(route, passes[0]) for route in self._routes.values()
        )
        for route in self._routes.values():
            for one in (one for one in passes if one in self._plain):
                self._lend(route, one) if lends_all else self._lend_unless_answered(route, one)
            if not lends_all:
                self._due[route] = None

    def _is_answered(self, route: _Route, one: Pass) -> bool:
        """Only an engine can tell the size of vectors that are all null."""
        for number in one.steps:
            totals = route.account.totals.of(self._job.steps[number].output_column)
            lacks_a_size = number in self._vectors and number not in self._embedding_sizes
            if totals.rows < route.account.rows or (
                lacks_a_size and totals.failed + totals.skipped == totals.rows
            ):
                return False
        return True

    def _lend_unless_answered(self, route: _Route, one: Pass) -> None:
        route.done.add(one) if self._is_answered(route, one) else self._lend(route, one)

    def _lend(self, route: _Route, one: Pass) -> None:
        route.turns += len(self.passes) > 1
        shard = replace(
            route.account.shard, steps=one.steps, turn=route.turns, embedding_sizes=self._embedding_sizes
        )
        before = sum(len(other.steps) for other in self.passes[: self.passes.index(one)])
        route.lent[one] = loan = _Loan(self, route, one, shard, before * route.account.rows)
        self.schedulers[one.group].add(loan, route.rank, len(one.steps))
        self.on_lent(one.group)

    def end_a_pass(self, route: _Route, one: Pass, result: Marker | Unpublished) -> None:
        del route.lent[one]
        if isinstance(result, Marker):
            self.drop(route.account)
            return route.account.mark_published(result)
        self._embedding_sizes |= dict.fromkeys(self._vectors.intersection(one.steps), result.embedding_size)
        route.done.add(one)
        self._due[route] = None
        self._changed.set()

    def fail(self, route: _Route, failure: ShardFailure) -> None:
        self.drop(route.account)
        route.account.mark_failed(failure)

    def start_afresh(self, route: _Route, cause: str) -> None:
        """Some chunk was lost. The others stay, and are found again."""
        route.fresh_starts += 1
        if route.fresh_starts > max(1, self._job.sink.max_shard_retries):
            return self.fail(route, ShardFailure("", None, "final", cause))
        self._take_back(route)
        route.done.clear()
        self._due[route] = None
        self._changed.set()

    def drop(self, account: ShardAccount) -> None:
        if route := self._routes.pop(account, None):
            self._take_back(route)
            for call in route.on_drop:
                call()
            self._one_more_waits.set()
            self._due.pop(route, None)
            self._changed.set()

    def _take_back(self, route: _Route) -> None:
        while route.lent:
            one, loan = route.lent.popitem()
            self.schedulers[one.group].drop(loan.shard.key)

    def quarantined(self) -> dict[ShardAccount, list[int]]:
        """The positions that are in doubt, counted through all of a shard's passes."""
        loans = {
            loan.shard.key: (route, loan) for route in self._routes.values() for loan in route.lent.values()
        }
        found = defaultdict[ShardAccount, list[int]](list)
        for row in (
            row for one in self.schedulers.values() for row in one.quarantine.known() if row.shard in loans
        ):
            route, loan = loans[row.shard]
            found[route.account].append(loan.first_position + row.position)
        return found

    async def run(
        self, settle: Callable[[FileShard], Settled | None], publish: Callable[[FileShard], Marker]
    ) -> None:
        """Does the driver's part, a few shards at a time, until every shard has ended."""

        def attempt(shard: FileShard) -> Settled | Marker | RayLLMError:
            try:
                found = settle(shard) if shard.steps else publish(shard)
            except (RowsMissingError, SupersededError, InputError) as error:
                return error
            return found or RowsMissingError("The checkpoint of an earlier column is missing or damaged.")

        while self._routes:
            self._changed.clear()
            if not (batch := self._next_batch()):
                await self._changed.wait()
                continue
            starts = [route.fresh_starts for route, _, _ in batch]
            with self.about_to_lend():
                results = await asyncio.to_thread(map_calls, attempt, [shard for _, _, shard in batch])
            for (route, one, _), before, result in zip(batch, starts, results, strict=True):
                if route.account in self._routes and route.fresh_starts == before:
                    self._go_on(route, one, result)

    def _next_batch(self) -> list[tuple[_Route, Pass | None, FileShard]]:
        """For each shard a pass that is ready, or none if it only has to be published."""
        batch, weight = list[tuple[_Route, Pass | None, FileShard]](), 0.0
        while self._due and weight < 1:
            route, _ = self._due.popitem(last=False)
            waiting = (
                one for one in self.passes if one not in {*route.done, *route.lent, *route.waiting_for}
            )
            ready = next((one for one in waiting if route.done.issuperset(one.after)), None)
            if ready or len(route.done) == len(self.passes):
                steps, sizes = ready.steps if ready else (), dict(self._embedding_sizes)
                batch.append(
                    (route, ready, shard := replace(route.account.shard, steps=steps, embedding_sizes=sizes))
                )
                weight += weight_of(shard.file, shard.planned)
        return batch

    def _go_on(self, route: _Route, one: Pass | None, result: Settled | Marker | RayLLMError) -> None:
        if isinstance(result, Marker):
            self.drop(route.account)
            route.account.mark_published(result)
        elif isinstance(result, RowsMissingError):
            self.start_afresh(route, str(result))
        elif isinstance(result, RayLLMError):
            kind: Any = "superseded" if isinstance(result, SupersededError) else "final"
            self.fail(route, ShardFailure("", None, kind, describe(result), result.code))
        elif one:
            route.account.note_still_saved(result.before)
            route.account.note_saved(result.after)
            route.account.partition.reused_later += result.reused
            if one in self.held:
                route.waiting_for.add(one)
                self._one_more_waits.set()
            else:
                self._lend_unless_answered(route, one)
            self._due[route] = None
            self._due.move_to_end(route, last=False)  # so that partitions end in their order
