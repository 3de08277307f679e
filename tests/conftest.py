import gc
import os
from pathlib import Path

import pytest

from tests.support.injection import inject

ROOT = Path(__file__).parents[1]

pytest_plugins = [
    "tests.support.postgres",  # before the plugin that imports it
    "tests.support.airflow_services",
    "tests.support.airflow_tasks",
    "tests.support.gcs",
    "tests.support.mock_dashboard",
    "tests.support.ray_cluster",
    "tests.support.runs",
    "tests.support.s3",
    "tests.support.azure",
    "tests.support.small_job",
]

inject()
# Every process that the tests start inherits these. Nothing may call a metadata or telemetry address.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
# Only a power cut could tell, and the quick tests alone would wait for the disk 30,000 times.
os.fsync = lambda descriptor: None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported here stays to the end, so no search for garbage need go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """One process runs all tests that start Ray, vLLM or Airflow. Other files go to whichever is free."""
    for item in items:
        if {"shared_ray", "llm"} & set(item.fixturenames):
            item.add_marker("engines")
        item.add_marker(
            pytest.mark.xdist_group("engines" if item.get_closest_marker("engines") else item.path.stem)
        )
    items.sort(key=_turn)


def _turn(item):
    """vLLM wants both cores, so it waits for the other process to end. Airflow never rests once started."""
    from tests.support.engines import needs_vllm

    return "airflow" in item.fixturenames, needs_vllm.mark in item.getparent(pytest.Module).own_markers


@pytest.fixture(scope="session")
def shared_data():
    """Public data files that lie beside the repository, and are not part of it."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data files are not beside this checkout")
    return folder
