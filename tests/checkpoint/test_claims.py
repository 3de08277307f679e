"""Who gets the partitions when runs meet, and what a claim costs."""

import asyncio
import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.checkpoint.fence import SupersededError
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.inputs import find_input
from airflow_provider_rayllm.planner.planner import Planner
from airflow_provider_rayllm.planner.retry import plan_retry
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.planner.work import release
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest, RetrySpec
from airflow_provider_rayllm.status.partitions import read_partitions
from tests.support.jobs import attempt_for
from tests.support.memory_store import Intercepted, MemoryStore, registered, write_partitions

SETTINGS = {"model": "m", "output_format": "parquet"}


def plan(store):
    job = JobSpec(model="m", input_path="/in", output_path="/out", input_column="question").as_job()
    return Planner(store, job, Wanted(SETTINGS, {}), {}).plan(find_input(store, job))


def retry(store):
    # Naming the shards makes it take over from a live run.
    spec = RetrySpec(output_path="/out", shards=[f"part={part:04d}/part-000000" for part in range(12)])
    model = SimpleNamespace(settings=SETTINGS, adapters_under_root={})
    [group] = plan_retry(store, spec, lambda job: [model], time.time(), spread=None)
    return group.partitions


def owners(store):
    return [partition.state.attempt for partition in read_partitions(store, "/out")]


def attempts(works):
    return [work.claim.fence.attempt for work in works]


def jittered(store, seed, seconds):
    dice = random.Random(seed)
    return Intercepted(store, lambda _: time.sleep(seconds * dice.random() ** 4))


@pytest.fixture
def store():
    write_partitions(store := MemoryStore(), "", 12)
    return store


@pytest.mark.slow
@pytest.mark.parametrize(("claim", "trials"), [(plan, 60), (retry, 15)])
def test_of_runs_that_start_together_one_gets_every_partition(store, claim, trials):
    def run(store, seed):
        time.sleep(random.Random(seed).random() * 0.02)
        try:
            return attempts(claim(jittered(store, seed, 0.006)))
        except SupersededError:
            return None

    for trial in range(trials):
        own = MemoryStore(store.files)
        if trial % 2 or claim is retry:
            release(plan(own))
        with ThreadPoolExecutor() as pool:
            seeds = range(3 * trial, 3 * trial + (2 if trial % 3 else 3))
            results = list(pool.map(run, [own] * len(seeds), seeds))
        assert owners(own) in results


@pytest.mark.slow
def test_a_run_that_is_overtaken_at_any_call_leaves_one_owner(store):
    counted = Intercepted(MemoryStore(store.files), lambda _: None)
    plan(counted)
    for call in range(1, counted.calls + 1, 3):
        own, results = MemoryStore(store.files), []

        def run(store, results=results):
            try:
                results.append(attempts(plan(store)))
            except SupersededError:
                results.append(None)

        run(Intercepted(own, lambda number, own=own, call=call: number == call and run(own)))
        assert owners(own) in results


def test_a_later_run_takes_over_from_an_earlier_one(store):
    earlier, later = plan(store), plan(store)
    assert owners(store) == attempts(later)
    with pytest.raises(SupersededError):
        earlier[5].claim.update()


@pytest.mark.parametrize("partition", ["part=0000", "part=0007"])
def test_a_claim_is_released_when_preparing_fails(store, partition, mocker):
    def list_folder(folder):
        if folder == f"/out/{partition}/_rayllm/shards":
            raise StorageError("Cannot list it.")
        return MemoryStore.list_folder(store, folder)

    release(plan(store))
    mocker.patch.object(store, "list_folder", list_folder)
    with pytest.raises(StorageError, match="Cannot list it"):
        plan(store)
    assert [partition.status for partition in read_partitions(store, "/out")] == ["stopped"] * 12


def race_two_jobs(job, storage, root, access=None):
    async def both():
        request = JobRequest(run=JobSpec.parse(job.settings(**write_partitions(storage, root, 12))))
        return await asyncio.gather(*(attempt_for(request, access).run() for _ in range(2)))

    summaries = [status.summary for status in asyncio.run(both())]
    assert "succeeded" in [summary.state for summary in summaries], [summary.error for summary in summaries]
    assert [partition.status for partition in read_partitions(storage, f"{root}/out")] == ["complete"] * 12
    parts = [file.path for file in storage.list_tree(f"{root}/out") if file.path.endswith(".parquet")]
    tables = [pq.read_table(io.BytesIO(storage.read(path)[0])) for path in parts]
    assert [row for table in tables for row in table["id"].to_pylist()] == list(range(24))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_of_two_whole_jobs_one_finishes(job, seed):
    with registered(jittered(MemoryStore(), seed, 0.02)):
        race_two_jobs(job, Storage(), "mem://bucket")


@pytest.mark.slow
def test_of_two_whole_jobs_on_s3_one_finishes(job, seaweed_s3):
    race_two_jobs(job, Storage(seaweed_s3.access), seaweed_s3.url, seaweed_s3.access)


def test_a_registered_store_runs_a_job_with_few_calls_for_each_partition(job):
    paths = write_partitions(files := MemoryStore(), "mem://bucket", 10)
    with registered(Intercepted(files, lambda _: None)) as store:

        def calls():
            """The least: on a busy machine, some also report their progress."""
            counts = [sum(f"part={part:04d}" in path for _, path in store.log) for part in range(10)]
            store.log.clear()
            return min(counts)

        assert job.succeed(**paths).rows_generated == 20
        assert calls() <= 26
        assert job.succeed(**paths).rows_resumed == 20
        assert calls() <= 7
    assert files.stat("mem://bucket/out/part=0009/_SUCCESS")
