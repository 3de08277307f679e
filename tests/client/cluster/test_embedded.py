import json
import os
import signal
import subprocess
import sys
import uuid
from dataclasses import replace

import psutil
import pytest

from airflow_provider_rayllm.client.cluster import embedded, keeper
from airflow_provider_rayllm.client.cluster.api import ClusterError, JobsApi
from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.airflow_jobs import SlowJob, listening_addresses
from tests.support.airflow_services import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.engines]


def ray_start_of(keeper_pid):
    """The keeper also adopts orphans, whose ids may be lower."""
    return min(psutil.Process(keeper_pid).children(), key=psutil.Process.create_time)


def test_it_needs_its_token(ray_cluster):
    with JobsApi(replace(ray_cluster, token=None)) as api, pytest.raises(ClusterError, match="needs a token"):
        api.jobs()


def test_its_dashboard_has_no_reason_to_ask_a_metadata_address_and_a_job_has_the_users_home(shared_ray):
    ours = ray_start_of(shared_ray.keeper_pid).environ()
    assert os.path.exists(f"{ours['HOME']}/ray_bootstrap_config.yaml")
    assert (ours["RAY_USAGE_STATS_ENABLED"], ours["AWS_EC2_METADATA_DISABLED"]) == ("0", "true")
    with JobsApi(shared_ray.cluster) as api:
        name = uuid.uuid4().hex
        api.submit(name, 'echo "home=$HOME"', {"env_vars": shared_ray.cluster.job_environment}, {})
        wait_for(lambda: api.job(name).has_ended, "the job")
        assert f"home={os.path.expanduser('~')}\n" in api.whole_log(api.job(name))


def test_it_runs_no_client_server(shared_ray):
    processes = ray_start_of(shared_ray.keeper_pid).children()
    commands = [" ".join(process.cmdline()) for process in processes]
    assert any("gcs_server" in command for command in commands)
    assert not any("ray.util.client.server" in command for command in commands)


def test_a_ray_that_cannot_start_says_why():
    with pytest.raises(ClusterError, match="No such option"), embedded_ray(options=["--no-such-option"]):
        pass


@pytest.mark.parametrize(
    ("causes", "message", "code"),
    [
        (["timed out during startup"] * 3, "3 times", "ray_did_not_start"),
        (["timed out during startup", "other"], "other", None),
    ],
)
def test_only_a_start_that_timed_out_is_tried_again(causes, message, code, mocker):
    commands = [[sys.executable, "-c", f"exit({cause!r})"] for cause in causes]
    start = mocker.patch.object(embedded, "_start_command", side_effect=commands)
    with pytest.raises(ClusterError, match=message) as raised, embedded_ray():
        pass
    assert (start.call_count, raised.value.code) == (len(causes), code)


def test_rayllm_run_stays_on_loopback_saves_its_rows_on_sigterm_and_leaves_nothing(tmp_path):
    job = SlowJob(tmp_path, cluster=None)
    command = [
        sys.executable,
        "-m",
        "airflow_provider_rayllm.client.cli",
        "run",
        "--json",
        "--model",
        str(job.model.path),
    ]
    command += ["--input", "in", "--output", "out", "--input-column", "question"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as run:
        try:
            job.wait_until_generating()
            addresses = listening_addresses(run.pid)
            processes = psutil.Process(run.pid).children(recursive=True)
            folder = processes[0].cwd()
        finally:
            run.send_signal(signal.SIGTERM)
        summary = json.loads(run.communicate(timeout=90)[0])
    assert addresses
    assert all(address.is_loopback for address in addresses)
    assert (run.returncode, summary["state"]) == (130, "stopped")
    assert summary["rows_done"] >= 10
    assert not any(process.is_running() for process in processes)
    assert not os.path.exists(folder)


def test_a_private_ray_that_dies_fails_the_run_at_once_and_says_which_part_did(tmp_path):
    job = SlowJob(tmp_path, cluster=None)
    spec = JobSpec(
        model=job.model.path, input_path=job.input, output_path=job.output, input_column="question"
    )
    others = set(psutil.Process().children())

    def kill_the_raylet(*_):
        [keeper_process] = set(psutil.Process().children()) - others
        [raylet] = [p for p in ray_start_of(keeper_process.pid).children() if p.name() == "raylet"]
        raylet.kill()

    status = run_job(JobRequest(run=spec), on_submit=kill_the_raylet)
    assert (status.summary.state, status.retryable) == ("failed", True)
    assert "raylet" in status.summary.error


def test_the_keeper_ends_a_process_that_left_its_parent_and_its_session(tmp_path):
    (tmp_path / "scratch").mkdir()
    script = f"(setsid sleep 600 & echo $! > {tmp_path}/pid); sleep 600"
    command = [
        sys.executable,
        "-P",
        keeper.__file__,
        str(os.getpid()),
        tmp_path / "scratch",
        "sh",
        "-c",
        script,
    ]
    with subprocess.Popen(command) as kept:
        try:
            pid = wait_for(
                lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), "the process"
            )
            runaway = psutil.Process(int(pid))
        finally:
            kept.terminate()
    assert not runaway.is_running()
    assert not (tmp_path / "scratch").exists()


@pytest.mark.parametrize(("ending", "exit_code"), [("os._exit(3)", 3), ("os.kill(os.getpid(), 9)", 137)])
def test_a_keeper_passes_on_the_exit_code_and_lets_an_inner_one_clean_up(tmp_path, ending, exit_code):
    inner = tmp_path / "inner"
    inner.mkdir()
    script = f"""
import os, sys, time
from airflow_provider_rayllm.client.cluster.keeper import kept
with kept(["sh", "-c", "touch started; sleep 600"], {str(inner)!r}, sys.stdout, cwd={str(inner)!r}):
    while not os.listdir({str(inner)!r}):
        time.sleep(0.01)
    {ending}
"""
    with (
        (tmp_path / "log").open("wb") as log,
        keeper.kept([sys.executable, "-c", script], tmp_path / "outer", log) as outer,
    ):
        assert outer.wait(30) == exit_code
    assert not inner.exists()
