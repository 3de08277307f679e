"""The lower ends of the supported versions. `make test` builds the two environments.

oldest: from a wheel; Airflow 3.1.0, the lower bound of each dependency, and no Ray.
oldest-vllm: from a git URL; the oldest Ray and vLLM.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pyarrow.parquet as pq
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from playwright.sync_api import expect

from tests.support.airflow_services import REPOSITORY, AirflowServices, connection_to
from tests.support.browser import log_in
from tests.support.engines import SMALL_ENGINE
from tests.support.fake_engine import FakeModel
from tests.support.injection import INJECTED
from tests.support.jobs import read_output
from tests.support.postgres import postgresql

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


class Environment:
    def __init__(self, name):
        self.bin = REPOSITORY / ".compat" / name / "bin"
        if not (self.bin / "rayllm").exists():
            pytest.skip("make test builds this environment")
        # Nothing of the checkout may be importable, or a file that the install lacks would go unnoticed.
        self.variables = {
            **os.environ,
            "PYTHONPATH": INJECTED,
            # Two versions would evict each other's entries.
            "VLLM_CACHE_ROOT": str(self.bin.parent / "cache"),
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
        }

    def run(self, program, *arguments, cwd, **variables):
        command = [self.bin / program, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=cwd, env=self.variables | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
        return done.stdout

    def versions(self):
        script = "import importlib.metadata as m; [print(d.name, d.version) for d in m.distributions()]"
        lines = self.run("python", "-c", script, cwd=self.bin).splitlines()
        return {canonicalize_name(name): Version(version) for name, version in map(str.split, lines)}


@pytest.fixture
def oldest():
    return Environment("oldest")


@pytest.fixture
def oldest_vllm():
    return Environment("oldest-vllm")


@pytest.fixture
def dags(tmp_path):
    return shutil.copytree(REPOSITORY / "dags", tmp_path / "dags")


@pytest.fixture
def database():
    with postgresql() as url:
        yield url


def test_the_airflow_side_pulls_no_ray_torch_or_cuda(oldest):
    heavy = ("ray", "torch", "vllm", "transformers", "nvidia", "cuda", "triton")
    assert [name for name in oldest.versions() if name.startswith(heavy)] == []


def test_the_oldest_environment_sits_on_every_lower_bound(oldest):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    installed = oldest.versions()
    for needed in map(Requirement, project["dependencies"] + project["optional-dependencies"]["airflow"]):
        (bound,) = (Version(clause.version).release for clause in needed.specifier)
        assert installed[needed.name].release[: len(bound)] == bound, needed


def test_quick_tests_pass_on_the_lower_bounds(oldest):
    areas = "checkpoint client/cluster io/sinks io/sources io/storage operators planner sensors spec"
    folders = [f"tests/{area}" for area in areas.split()] + ["tests/client/cli/test_compare.py"]
    need_more_packages = [
        "--ignore=tests/io/sources/documents",
        "--ignore=tests/io/sources/test_whole_jobs.py",
        "--ignore=tests/io/sources/test_values.py",
        "--ignore=tests/planner/test_histories.py",
        "-k=not nested_decimal_timestamp and not (slip and max_model_len)",
    ]
    options = ["-q", "-m", "not slow", "-p", "tests.compat.absent_supervisor", *need_more_packages]
    assert " passed" in oldest.run("python", "-m", "pytest", *options, *folders, cwd=REPOSITORY)


def test_the_oldest_airflow_backfills_on_a_cluster_from_the_wheel_and_serves_the_report_after_its_login(
    oldest, ray_cluster, database, dags, page, tmp_path, monkeypatch
):
    settings = {
        "PATH": oldest.variables["PATH"],
        "PYTHONPATH": INJECTED,
        "AIRFLOW_CONN_RAY": json.dumps(
            connection_to(ray_cluster) | {"extra": {"python": ray_cluster.python}}
        ),
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database,
        "RAYLLM_RAY_CONN_ID": "ray",
        "RAYLLM_DAILY_SCHEDULE": "",
    }
    monkeypatch.setattr(sys, "executable", str(oldest.bin / "python"))
    with AirflowServices(tmp_path / "airflow", settings, [dags]) as airflow:
        airflow.start()
        assert airflow.api("GET", "/version")["version"] == "3.1.0"
        model, replies = FakeModel(tmp_path / "model", hold_on="Customer"), tmp_path / "replies"
        run = airflow.trigger("rayllm_backfill", model=model.path, end="2026-12-01", replies=replies)
        run.task("answer").wait_for_state("deferred")
        model.release()
        run.wait_for_success(timeout=400)

        assert run.task("answer").xcom()["rows_generated"] == 6
        report = run.task("answer").links()["Report"]
        assert page.goto(report).status == 401
        page.get_by_role("link", name="Log in").click()
        log_in(page, airflow, "admin")
        page.goto(report)
        expect(page.locator("#partitions")).to_contain_text("dt=2026-12-01")
        page.goto(f"{report}&view=retry")
        page.get_by_role("button", name="Start the retry").click()
        expect(page.locator("h1")).to_have_text("succeeded 6 rows done")
    assert [row["reply"].endswith(row["question"]) for row in read_output(replies)] == [True] * 6


def test_the_oldest_vllm_renders_prompts_and_parses_answers(oldest_vllm):
    files = ["tests/tasks/prompts/test_token_ids.py", "tests/workloads/test_parsers.py"]
    # Each further architecture takes ten seconds to load.
    chosen = "not (deepseek or vision or honoured or images or sample or only_ids)"
    assert " passed" in oldest_vllm.run("python", "-m", "pytest", "-q", *files, "-k", chosen, cwd=REPOSITORY)


@pytest.mark.engines
def test_the_oldest_ray_and_vllm_take_dry_logprobs_and_a_json_schema(oldest_vllm, tmp_path):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    no_dry = {"dry_multiplier": 0}
    overrides = [no_dry, {}, {**no_dry, "structured_outputs": {"json": schema}}]
    rows = [{"text": "red green blue " * 8 + "red", "sampling": json.dumps(one)} for one in overrides]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "input_path": "in.jsonl",
        "input_column": "text",
        "output_path": "out",
        "prompt_config": {"type": "raw"},
        "sampling_params": {"temperature": 0, "max_tokens": 24, "logprobs": 1, "dry_multiplier": 5.0},
        "sampling_column": "sampling",
        "max_failed_rows": 0,
        "vllm_kwargs": SMALL_ENGINE,
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))

    oldest_vllm.run("rayllm", "run", "--config", "job.yaml", cwd=tmp_path)

    plain, dry, structured = pq.read_table(tmp_path / "out").to_pylist()
    assert plain["response"].startswith(" green blue red green blue")
    assert not dry["response"].startswith(" green blue red")
    assert isinstance(json.loads(structured["response"])["ok"], bool)
    assert len(plain["response_logprobs"]) == plain["response_generated_tokens"]
