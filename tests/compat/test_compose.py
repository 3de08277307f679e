import json
import re
import shutil
import tempfile
from pathlib import Path

import boto3
import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.engines.vllm.install import NEWEST
from tests.compat.local_compose import SEARCH_PATH, LocalCompose, resolved_config
from tests.support.airflow_services import ENDED, REPOSITORY, wait_for


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program, path=SEARCH_PATH)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


pytestmark = [pytest.mark.slow, needs("docker-compose")]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    return resolved_config(tmp_path_factory.mktemp("compose"), "--profile=gpu")["services"]


def test_every_image_is_pinned_and_every_port_is_on_loopback(services):
    for service in services.values():
        assert re.search(r":v?\d+\.\d+", service.get("image") or service["build"]["args"]["BASE"])
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}


def test_every_service_that_stays_has_a_health_check(services):
    unchecked = {name for name, service in services.items() if "healthcheck" not in service}
    assert unchecked == {name for name, service in services.items() if service["restart"] == "no"}


def test_the_images_hold_the_versions_that_are_tested(services):
    pins = re.findall(r"^([\w-]+)==(\S+)", (REPOSITORY / "requirements/dev.txt").read_text(), re.M)
    bases = {
        name: service["build"]["args"]["BASE"] for name, service in services.items() if "build" in service
    }
    assert f":{dict(pins)['apache-airflow']}-" in bases["airflow-scheduler"]
    assert {bases[name].partition(":v")[2] for name in ("ray-worker", "ray-gpu")} == {NEWEST}
    on_a_node = re.findall(r'"(\w+)\S*==(\S+)"', (REPOSITORY / "deploy/ray.Dockerfile").read_text())
    assert {"ray", "psycopg"} <= dict(on_a_node).keys()
    assert set(on_a_node) <= set(pins)


@pytest.fixture
def compose():
    # Short, for Ray's sockets, and open to the user that PostgreSQL runs as.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, LocalCompose(Path(folder)) as started:
        Path(folder).chmod(0o711)
        started.up()
        yield started


@needs("weed", "initdb", "curl", "wget")
@pytest.mark.engines
@pytest.mark.extended
@pytest.mark.timeout(900)
def test_the_topology_runs_the_backfill_from_s3_to_s3(compose):
    with httpx.Client(base_url=compose.local("http://127.0.0.1:8080"), timeout=120, trust_env=False) as web:
        login = {"username": "admin", "password": compose.environment("airflow-api-server")["ADMIN_PASSWORD"]}
        token = web.post("/auth/token", json=login).raise_for_status().json()["access_token"]
        web.headers["Authorization"] = f"Bearer {token}"

        def get(path):
            return web.get(f"/api/v2{path}").raise_for_status().json()

        wait_for(lambda: get("/dags")["total_entries"] == 3, "the example DAGs", interval=2)
        body = {"dag_run_id": "test", "logical_date": None, "conf": {"end": "2026-12-02"}}
        web.post("/api/v2/dags/rayllm_backfill/dagRuns", json=body).raise_for_status()
        run = "/dags/rayllm_backfill/dagRuns/test"
        states = set()

        def has_ended():
            states.add(get(f"{run}/taskInstances/answer")["state"])
            return "up_for_retry" in states or get(run)["state"] in ENDED

        wait_for(has_ended, "the backfill", 500, interval=2)
        assert get(run)["state"] == "success", json.dumps(get(f"{run}/taskInstances/answer/logs/1"))[-6000:]
        assert "deferred" in states
        summary = get(f"{run}/taskInstances/answer/xcomEntries/return_value")["value"]
        report = web.get("/rayllm/report/rayllm_backfill/test/answer").raise_for_status().text

    assert summary["partitions_done"] == 2
    assert "dt=2026-12-02" in report
    keys = compose.environment("sample-data")
    s3 = boto3.client(
        "s3",
        endpoint_url=keys["AWS_ENDPOINT_URL"],
        aws_access_key_id=keys["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=keys["AWS_SECRET_ACCESS_KEY"],
        region_name=keys["AWS_DEFAULT_REGION"],
    )
    names = [entry["Key"] for entry in s3.list_objects_v2(Bucket="support", Prefix="replies/")["Contents"]]
    files = [s3.get_object(Bucket="support", Key=name)["Body"] for name in names if name.endswith(".parquet")]
    replies = pa.concat_tables(pq.read_table(pa.BufferReader(file.read())) for file in files)["reply"]
    assert len(replies) == summary["rows_total"]
    assert sum(bool(reply) for reply in replies.to_pylist()) == len(replies) - summary["rows_failed"] > 0
    assert httpx.get(compose.local("http://127.0.0.1:8265/api/jobs/"), trust_env=False).status_code == 401
