"""Placement on real Ray: a head without GPUs, and two nodes with two made-up GPUs each."""

import json
import subprocess
import sys

import psutil
import pytest

from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.ray_nodes import Nodes, with_own_disk

pytestmark = [pytest.mark.slow, pytest.mark.engines]


@pytest.fixture(scope="module")
def own_disk(tmp_path_factory):
    return tmp_path_factory.mktemp("own-disk")


@pytest.fixture(scope="module")
def nodes(own_disk):
    with Nodes() as nodes:
        nodes.add(
            {"num_cpus": 4, "num_gpus": 2, "resources": {"accelerator_type:L40S": 1, "fast_disk": 1}},
            {"num_cpus": 4, "num_gpus": 2, "resources": {"accelerator_type:A10G": 1}},
            launcher=with_own_disk(own_disk),
        )
        yield nodes


@pytest.fixture
def run(nodes, job):
    def run(rows=4, tp=1, pp=1, **settings):
        job.write(rows)
        parallel = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
        spec = JobSpec.parse(
            job.settings(**{"gpus_per_worker": tp * pp, "vllm_kwargs": parallel, **settings})
        )
        lines = []
        summary = run_job(JobRequest(run=spec), cluster=nodes.cluster, on_line=lines.append).summary
        return summary, job.model.events("starts"), "\n".join(lines)

    return run


def gpus_by_bundle(start):
    return [bundle.get("GPU", 0) for bundle in start["group"]["bundles"].values()]


def test_tp_within_a_node_reserves_exactly_its_gpus_on_the_asked_accelerator(run):
    summary, [start], _ = run(tp=2, accelerator_type="L40S", resources_per_worker={"fast_disk": 1})
    assert summary.state == "succeeded"
    assert (start["executor"], len(start["gpu_ids"])) == ("mp", 2)
    assert list(start["group"]["bundles"].values()) == [
        {"GPU": 2, "CPU": 1, "fast_disk": 1, "accelerator_type:L40S": 0.001}
    ]


@pytest.mark.parametrize(
    ("tp", "pp", "warned"), [pytest.param(2, 2, False, marks=pytest.mark.extended), (4, 1, True)]
)
def test_a_worker_across_nodes_has_one_gpu_in_each_bundle_and_tp_across_them_is_warned_of(
    run, tp, pp, warned
):
    summary, [start], log = run(tp=tp, pp=pp)
    assert summary.state == "succeeded"
    assert (start["executor"], start["gpu_ids"], gpus_by_bundle(start)) == ("ray", [], [1, 1, 1, 1])
    assert start["node"] == start["group"]["bundles_to_node_id"]["0"]
    assert ("Tensor parallelism spans nodes" in log) == warned


def test_a_warm_engine_across_nodes_is_taken_whole(run, tmp_path):
    first, _, log = run(tp=2, pp=2, keep_warm=600)
    second, starts, _ = run(tp=2, pp=2, output_path=str(tmp_path / "second"))
    assert (first.state, second.state, second.engines_reused, len(starts)) == ("succeeded", "succeeded", 1, 1)
    assert "(ReservationWarmPool pid=" not in log, "Ray's warnings about its own calls"
    assert "constructor arguments" not in log


@pytest.mark.extended
def test_strict_spread_puts_each_bundle_on_its_own_node(run):
    _, [start], _ = run(
        pp=2, placement_group_config={"bundles": [{"GPU": 1}] * 2, "strategy": "STRICT_SPREAD"}
    )
    assert len(set(start["group"]["bundles_to_node_id"].values())) == 2


@pytest.mark.extended
def test_two_halves_share_one_gpu(run, job):
    job.model.configure(delay=0.1, max_sequences=4)
    _, starts, _ = run(rows=200, gpus_per_worker="0.5", num_workers=2, accelerator_type="A10G")
    assert [start["gpus"] for start in starts] == [0.5, 0.5]
    assert starts[0]["gpu_ids"] == starts[1]["gpu_ids"]


def test_of_four_workers_the_two_that_fit_do_the_job(run, job):
    job.model.configure(delay=0.1, max_sequences=4)
    summary, starts, _ = run(rows=200, tp=2, num_workers=4)
    assert (summary.state, len({start["node"] for start in starts}), len(starts)) == ("succeeded", 2, 2)
    job.assert_each_row_once(200)


def test_a_job_that_cannot_fit_fails_with_what_it_asked_and_what_exists(run):
    summary, starts, _ = run(tp=8, timeouts={"resources": 1})
    assert (summary.state, starts) == ("failed", [])
    assert "One worker needs 8 GPU" in summary.error
    assert "2 GPU, 4 CPU, accelerator_type:L40S" in summary.error


def test_ranks_on_nodes_that_share_no_folder_find_the_model_the_adapter_and_the_log(nodes, own_disk, moto_s3):
    if not with_own_disk(own_disk):
        pytest.skip("this machine allows no mount namespaces")
    for name in ("model/config.json", "model/model.safetensors", "adapter/adapter_model.safetensors"):
        Storage(moto_s3.access).write(f"{moto_s3.url}/{name}", name.encode())
    arguments = [own_disk, moto_s3.url, moto_s3.access.model_dump_json()]
    ran = subprocess.run(
        [sys.executable, "-m", "tests.support.ranks", *arguments],
        env={**psutil.Process(nodes.head.keeper_pid).environ(), "RAY_ADDRESS": nodes.address},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    before, after = json.loads(ran.stdout.splitlines()[-1])
    assert before == [None, None, None]
    assert after == ["model/model.safetensors", "adapter/adapter_model.safetensors", "logging works"]
