"""The scheduler's decisions, with no worker, no storage and no clock."""

from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_rayllm.checkpoint.documents import Totals
from airflow_provider_rayllm.runtime.messages import Report, ShardFailure
from airflow_provider_rayllm.runtime.poison_rows import Row
from airflow_provider_rayllm.runtime.pool.failure import EngineFailure, RestartBudget, Service
from airflow_provider_rayllm.runtime.scheduler import Holder, Scheduler
from airflow_provider_rayllm.runtime.work import Saved


def account(key, rows, partition=0, **fields):
    fields = {"saved_rows": 0, "is_taken_over": False, "has_answers": False, "quarantined": [], **fields}
    return Mock(shard=SimpleNamespace(key=key), rows=rows, partition=partition, **fields)


def scheduler_of(*accounts, clock=lambda: 0):
    scheduler = Scheduler(max_shard_retries=1, clock=clock)
    for one in accounts:
        scheduler.add(one)
    return scheduler


def holder(slot=0):
    return Holder(slot, lease_rows=8, window_rows=20, smallest_lease=4)


def given_to(scheduler, holder, rows=8):
    return [(lease.shard.key, list(lease.positions)) for lease in scheduler.orders_for(holder, rows).leases]


def settle(scheduler, holder):
    scheduler.record(holder, Report(settled=list(holder.leases)))


def test_each_engine_stays_in_a_shard_of_its_own_and_the_last_rows_are_shared():
    scheduler, first, second = scheduler_of(account("a", 40), account("b", 8)), holder(0), holder(1)
    assert given_to(scheduler, first) == [("a", [*range(8)])]
    assert given_to(scheduler, second) == [("b", [*range(8)])]
    scheduler.engines = 2
    assert given_to(scheduler, second, rows=1) == [("a", [8, 9, 10, 11])]


@pytest.mark.parametrize(("saved", "length"), [(10, 8), (75, 32), (99, 64)])
def test_a_lease_is_longer_where_most_rows_are_saved(saved, length):
    scheduler = scheduler_of(account("a", 100, saved_rows=saved))
    assert given_to(scheduler, holder()) == [("a", [*range(length)])]


def test_an_engine_helps_to_finish_an_earlier_partition_before_it_opens_the_next():
    scheduler = scheduler_of(account("a", 100, partition=1), account("b", 100, partition=2))
    assert [given_to(scheduler, holder(slot))[0][0] for slot in range(6)] == [*"aaabbb"]


def test_a_shard_is_published_once_every_row_is_saved_and_again_if_that_worker_is_lost():
    scheduler, first, second = scheduler_of(shard := account("a", 10)), holder(), holder(1)
    given_to(scheduler, first)
    settle(scheduler, first)
    assert scheduler.orders_for(first, 8).publish == []
    settle(scheduler, first)
    assert scheduler.orders_for(first, 8).publish == [shard.shard]
    scheduler.take_back(first, EngineFailure("lost", "gone"))
    shard.mark_interrupted.assert_called_once()
    assert scheduler.orders_for(second, 8).publish == [shard.shard]
    scheduler.record(second, Report(published={"a": "marker"}))
    shard.mark_published.assert_called_once_with("marker")
    assert scheduler.is_finished


def test_a_shard_that_cannot_be_read_waits_is_tried_again_and_then_fails_alone():
    now, bad = [0], account("bad", 16)
    scheduler, worker = scheduler_of(bad, account("good", 8), clock=lambda: now[0]), holder()

    def fail_its_leases():
        leases = [lease.id for lease in worker.leases.values() if lease.shard.key == "bad"]
        scheduler.record(
            worker, Report(shard_failures=[ShardFailure("bad", id, "retryable", "no") for id in leases])
        )

    given_to(scheduler, worker, rows=16)
    fail_its_leases()
    assert [key for key, _ in given_to(scheduler, worker, rows=99)] == ["good"]
    bad.mark_failed.assert_not_called()
    now[0] = 60
    assert [key for key, _ in given_to(scheduler, worker, rows=99)] == ["bad", "bad"]
    fail_its_leases()
    bad.mark_failed.assert_called_once()
    assert given_to(scheduler, worker) == []


def test_quarantined_rows_run_alone_and_in_growing_groups_when_that_takes_long():
    now, shard = [0], account("a", 100, quarantined=[*range(50, 100)])
    scheduler, worker, sizes = scheduler_of(shard, clock=lambda: now[0]), holder(), []
    for now[0] in (0, 10, 35, 65, 95):
        [(_, positions)] = given_to(scheduler, worker)
        assert given_to(scheduler, worker) == []
        sizes.append(len(positions))
        settle(scheduler, worker)
    assert sizes == [1, 1, 2, 4, 8]


def simulate(rows, failure_at, slots=1, window=20):
    """Engines that take their rows in windows. `failure_at(slot, row, answered)` says what ends one."""
    scheduler, errors, answers, starts = scheduler_of(account("a", rows)), set(), Counter(), slots
    engines = {slot: (holder(slot), RestartBudget(8)) for slot in range(slots)}
    for _ in range(100 * rows):
        for slot, (worker, budget) in list(engines.items()):
            orders = scheduler.orders_for(worker, window)
            sent = [row for lease in orders.leases if not lease.give_up for row in lease.positions]
            sent, done, failure = [row for row in sent if row not in answers], [], None
            for row in sent:
                if failure := failure_at(slot, row, worker.rows_saved + len(done)):
                    break
                done.append(row)
            if failure not in ("killed", "lost"):
                answers.update(done)
                given_up = [row for lease in orders.leases if lease.give_up for row in lease.positions]
                errors.update(given_up)
                saved = [Saved("a", Totals(rows=len(done) + len(given_up), failed=len(given_up)))]
                settled = [lease.id for lease in orders.leases if lease.give_up or not failure]
                published = {shard.key: None for shard in orders.publish}
                scheduler.record(worker, Report(saved=saved, settled=settled, published=published))
            if failure:
                ended = EngineFailure(failure, "cause")
                scheduler.take_back(worker, ended, [Row("a", row) for row in sent[len(done) :]])
                engines[slot], starts = (holder(slot), budget), starts + 1
                if budget.after(Service(ended, 0, worker.rows_saved / window, worker.found_a_poison_row)):
                    scheduler.quarantine.withdraw(slot)
                    del engines[slot]
        if scheduler.is_finished or not engines:
            assert set(answers.values()) <= {1}
            assert not scheduler.is_finished or len(answers) + len(errors) == rows
            return SimpleNamespace(finished=scheduler.is_finished, errors=errors, starts=starts)
    raise AssertionError("it never ends")


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sets(st.integers(0, 299), min_size=1, max_size=20), st.sampled_from([8, 20, 160]))
def test_exactly_the_rows_that_kill_engines_are_found_at_two_starts_each(bad, window):
    result = simulate(300, lambda _, row, __: "died" if row in bad else None, window=window)
    assert (result.finished, result.errors) == (True, bad)
    assert result.starts <= 2 * len(bad) + 5


@pytest.mark.parametrize("kind", ["died", "stalled"])
@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("first", [0, 100, 280])
def test_twenty_adjacent_rows_are_found(kind, slots, first):
    bad = set(range(first, first + 20))
    result = simulate(300, lambda _, row, __: kind if row in bad else None, slots)
    assert (result.finished, result.errors, result.starts <= 45) == (True, bad, True)


def test_a_row_that_crashes_the_process_is_found_but_only_after_more_than_five_losses():
    result = simulate(100, lambda _, row, __: "killed" if row == 42 else None)
    assert (result.finished, result.errors, 7 <= result.starts <= 8) == (True, {42}, True)


def test_a_lost_machine_is_never_a_rows_fault():
    result = simulate(100, lambda _, row, __: "lost" if row == 42 else None)
    assert (result.finished, result.errors) == (False, set())


def test_a_process_that_lived_on_with_a_row_was_not_killed_by_it():
    scheduler = scheduler_of(account("a", 1, quarantined=[0], has_answers=True))
    for _ in range(10):
        [lease] = scheduler.orders_for(worker := holder(), 8).leases
        assert lease.give_up is None
        scheduler.record(worker, Report(oldest_request_seconds=5))
        scheduler.take_back(worker, EngineFailure("killed", "cause"))


@pytest.mark.parametrize("answers_each", [0, 1, 3, 19, 50])
def test_no_row_is_blamed_for_engines_that_wear_out(answers_each):
    result = simulate(300, lambda _, __, answered: "died" if answered >= answers_each else None)
    assert (result.finished, result.errors) == (answers_each == 50, set())


def test_no_row_is_blamed_for_one_broken_gpu_among_good_ones():
    result = simulate(2000, lambda slot, *_: "died" if slot == 0 else None, slots=3)
    assert (result.finished, result.errors) == (True, set())


def test_the_turns_of_a_large_shard_that_was_dropped_are_passed_over():
    scheduler, worker = scheduler_of(account("a", 9), account("b", 20_000)), holder()
    scheduler.interleave([*(("a", at) for at in range(8)), *(("b", at) for at in range(20_000)), ("a", 8)])
    given_to(scheduler, worker)
    scheduler.drop("b")
    assert given_to(scheduler, worker) == [("a", [8])]
