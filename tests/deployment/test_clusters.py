"""Heads, containers and autoscalers as people really have them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from airflow_provider_rayllm.engines import cores
from airflow_provider_rayllm.runtime.pool.placement import plan_placement
from airflow_provider_rayllm.spec.pool import PoolSettings

_HEAD_WITH_ONLY_RAY = """
import sys
for name in "vllm torch transformers tokenizers huggingface_hub PIL jinja2 httpx tqdm boto3 obstore".split():
    sys.modules[name] = None
import airflow_provider_rayllm.runtime.process, airflow_provider_rayllm.runtime.pool.ray_backend
from tests.support.jobs import job_status

for model in sys.argv[3:]:
    status = job_status(model=model, input_path=sys.argv[1], output_path=sys.argv[2], input_column="question")
    print(status.summary.state, status.retryable, status.summary.error)
"""


@pytest.mark.slow
def test_a_head_without_vllm_runs_a_job_or_names_what_it_lacks(job):
    job.write(2)
    command = [sys.executable, "-c", _HEAD_WITH_ONLY_RAY, job.input, job.output, job.model.path, "org/model"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    from_a_folder, from_the_hub = ran.stdout.splitlines()
    assert from_a_folder.startswith("succeeded")
    assert from_the_hub.startswith("failed False")
    assert "pip install huggingface_hub" in from_the_hub


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "starts_a_node"), [(None, True), ("L40S", True), ("H100", False)])
def test_rays_autoscaler_grows_the_manuals_cluster_from_zero(gpu, starts_a_node):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler._private.resource_demand_scheduler import get_bin_pack_residual

    page = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text()
    cluster = yaml.safe_load(page.split("## KubeRay")[1].split("```yaml")[1].split("```")[0])
    cluster["metadata"]["namespace"] = "default"
    group = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]["gpu"]
    placement = plan_placement(PoolSettings(model="m", accelerator_type=gpu), [], cpu_build=False)
    unplaced, _ = get_bin_pack_residual([group["resources"]], placement.bundles)
    assert (group["min_workers"], not unplaced) == (0, starts_a_node)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "450000 100000\n"}, 4),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "9900000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_cores_are_counted_within_a_containers_limit(tmp_path, mocker, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    mocker.patch.object(cores, "_CGROUP", tmp_path)
    mocker.patch.object(os, "sched_getaffinity", return_value=set(range(64)))
    assert cores.usable_cores() == expected
