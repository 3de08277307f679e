"""Finds poison rows, which kill engines, with few starts and without blaming a healthy row."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from airflow_provider_rayllm.runtime.pool.failure import EngineFailure

# A killed process looks the same whether a row crashed it or someone else did, so that takes more proof.
_FAILURES_UNTIL_QUARANTINE = {"stalled": 1, "died": 2, "killed": 3}
_KILLS_OF_A_POISON_ROW = 3
_DOUBLE_AFTER_SECONDS = 30
_MOST_UNPROVEN = 32


class Row(NamedTuple):
    shard: str
    position: int


class Quarantine:
    """Rows that were in flight at failures run with an engine to themselves.

    One that kills its engine there is confirmed as a poison row once an engine in the same slot of the pool
    answers some other row, which a broken GPU never does.
    """

    def __init__(self) -> None:
        self._waiting: deque[Row] = deque()
        self._running: set[Row] = set()
        self._failures, self._failures_alone = Counter[Row](), Counter[Row]()
        self._unconfirmed: defaultdict[int, dict[Row, str]] = defaultdict(dict)
        self._since: float | None = None
        self._found_one = self._deaths_have_a_cause = False

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def known(self) -> list[Row]:
        """Every row that is in doubt, the likeliest first. Give them to `add` in the next try."""
        unconfirmed = [row for rows in self._unconfirmed.values() for row in rows]
        return list(dict.fromkeys([*unconfirmed, *self._running, *self._waiting, *reversed(self._failures)]))

    def add(self, rows: Iterable[Row]) -> None:
        self._waiting.extend(rows)

    def after_a_failure_among(self, rows: Sequence[Row], failure: EngineFailure) -> set[Row]:
        """``rows`` were in flight, in the order of sending. Returns those that are quarantined now."""
        if failure.kind not in _FAILURES_UNTIL_QUARANTINE:
            return set()
        self._failures.update(rows)
        is_expected = failure.kind == "died" and self._deaths_have_a_cause
        enough = 1 if is_expected else _FAILURES_UNTIL_QUARANTINE[failure.kind]
        quarantined = [row for row in rows if self._failures[row] >= enough]
        self._waiting.extend(reversed(quarantined))  # a row mostly kills in its first step
        return set(quarantined)

    def next_group(self, now: float) -> list[Row]:
        """One row. If single rows take longer than a few starts would, ever more at once."""
        self._since = now if self._since is None else self._since
        size = 2 ** min(int((now - self._since) / _DOUBLE_AFTER_SECONDS), 16)
        group = [self._waiting.popleft() for _ in range(min(size, len(self._waiting)))]
        self._running.update(group)
        return group

    def clear(self, rows: Iterable[Row]) -> None:
        """They went through an engine, and it lives."""
        for row in rows if self._failures or self._running else ():
            del self._failures[row]
            if self._failures_alone.pop(row, 0):
                self._deaths_have_a_cause = False
            if row in self._running:
                self._running.remove(row)
                self._close_if_done()

    def put_back(self, group: Sequence[Row]) -> None:
        self._running.difference_update(group)
        self._waiting.extendleft(reversed(group))

    def after_a_failure_of(
        self, group: Sequence[Row], failure: EngineFailure, slot: int, first: bool
    ) -> None:
        """``group`` had the engine to itself. ``first`` says that the engine had been given nothing else."""
        self._since = None
        if len(group) > 1 or failure.kind not in _FAILURES_UNTIL_QUARANTINE:
            return self.put_back(group)
        [row] = group
        self._failures_alone[row] += 1
        if failure.kind == "killed":
            is_proven = self._failures_alone[row] >= _KILLS_OF_A_POISON_ROW
        else:
            is_proven = first or self._deaths_have_a_cause
        if not is_proven:
            return self.put_back(group)
        self._running.discard(row)
        self._unconfirmed[slot][row] = failure.cause
        self._found_one = self._deaths_have_a_cause = True
        self._close_if_done()

    def _close_if_done(self) -> None:
        if not (self._waiting or self._running):
            self._deaths_have_a_cause &= self._found_one
            self._found_one, self._since = False, None

    def is_in_doubt(self, slot: int) -> bool:
        """Its engines may die of any row, so they should try ordinary ones."""
        return bool(self._unconfirmed[slot])

    def is_unconfirmed(self, row: Row, slot: int) -> bool:
        """So many in a row say more against the slot than against the rows, and do not count."""
        return row in self._unconfirmed[slot] and len(self._unconfirmed[slot]) <= _MOST_UNPROVEN

    def confirm(self, slot: int | None = None) -> dict[Row, str]:
        """The rows that killed an engine in this slot, or in any. Each has the engine's last words."""
        slots = list(self._unconfirmed) if slot is None else [slot]
        poison = {row: cause for one in slots for row, cause in self._unconfirmed.pop(one, {}).items()}
        for row in poison:
            del self._failures[row], self._failures_alone[row]
        return poison

    def withdraw(self, slot: int | None = None) -> None:
        """What this slot, or any, saw proves nothing."""
        self.add(self.confirm(slot))
