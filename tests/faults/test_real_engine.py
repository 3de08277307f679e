"""A kill and a resume on real vLLM."""

import threading
from contextlib import suppress

import psutil
import pytest

from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.partitions import read_partition
from tests.support.jobs import questions, read_output, write_jsonl
from tests.support.ray_nodes import is_alive, wait_for

pytestmark = pytest.mark.slow
ROWS = 96


def named(ray, title):
    found = []
    for process in psutil.Process(ray.keeper_pid).children(recursive=True):
        with suppress(psutil.Error):  # it has just ended
            found += [process] if title in " ".join(process.cmdline()) else []
    return found


def engine_cores(ray):
    """A core has the command line of the server that it was forked from. Ray's dashboard has one too."""
    forked = set(named(ray, "multiprocessing.forkserver")) - set(named(ray, "ray.dashboard"))
    return [one for one in forked if one.parent() in forked]


def test_a_job_outlasts_its_engine_and_resumes_after_its_driver_is_killed(shared_ray, tmp_path):
    output = str(tmp_path / "out")
    spec = JobSpec(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        input_path=write_jsonl(tmp_path / "in.jsonl", questions(ROWS)),
        output_path=output,
        input_column="question",
        sampling_params={"temperature": 0, "max_tokens": 8, "ignore_eos": True},
        vllm_kwargs={"max_num_seqs": 4},
        checkpoint_config={"checkpoint_frequency": 4},
    )
    summaries = []

    def run():
        summaries.append(run_job(JobRequest(run=spec), cluster=shared_ray.cluster).summary)

    def saved():
        return read_partition(Storage(), output).progress.totals.rows

    first_try = threading.Thread(target=run, daemon=True)
    first_try.start()
    before = wait_for(saved, 300, "the first rows")
    [core] = engine_cores(shared_ray)
    listening = [one.laddr.ip for one in core.net_connections() if one.status == psutil.CONN_LISTEN]
    assert set(listening) <= {"127.0.0.1"}
    core.kill()
    before += 25
    wait_for(lambda: saved() >= before and engine_cores(shared_ray), 300, "the next engine's rows")
    [core] = engine_cores(shared_ray)

    for driver in named(shared_ray, "-m airflow_provider_rayllm.runtime.driver"):
        driver.kill()
    first_try.join(60)
    wait_for(lambda: not is_alive(core.pid), 30, "the engine to end with its job")

    run()
    killed, resumed = summaries
    assert (killed.state, resumed.state) == ("failed", "succeeded")
    assert before <= resumed.rows_resumed < ROWS
    assert resumed.rows_generated == ROWS - resumed.rows_resumed
    assert [(row["id"], row["response_generated_tokens"]) for row in read_output(output)] == [
        (number, 8) for number in range(ROWS)
    ]
