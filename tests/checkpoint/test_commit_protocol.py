"""Crashes and pauses the real commit protocol at every one of its storage calls."""

import io
import itertools
import json
import queue
import threading
from contextlib import suppress

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_rayllm.engines.protocol import Choice, Completion, EngineLimits
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.storage import router
from airflow_provider_rayllm.planner.fingerprint import answer_settings
from airflow_provider_rayllm.planner.inputs import find_input
from airflow_provider_rayllm.planner.planner import Planner
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.runtime.accounts import PartitionAccount
from airflow_provider_rayllm.runtime.file_work import FileWork
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.status.partitions import read_partition
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.answers import Outcome, answer_table
from tests.support.memory_store import Intercepted, MemoryStore

pytestmark = pytest.mark.slow
ROWS = 5


@pytest.fixture(autouse=True, scope="module")
def one_call_at_a_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router, "CALLS_AT_ONCE", 1)
        yield


class Crash(BaseException):
    pass


def store_with_input():
    store = MemoryStore()
    store.write("/in/a.jsonl", "".join(json.dumps({"id": n, "q": "x"}) + "\n" for n in range(ROWS)).encode())
    return store


def attempt(store, model="old", generated=None):
    """One whole attempt, a call at a time. The new model also has fewer shards, which retires a file."""
    size = 2 if model == "old" else 3
    spec = JobSpec(
        model=model,
        input_path="/in",
        output_path="/out",
        input_column="q",
        overwrite=True,
        rows_per_shard=size,
    )
    job, wanted = spec.as_job(), Wanted(answer_settings(spec, model, {}), {})
    [work] = Planner(store, job, wanted, {}).plan(find_input(store, job))
    account, worker = PartitionAccount(work, lambda _: None), FileWork(job, Access())
    for shard in list(account.pending.values()):
        one, answers = shard.shard, work.claim.store
        worker.load(store, one)
        for row in sorted(set(range(one.planned.rows)) - worker.saved_rows(store, one)):
            if generated is not None:
                generated.append(one.planned.slice.first_row + row)
            outcome = Outcome(Completion(1, [Choice(model, "stop", 1)]))
            answers.chunks.write(one.key, answer_table(task_of(spec), answers.schema, [(row, outcome)]))
        marker = worker.publish(store, one, None, EngineLimits(1))
        shard.mark_published(marker)
    if work.claim:
        work.claim.complete(account.progress(), keep_chunks=False)


def crashed_at(store, call, **options):
    def crash(number):
        if number >= call:
            raise Crash

    try:
        attempt(Intercepted(store, crash), **options)
    except Crash:
        return True
    return False


def published(store):
    files = [file for file in store.list_folder("/out").files if file.path.endswith(".parquet")]
    tables = (pq.ParquetFile(io.BytesIO(store.read(file.path)[0])).read(use_threads=False) for file in files)
    return [(row["id"], row["response"]) for table in tables for row in table.to_pylist()]


def assert_whole(store, model=None):
    rows = published(store)
    assert rows == [(number, model or rows[0][1]) for number in range(ROWS)]
    assert store.stat("/out/_SUCCESS")


def assert_consistent(store):
    rows = published(store)
    assert len({number for number, _ in rows}) == len(rows), "a row is doubled"
    assert len({model for _, model in rows}) <= 1, "answers are mixed"
    if store.stat("/out/_SUCCESS") or read_partition(store, "/out").status == "complete":
        assert_whole(store)


def starting_from(history):
    store = store_with_input()
    if history == "old output":
        attempt(store)
    elif history == "half an old output":
        calls = itertools.count(1)
        while not published(store):
            store = store_with_input()
            assert crashed_at(store, next(calls))
        assert len(published(store)) < ROWS
    return store


@pytest.mark.parametrize("history", ["nothing", "old output", "half an old output"])
def test_a_crash_at_any_call_costs_at_most_the_row_in_flight(history):
    start = starting_from(history)
    for call in itertools.count(1):
        store, generated = MemoryStore(start.files), []
        if not crashed_at(store, call, model="new", generated=generated):
            break
        assert_consistent(store)
        attempt(store, "new", generated)
        assert_whole(store, "new")
        assert len(generated) <= ROWS + 1
        assert not [path for path in store.files if path.endswith(".chunk")]
    assert call > 40


@pytest.mark.parametrize("changes_back", [False, True])
def test_a_crash_at_any_call_while_answers_are_carried_over_loses_none_of_them(changes_back):
    def write_input(store, name, questions):
        store.delete("/in/a.jsonl")
        store.delete("/in/b.jsonl")
        store.write(
            name, "".join(json.dumps({"id": n, "q": q}) + "\n" for n, q in enumerate(questions)).encode()
        )

    start = MemoryStore()
    write_input(start, "/in/a.jsonl", "abcde")
    attempt(start)
    write_input(start, "/in/b.jsonl", "edXba")
    for call in itertools.count(1):
        store, generated = MemoryStore(start.files), []
        if not crashed_at(store, call, generated=generated):
            break
        assert_consistent(store)
        if changes_back and not store.stat("/out/_SUCCESS") and not generated:
            write_input(store, "/in/a.jsonl", "abcde")
            attempt(store, generated=generated)
            assert generated == []
        else:
            attempt(store, generated=generated)
            assert generated in ([2], [2, 2])
        assert_whole(store)
        assert not [path for path in store.files if path.endswith(".chunk")]
    assert call > 60


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["old", "new"]), st.integers(1, 95)), max_size=5))
def test_any_series_of_crashes_and_changes_ends_whole(series):
    store = store_with_input()
    for model, call in series:
        crashed_at(store, call, model=model)
        assert_consistent(store)
    attempt(store, "new")
    assert_whole(store, "new")


@pytest.mark.parametrize("model", ["old", "new"])
def test_an_attempt_that_wakes_up_at_any_call_cannot_spoil_its_successors_output(model):
    for call in itertools.count(1):
        store, taken_over = store_with_input(), []

        def let_a_successor_finish(number, call=call, store=store, taken_over=taken_over):
            if number == call:
                taken_over.append(read_partition(store, "/out").state is not None)
                attempt(store, model)

        with suppress(RayLLMError):
            attempt(Intercepted(store, let_a_successor_finish))
        if not taken_over:
            break
        # One that had not yet claimed the partition is not old: it is the later run, and may replace.
        assert_whole(store, model if taken_over[0] else None)
        generated = []
        attempt(store, published(store)[0][1], generated)
        assert generated == []
    assert call > 40


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["old", "new"]), min_size=3, max_size=3),
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 45)), min_size=2, max_size=8),
)
def test_attempts_that_interleave_in_any_way_leave_one_whole_output(models, turns):
    store = store_with_input()
    runs = [Stepped(store, model) for model in models]
    for index, calls in [*turns, *((index, 10**6) for index in range(3))]:
        runs[index].advance(calls)
    assert_consistent(store)
    assert_whole(store)


class Stepped:
    """An attempt on a thread that makes storage calls only when told to."""

    def __init__(self, store, model):
        self.allowed, self.turns, self.paused, self.ended = 0, queue.Queue(), queue.Queue(), False
        threading.Thread(target=self._run, args=(store, model), daemon=True).start()
        self.paused.get()

    def _run(self, store, model):
        try:
            with suppress(RayLLMError):
                attempt(Intercepted(store, self._wait), model)
        finally:
            self.ended = True
            self.paused.put(None)

    def _wait(self, number):
        if number > self.allowed:
            self.paused.put(None)
            self.allowed += self.turns.get()

    def advance(self, calls):
        if not self.ended:
            self.turns.put(calls)
            self.paused.get()
