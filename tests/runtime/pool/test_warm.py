"""Warm engines with the real pool, warm pool and workers, in one process."""

import asyncio
import copy
import gc
import itertools
import json
import logging
from dataclasses import asdict, replace
from typing import ClassVar

import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.engines.models.fetch import can_read
from airflow_provider_rayllm.engines.protocol import EngineLimits, EngineNeeds, EngineSetup
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.runtime.host import EngineWorker
from airflow_provider_rayllm.runtime.pool import matching, warm_lease, warm_pool
from airflow_provider_rayllm.runtime.pool.matching import engine_key, in_the_way, meets, needs_met_by
from airflow_provider_rayllm.runtime.pool.packing import GPU
from airflow_provider_rayllm.runtime.pool.placement import Placement
from airflow_provider_rayllm.spec.access import Access, Secrets
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.report.page import render_report
from tests.support.fake_engine import FakeEngine, FakeModel
from tests.support.jobs import attempt_for
from tests.support.s3 import LIMITED_KEY_ID

NODE = {"CPU": 8, "GPU": 1}
ONE_GPU = Placement([{"GPU": 1, "CPU": 1}], "PACK", None)


class Process:
    def __init__(self):
        self.host = EngineWorker()
        self.close = self.host.close

    async def gpu(self):
        return GPU(80 * 2**30, 16)

    async def call(self, method, *arguments):
        return await self.host.call(method, *copy.deepcopy(arguments))


class Cluster:
    """One GPU, and a clock that the test moves."""

    can_grow = True
    runtime_env: ClassVar = {}

    def __init__(self):
        self.warm, self.now, self.names, self.holder = self, 0.0, itertools.count(), None
        self.warm_pool = warm_pool.WarmPool(self.remove, self.is_alive, lambda: self.now)
        self.listing, self.stop = self.warm_pool.listing, self.warm_pool.stop

    def remove(self, name):
        self.holder = None if self.holder == name else self.holder

    async def is_alive(self, holder):
        return True

    def nodes(self):
        return [NODE]

    def free_resources(self):
        return {"CPU": 7} if self.holder else NODE

    def reserve(self, placement, may_stay):
        return Reservation(self, f"group-{next(self.names)}")

    async def take(self, name, keep_seconds):
        handover = await self.warm_pool.take(name, "a job", keep_seconds)
        return handover and (Reservation(self, name), handover)

    async def close(self):
        pass


class Reservation:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    async def ready(self):
        while self.cluster.holder not in (None, self.name):
            await asyncio.sleep(0.01)
        self.cluster.holder = self.name
        return []

    def launch(self, engines):
        return Process()

    def release(self):
        self.cluster.remove(self.name)
        self.cluster.warm_pool._entries.pop(self.name, None)

    async def offer(self, engines):
        await self.cluster.warm_pool.watch(self.name, replace(engines, nodes=[NODE]), "a job")

    async def keep(self):
        return await self.cluster.warm_pool.put_back(self.name)


@pytest.fixture
def cluster(mocker):
    mocker.patch.object(warm_lease, "_LOOK_SECONDS", 0.01)
    mocker.patch(
        "airflow_provider_rayllm.runtime.host.log_to_standard_output", new=id
    )  # a mock keeps secrets
    mocker.patch("airflow_provider_rayllm.runtime.host._collect_garbage")
    with asyncio.Runner() as runner:
        cluster = Cluster()
        cluster.run = runner.run
        yield cluster


@pytest.fixture
def run(cluster, job):
    numbers = itertools.count()
    job.write([{"question": "same"}])

    def run(access=None, **settings):
        job.output = job.folder / f"out{next(numbers)}"
        spec = JobSpec.parse(job.settings(**{"keep_warm": 900, "gpus_per_worker": 1, **settings}))
        return cluster.run(attempt_for(JobRequest(run=spec), access, cluster).run()).summary

    return run


def test_a_chain_of_jobs_starts_one_engine_and_books_all_its_idle_time(cluster, run, job):
    first = run(sampling_params={"temperature": 0})
    cluster.now += 100
    second = run(template="Q: {input}", sampling_params={"max_tokens": 9})
    assert job.rows()[0]["response"] == "echo: Q: same"
    assert (job.model.starts(), first.engines_reused, second.engines_reused) == (1, 0, 1)
    assert (first.idle_gpu_seconds, second.idle_gpu_seconds) == (900, 100)
    assert second.limited_by == "nothing"
    assert 100 <= second.gpu_seconds < 110
    assert "Idle GPU-hours</dt><dd>0.0278" in render_report(Storage(Access()), str(job.output))

    cluster.now += 899
    cluster.run(cluster.warm_pool.look())
    assert cluster.run(cluster.listing())[0]["seconds_left"] == 1
    cluster.now += 1
    cluster.run(cluster.warm_pool.look())
    assert (cluster.run(cluster.listing()), cluster.holder) == ([], None)


def test_a_job_without_keep_warm_takes_an_engine_and_ends_it(cluster, run):
    run()
    last = run(keep_warm=0)
    assert (last.engines_reused, last.idle_gpu_seconds, cluster.holder) == (1, 0, None)


@pytest.mark.slow
def test_no_secret_or_answer_stays_with_the_engine(run, job):
    greedy = {"sampling_params": {"temperature": 0}}
    run(Access(secrets=Secrets(aws_secret_access_key="first job's")), **greedy)
    gc.collect()
    assert not [
        one for one in gc.get_objects() if type(one) is Secrets and "first job's" in vars(one).values()
    ]
    second = run(**greedy)
    assert (second.engines_reused, second.rows_deduplicated, job.model.answered()) == (1, 0, ["same"] * 2)


def test_an_engine_gives_way_to_other_weights_and_to_a_job_that_may_not_read_its_model(run, job, mocker):
    run()
    (job.model.folder / "config.json").write_text('{"tuned": true}')
    assert run().engines_reused == 0
    assert run(model=FakeModel(job.folder / "other").path).state == "succeeded"
    run()
    mocker.patch.object(warm_lease, "can_read", return_value=False)
    assert (run().engines_reused, job.model.starts()) == (0, 4)


@pytest.mark.parametrize("fault", ["dead", "stalled"])
def test_an_unwell_engine_is_not_handed_out(run, job, mocker, fault):
    run()
    if fault == "dead":
        job.model.kill_the_engine()
    else:
        mocker.patch.object(warm_pool, "_ANSWER_SECONDS", 0.05)
        mocker.patch.object(FakeEngine, "reset", lambda engine: asyncio.sleep(1e9 * (engine.number == 1)))
    summary = run()
    assert (summary.state, summary.engines_reused, job.model.starts()) == ("succeeded", 0, 2)


def test_an_engine_that_dies_while_idle_frees_its_gpu(cluster, run, job):
    run()
    job.model.kill_the_engine()
    cluster.now += 5
    cluster.run(cluster.warm_pool.look())
    assert cluster.holder is None


def test_a_warm_engine_that_dies_in_the_job_is_replaced_and_its_successor_stays(run, job):
    job.model.configure(die_after=1)
    summaries = [run() for _ in range(3)]
    assert [(one.engines_reused, one.engine_restarts) for one in summaries] == [(0, 0), (1, 1), (1, 0)]


def test_a_job_that_fails_of_its_own_fault_leaves_the_engine(run, job):
    run()
    job.model.raise_once("bug")
    assert run().state == "failed"
    assert (run().engines_reused, job.model.starts()) == (1, 1)


def test_two_engines_on_a_gpu_stay_and_are_taken_together(run, job, mocker):
    mocker.patch("airflow_provider_rayllm.runtime.pool.packing._ROWS_PER_ENGINE", 0)
    (job.model.folder / "model.bin").write_bytes(b"weights")
    job.model.configure(delay=0.05)
    assert run(gpus_per_worker=None, accelerator_type="H100").engines == 2
    assert run(gpus_per_worker=None, accelerator_type="H100").engines_reused == 2


def test_on_the_private_ray_the_setting_is_a_log_line(job, caplog):
    job.write(1)
    with caplog.at_level(logging.INFO, "airflow_provider_rayllm"):
        assert job.succeed(keep_warm=900).idle_gpu_seconds == 0
    assert "keep_warm has no effect, since the private Ray ends with its task." in caplog.messages


@pytest.mark.slow
def test_keys_that_may_only_list_a_model_cannot_read_it(seaweed_s3):
    client, name, limited = seaweed_s3.client, seaweed_s3.name, seaweed_s3.access
    client.put_object(Bucket=name, Key="model/model.safetensors", Body=b"weights")
    only_listing = {"Effect": "Allow", "Principal": "*", "Action": ["s3:ListBucket"]}
    only_listing["Resource"] = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    client.put_bucket_policy(
        Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [only_listing]})
    )
    limited.secrets.aws_access_key_id, model = LIMITED_KEY_ID, f"{seaweed_s3.url}/model"
    assert Storage(limited).list_folder(model).files
    assert (can_read(model, seaweed_s3.access), can_read(model, limited)) == (True, False)


def key(token=None, revision=None, runtime_env=None, placement=ONE_GPU, fingerprint="weights", **settings):
    settings, access = PoolSettings(model="m", **settings), Access(secrets=Secrets(hf_token=token))
    setup = EngineSetup(settings, access, revision=revision, fingerprint=fingerprint)
    return engine_key(setup, settings, placement, runtime_env or {})


def test_what_tells_engines_apart(mocker):
    keys = [
        key(),
        key(fingerprint="other weights"),
        key(vllm_kwargs={"max_model_len": 512}),
        key(placement=Placement([{"GPU": 0.5}], "PACK", None)),
        key(runtime_env={"env_vars": {"KEY": "1"}}),
        key(runtime_env={"py_modules": ["gcs://_ray_pkg_theirs.zip"]}),
        key(revision="on the hub", token="one"),
        key(revision="on the hub", token="another"),
    ]
    mocker.patch.object(matching, "release", return_value="the next")
    assert len({*keys, key()}) == len(keys) + 1


def test_what_does_not():
    assert key() == key(num_workers=3, keep_warm=5, timeouts={"stall": 1}) == key(token="for an adapter")
    assert key() == key(placement=Placement([{"GPU": 1}], "PACK", None))


@pytest.mark.parametrize(
    ("more", "less", "will_do"),
    [
        ({"dry": True}, {}, True),
        ({"max_logprobs": 50}, {"max_logprobs": 30}, True),
        ({"max_loras": 4, "max_lora_rank": 64}, {}, True),
        ({}, {"context_may_shrink": True}, True),
        ({"reasoning": True}, {}, False),
        ({"disable_any_whitespace": True}, {}, False),
        ({"pooling": "embed"}, {}, False),
    ],
)
def test_an_engine_may_do_more_than_a_job_needs_if_no_answer_changes(more, less, will_do):
    more, less = EngineNeeds(**more), EngineNeeds(**less)
    assert (meets(asdict(more), less), meets(asdict(less), more)) == (will_do, False)


@pytest.mark.parametrize(("cache_tokens", "has_shrunk"), [(8192, True), (200_000, False)])
def test_an_engine_whose_context_did_not_have_to_shrink_serves_any_job(cache_tokens, has_shrunk):
    setup = EngineSetup(PoolSettings(model="m"), Access(), EngineNeeds(context_may_shrink=True))
    assert needs_met_by(setup, EngineLimits(8, 8192, cache_tokens)).context_may_shrink == has_shrunk


def idle(name, seconds_left=60, node=NODE, **resources):
    return {"name": name, "seconds_left": seconds_left, "resources": resources, "nodes": [node]}


@pytest.mark.parametrize(
    ("listed", "bundle", "free", "stopped"),
    [
        ([idle("late", GPU=1), idle("soon", 5, GPU=1)], {"GPU": 1}, {}, "soon"),
        ([idle("busy", None, GPU=1)], {"GPU": 1}, {}, None),
        ([idle("cpu", 5, CPU=1), idle("gpu", GPU=1, CPU=1)], {"GPU": 1, "CPU": 1}, {"CPU": 6}, "gpu"),
        ([idle("cpu", CPU=1)], {"CPU": 1}, {}, "cpu"),
        ([idle("other GPU", GPU=1)], {"GPU": 1, "accelerator_type:H100": 0.001}, {}, None),
        ([idle("not enough", node={"GPU": 2}, GPU=1)], {"GPU": 2}, {}, None),
        ([idle("splits a node", node={"GPU": 2}, GPU=1)], {"GPU": 2}, {"GPU": 2}, "splits a node"),
    ],
)
def test_an_idle_engine_is_stopped_only_if_that_helps(listed, bundle, free, stopped):
    found = in_the_way(listed, Placement([bundle], "PACK", None), free)
    assert (found and found["name"]) == stopped


def test_the_command_shows_a_table_and_names_what_it_cannot_stop(mocker, capsys):
    row = {"name": "3fa0-1", "model": "m", "engines": 2, "gpus": 1.0, "state": "idle", "seconds_left": 75}
    busy = row | {"name": "77bc-1", "state": "in use", "seconds_left": None}
    mocker.patch("airflow_provider_rayllm.client.cluster.engines.warm_engines", return_value=[row, busy])
    command = ["engines", "--ray-address", "http://127.0.0.1:1"]
    assert main(command) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["3fa0-1", "idle", "2", "1", "0:01:15", "m"]
    assert (main([*command, "--stop", "3fa0"]), main([*command, "--stop", "77bc-1"])) == (1, 1)
    assert main(["engines", "--ray-address", "local"]) == 1
    errors = capsys.readouterr().err
    assert all(words in errors for words in ("Did you mean '3fa0-1'", "A job is using 77bc-1", "private Ray"))
