"""Warm engines on a real Ray with one made-up GPU."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import SECRETS_FILE, JobRequest
from tests.support.fake_engine import FakeModel
from tests.support.jobs import read_output, write_jsonl
from tests.support.ray_nodes import is_alive, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.engines, pytest.mark.timeout(240)]


@pytest.fixture(scope="module")
def ray():
    with embedded_ray(options=["--num-cpus=4", "--num-gpus=1"]) as running:
        yield running


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return FakeModel(tmp_path_factory.mktemp("model"), hold_on="hold")


@pytest.fixture
def run(ray, model, tmp_path_factory):
    def run(question="question", secrets=None, **settings):
        folder, lines = tmp_path_factory.mktemp("job"), []
        source = write_jsonl(folder / "in.jsonl", [{"q": question}])
        defaults = {"model": model.path, "gpus_per_worker": 1, "keep_warm": 600}
        files = {"input_path": source, "input_column": "q", "output_path": str(folder / "out")}
        request = JobRequest(run=JobSpec.parse(defaults | files | settings))
        summary = run_job(request, secrets, ray.cluster, on_line=lines.append).summary
        print(*lines, sep="\n")
        return summary, read_output(folder / "out")[0]["response"] if summary.rows_done else None

    return run


def newest_engine(model):
    return model.events("starts")[-1]["pid"]


def processes(ray, name):
    family = psutil.Process(ray.keeper_pid).children(recursive=True)
    return [one for one in family if name in " ".join(one.as_dict(["cmdline"])["cmdline"] or ())]


def nothing_is_held(ray):
    headers = {"Authorization": f"Bearer {ray.cluster.token}"}
    reply = httpx.get(f"{ray.cluster.address}/api/v0/placement_groups", headers=headers, trust_env=False)
    states = {group["state"] for group in reply.json()["data"]["result"]["result"]}
    return states == {"REMOVED"} and not processes(ray, "ray::ReservationWarmPool")


def test_a_job_leaves_its_engine_without_its_secrets_and_two_that_race_for_it_both_finish(ray, run, model):
    first, _ = run(secrets=Secrets(hf_token="hf_first_job", aws_secret_access_key="aws_first_job"))
    assert (first.state, first.engines_reused, first.idle_gpu_seconds) == ("succeeded", 0, 600)
    engine = psutil.Process(newest_engine(model))
    assert not Path(engine.cwd(), SECRETS_FILE).exists()
    assert "first_job" not in str(engine.environ())

    with ThreadPoolExecutor() as threads:
        racers = [threads.submit(run, template=f"{name}: {{input}}") for name in ("one", "other")]
    summaries, answers = zip(*(racer.result() for racer in racers), strict=True)
    assert answers == ("echo: one: question", "echo: other: question")
    assert ([summary.engines_reused for summary in summaries], model.starts()) == ([1, 1], 1)
    for summary in summaries:
        assert summary.idle_gpu_seconds <= summary.gpu_seconds < 100
    # The loser can take the engine in the moment that the winner leaves it.
    assert max(summary.idle_gpu_seconds for summary in summaries) > 0
    assert is_alive(engine.pid)


def test_the_engine_of_a_killed_job_drops_its_requests_and_stays_until_it_is_stopped(
    ray, run, model, capsys, monkeypatch
):
    with ThreadPoolExecutor() as threads:
        job = threads.submit(run, "hold")
        wait_for(lambda: model.events("holds"), 60, "the request")
        (driver,) = processes(ray, "runtime.driver")
        driver.kill()
    assert job.result()[0].state == "failed"
    wait_for(lambda: model.events("cancellations"), 20, "the end of the request")

    monkeypatch.setenv("RAY_AUTH_TOKEN", ray.cluster.token)
    capsys.readouterr()
    assert main(["engines", "--ray-address", ray.cluster.address, "--stop", "--json"]) == 0
    (listed,) = json.loads(capsys.readouterr().out)
    assert (listed["model"], listed["state"], listed["gpus"]) == (model.path, "stopped", 1)
    wait_for(lambda: not is_alive(newest_engine(model)), 20, "the engine's end")


@pytest.mark.extended
def test_a_stalled_engine_is_replaced(run, model):
    run()
    os.kill(stalled := newest_engine(model), signal.SIGSTOP)
    summary, _ = run()
    assert (summary.state, summary.engines_reused, summary.engine_restarts) == ("succeeded", 0, 0)
    assert not is_alive(stalled)


def test_an_idle_engine_gives_way_and_ends_by_itself(ray, run, model, tmp_path):
    run()
    other = FakeModel(tmp_path / "other")
    assert run(model=other.path, keep_warm=2)[0].state == "succeeded"
    assert not is_alive(newest_engine(model))
    wait_for(lambda: not is_alive(newest_engine(other)) and nothing_is_held(ray), 20, "the engine's end")
