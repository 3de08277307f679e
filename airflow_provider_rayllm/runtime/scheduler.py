"""Decides which worker gets which rows, and what happens to them when something fails."""

import bisect
import itertools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from airflow_provider_rayllm.runtime.messages import Lease, Orders, Report, ShardFailure
from airflow_provider_rayllm.runtime.poison_rows import Quarantine, Row
from airflow_provider_rayllm.runtime.pool.failure import EngineFailure
from airflow_provider_rayllm.runtime.work import Saved, ShardRef

log = logging.getLogger(__name__)

_MOST_STRETCH = 8
_MOST_ROWS_IN_PUBLISHING = 40_000
# A process that lived on with a row for longer was more likely killed from outside than by the row.
_CRASHES_WITHIN_SECONDS = 2


class Account(Protocol):
    """Where the driver keeps what becomes of one shard."""

    name: str
    rows: int
    partition: Any
    saved_rows: int
    """When it is added."""
    is_taken_over: bool
    """Another run may save more of its rows, until it notices."""
    has_answers: bool
    """Some engine has answered rows of this run before."""
    quarantined: list[int]
    """Positions that an earlier try had in doubt."""

    @property
    def shard(self) -> ShardRef: ...

    def mark_running(self) -> None: ...

    def mark_interrupted(self) -> None:
        """Its worker was lost while it published, and so may yet write."""

    def add_saved(self, saved: Saved) -> None: ...

    def mark_published(self, result: Any) -> None: ...

    def mark_failed(self, failure: ShardFailure) -> None: ...


@dataclass(eq=False)
class _Shard:
    key: str
    account: Account
    revision: int
    fresh: Sequence[int]
    """The positions that were never leased."""
    unsettled: int
    rank: int
    together: int
    workers: int = 0
    failures: int = 0
    turns: deque[str] = field(default_factory=deque)
    """One for all shards that are interleaved: for each fresh position, whose it is."""


@dataclass(frozen=True)
class _Returned:
    key: str
    positions: Sequence[int]
    due: float = 0
    give_up: str | None = None


@dataclass(eq=False)
class Holder:
    """What one engine has been given."""

    slot: int
    lease_rows: int
    window_rows: int
    smallest_lease: int
    leases: dict[int, Lease] = field(default_factory=dict)
    publishing: set[str] = field(default_factory=set)
    shard: _Shard | None = None
    quarantined: list[Row] = field(default_factory=list)
    """They have the engine to themselves."""
    takes_quarantined: bool = False
    rows_given: int = 0
    rows_saved: int = 0
    found_a_poison_row: bool = False
    oldest_request_seconds: float = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.leases or self.publishing)


class Scheduler:
    def __init__(self, max_shard_retries: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_shard_retries, self._clock = max_shard_retries, clock
        self._pending: dict[str, _Shard] = {}
        self._unopened, self._open = deque[_Shard](), list[_Shard]()
        self._returned: list[_Returned] = []
        self._publishable: list[tuple[float, str]] = []
        self._ids, self._has_answers = itertools.count(), False
        self.quarantine = Quarantine()
        self.unleased_rows = 0
        self.engines = 1
        """How many will share the rows."""

    def add(self, account: Account, rank: int = 0, together: int = 1) -> None:
        """A lower ``rank`` goes first. A lease takes ``together`` positions at a time, those of one row."""
        key, quarantined = account.shard.key, set(account.quarantined)
        fresh: Sequence[int] = range(account.rows)
        unsettled = account.rows
        if account.saved_rows == account.rows:
            fresh, unsettled = (), 0
            self._publishable.append((0, key))
        elif quarantined:
            fresh = [position for position in fresh if position not in quarantined]
            self.quarantine.add(Row(key, position) for position in account.quarantined)
        revision = int(account.saved_rows > 0 or account.is_taken_over)
        self._pending[key] = shard = _Shard(key, account, revision, fresh, unsettled, rank, together)
        if self._unopened and self._unopened[-1].rank > rank:
            bisect.insort(self._unopened, shard, key=lambda one: one.rank)
        else:
            self._unopened.append(shard)
        self.unleased_rows += len(fresh)
        self._has_answers |= account.has_answers

    @property
    def is_finished(self) -> bool:
        return not self._pending

    def upcoming(self, index: int) -> ShardRef | None:
        return self._unopened[index % len(self._unopened)].account.shard if self._unopened else None

    def unopened(self) -> list[Account]:
        return [shard.account for shard in self._unopened if shard.fresh]

    def interleave(self, order: Iterable[tuple[str, int]]) -> None:
        """Those of these shards' positions that are still fresh go in this order."""
        positions: defaultdict[str, list[int]] = defaultdict(list)
        fresh: dict[str, set[int]] = {}
        turns = deque[str]()
        for key, position in order:
            if key not in fresh:
                fresh[key] = set(self._pending[key].fresh if key in self._pending else ())
            if position in fresh[key]:
                positions[key].append(position)
                turns.append(key)
        for key, ordered in positions.items():
            shard = self._pending[key]
            shard.fresh, shard.turns = [*ordered, *sorted(fresh[key].difference(ordered))], turns

    def orders_for(self, holder: Holder, wanted_rows: int) -> Orders:
        now = self._clock()
        due = self._take_publishable(holder, now)
        leases = self._leases_for(holder, wanted_rows, now)
        holder.leases.update((lease.id, lease) for lease in leases)
        holder.rows_given += sum(len(lease.positions) for lease in leases)
        return Orders(leases, [self._pending[key].account.shard for key in due])

    def _take_publishable(self, holder: Holder, now: float) -> list[str]:
        """A worker holds each shard that it publishes in memory."""
        rows = sum(self._pending[key].account.rows for key in holder.publishing if key in self._pending)
        due, waiting = [], []
        for at, key in self._publishable:
            if key in self._pending and (at > now or rows >= _MOST_ROWS_IN_PUBLISHING):
                waiting.append((at, key))
            elif key in self._pending:
                due.append(key)
                rows += self._pending[key].account.rows
        self._publishable = waiting
        holder.publishing.update(due)
        return due

    def _leases_for(self, holder: Holder, wanted_rows: int, now: float) -> list[Lease]:
        has_other_rows = self._has_ordinary_rows()
        if not (holder.leases or has_other_rows or self.quarantine):
            self._judge_without_proof(holder)
        if not holder.leases:
            holder.takes_quarantined = bool(self.quarantine)
        if holder.takes_quarantined and self.quarantine:
            if holder.leases:
                return []
            if self._returned and self._returned[0].give_up and (verdict := self._take_returned(now)):
                return [verdict]
            if not (has_other_rows and self.quarantine.is_in_doubt(holder.slot)):
                return self._lease_quarantined(holder, now)
            wanted_rows = 1
        leases = []
        while wanted_rows > 0 and not holder.quarantined:
            returned = self._take_returned(now)
            if not (more := [returned] if returned else self._take_fresh(holder)):
                break
            leases += more
            wanted_rows -= sum(len(lease.positions) for lease in more)
        return leases

    def _has_ordinary_rows(self) -> bool:
        return bool(self.unleased_rows) or any(not one.give_up for one in self._returned)

    def _lease(self, shard: _Shard, positions: Sequence[int], give_up: str | None = None) -> Lease:
        shard.account.mark_running()
        return Lease(next(self._ids), shard.account.shard, positions, shard.revision, give_up)

    def _lease_quarantined(self, holder: Holder, now: float) -> list[Lease]:
        while self.quarantine and not holder.quarantined:
            group = self.quarantine.next_group(now)
            holder.quarantined = [row for row in group if row.shard in self._pending]
            self.quarantine.clear(set(group) - set(holder.quarantined))
        positions = defaultdict(list)
        for row in holder.quarantined:
            positions[row.shard].append(row.position)
        return [self._lease(self._pending[key], some) for key, some in positions.items()]

    def _take_returned(self, now: float) -> Lease | None:
        for one in self._returned:
            if one.due <= now:
                self._returned.remove(one)
                return self._lease(self._pending[one.key], one.positions, one.give_up)
        return None

    def _take_fresh(self, holder: Holder) -> list[Lease]:
        leases: list[Lease] = []
        while not leases:  # the turns of a shard that was dropped give none
            if not (holder.shard and (holder.shard.fresh or holder.shard.turns)):
                holder.shard = self._next_shard(holder)
                if holder.shard is None:
                    return []
                holder.shard.workers += 1
            account, turns = holder.shard.account, holder.shard.turns
            # A worker skips the saved rows, so a lease must be longer to be worth its round trip.
            stretch = 1 if turns else min(_MOST_STRETCH, account.rows // (account.rows - account.saved_rows))
            rows = stretch * holder.lease_rows
            if self.engines > 1:  # leases shrink towards the end, so that all engines finish together
                rows = min(rows, max(holder.smallest_lease, self.unleased_rows // (4 * self.engines)))
            if not turns:
                return [self._lease_fresh(holder.shard, rows + -rows % holder.shard.together)]
            runs = itertools.groupby([turns.popleft() for _ in range(min(rows, len(turns)))])
            shards = [(self._pending.get(key), len(list(run))) for key, run in runs]
            leases = [self._lease_fresh(shard, count) for shard, count in shards if shard and shard.fresh]
        return [replace(lease, is_interleaved=True) for lease in leases]

    def _lease_fresh(self, shard: _Shard, rows: int) -> Lease:
        positions, shard.fresh = shard.fresh[:rows], shard.fresh[rows:]
        self.unleased_rows -= len(positions)
        return self._lease(shard, positions)

    def _next_shard(self, holder: Holder) -> _Shard | None:
        if not self.unleased_rows:
            return None
        self._open = [shard for shard in self._open if shard.fresh]
        while self._unopened and not self._unopened[0].fresh:
            self._unopened.popleft()
        if not self._unopened:
            return max(self._open, key=lambda shard: len(shard.fresh) / (shard.workers + 1))
        # Joining costs reading the shard again. That is worth it to finish an earlier partition first.
        for shard in self._open:
            is_earlier = shard.account.partition is not self._unopened[0].account.partition
            has_enough = len(shard.fresh) / (shard.workers + 1) >= holder.window_rows
            if not shard.workers or (is_earlier and has_enough):
                return shard
        self._open.append(self._unopened.popleft())
        return self._open[-1]

    def record(self, holder: Holder, report: Report) -> None:
        holder.oldest_request_seconds = report.oldest_request_seconds
        for saved in report.saved:
            holder.rows_saved += saved.totals.rows
            if saved.totals.rows > saved.totals.failed:
                self._has_answers = True
                self._give_up_on(self.quarantine.confirm(holder.slot), holder)
            if shard := self._pending.get(saved.key):
                shard.account.add_saved(saved)
        for lease_id in report.settled:
            lease = self._end_lease(holder, lease_id)
            if shard := self._pending.get(lease.shard.key):
                shard.unsettled -= len(lease.positions)
                if not shard.unsettled:
                    self._publishable.append((0, shard.key))
        for key, result in report.published.items():
            holder.publishing.discard(key)
            if shard := self._pending.pop(key, None):
                shard.account.mark_published(result)
        for failure in report.shard_failures:
            self._handle(holder, failure)

    def _end_lease(self, holder: Holder, lease_id: int) -> Lease:
        lease = holder.leases.pop(lease_id)
        self.quarantine.clear(_rows_of(lease))
        holder.quarantined = [row for row in holder.quarantined if row.shard != lease.shard.key]
        return lease

    def _handle(self, holder: Holder, failure: ShardFailure) -> None:
        lease = None if failure.lease is None else self._end_lease(holder, failure.lease)
        if lease is None:
            holder.publishing.discard(failure.key)
        if (shard := self._pending.get(failure.key)) is None:
            return
        if lease is None or lease.revision == shard.revision:  # the other leases of one failure count once
            shard.failures, shard.revision = shard.failures + 1, shard.revision + 1
            if failure.kind in ("final", "superseded") or shard.failures > self._max_shard_retries:
                self.drop(shard.key)
                return shard.account.mark_failed(failure)
            log.warning("Shard %s is tried again. %s", shard.account.name, failure.cause)
        due = self._clock() + min(0.5 * 2**shard.failures, 30)
        if lease is not None:
            self._returned.append(_Returned(shard.key, lease.positions, due, lease.give_up))
        elif failure.kind == "rows_missing":
            shard.fresh, shard.unsettled, shard.workers = range(shard.account.rows), shard.account.rows, 0
            self.unleased_rows += shard.unsettled
            self._open.append(shard)
        else:
            self._publishable.append((due, shard.key))

    def drop(self, key: str) -> None:
        if shard := self._pending.pop(key, None):
            self.unleased_rows -= len(shard.fresh)
            shard.fresh = ()
            self._returned = [one for one in self._returned if one.key != key]

    def take_back(self, holder: Holder, failure: EngineFailure | None, in_flight: Sequence[Row] = ()) -> None:
        """The engine is gone. Its rows go to the others."""
        if holder.shard:
            holder.shard.workers = max(0, holder.shard.workers - 1)
        for key in holder.publishing & self._pending.keys():
            self._pending[key].account.mark_interrupted()
            self._publishable.append((0, key))
        quarantined = self._to_quarantine(holder, failure, in_flight) if failure else set()
        for lease in holder.leases.values():
            if shard := self._pending.get(lease.shard.key):
                shard.revision += 1
                if others := [row.position for row in _rows_of(lease) if row not in quarantined]:
                    self._returned.append(_Returned(shard.key, others, give_up=lease.give_up))
        # With no other rows left to prove the engine on, an unconfirmed row is as far as a start can get.
        if holder.quarantined and self._has_answers and not self._has_ordinary_rows():
            holder.found_a_poison_row |= self.quarantine.is_unconfirmed(holder.quarantined[0], holder.slot)

    def _to_quarantine(self, holder: Holder, failure: EngineFailure, in_flight: Sequence[Row]) -> set[Row]:
        if failure.kind == "killed":  # the process took with it which rows were in flight
            leases = [lease for lease in holder.leases.values() if not lease.give_up]
            is_prompt = holder.oldest_request_seconds < _CRASHES_WITHIN_SECONDS
            may_be_to_blame = is_prompt if holder.quarantined else not holder.rows_saved
            in_flight = [row for lease in leases for row in _rows_of(lease)] if may_be_to_blame else []
        if not holder.quarantined:
            return self.quarantine.after_a_failure_among(in_flight, failure)
        if in_flight:
            first = holder.rows_given == len(holder.quarantined)
            self.quarantine.after_a_failure_of(holder.quarantined, failure, holder.slot, first)
        else:
            self.quarantine.put_back(holder.quarantined)
        return set(holder.quarantined)

    def _judge_without_proof(self, holder: Holder) -> None:
        if self._has_answers:
            self._give_up_on(self.quarantine.confirm(), holder)
        else:
            self.quarantine.withdraw()

    def _give_up_on(self, poison: dict[Row, str], holder: Holder) -> None:
        for row, cause in poison.items():
            if row.shard in self._pending:
                error = f"This row kept killing the engine. {cause}"
                self._returned.insert(0, _Returned(row.shard, [row.position], give_up=error))
                holder.found_a_poison_row = True


def _rows_of(lease: Lease) -> Iterable[Row]:
    return (Row(lease.shard.key, position) for position in lease.positions)
