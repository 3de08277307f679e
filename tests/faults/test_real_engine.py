"""A kill and a resume on real vLLM."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.partitions import read_partition
from tests.support.engines import EMBEDDING_MODEL, SMALL_ENGINE, TEXT_MODEL, needs_vllm
from tests.support.jobs import questions, read_output, write_jsonl
from tests.support.ray_nodes import is_alive, wait_for

pytestmark = [pytest.mark.slow, needs_vllm]
ROWS = 48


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


def run_and_harm(ray, spec, harm):
    """The summary of a job that gets ``harm(its engine's core)`` once it has saved rows, and how many."""
    with ThreadPoolExecutor() as threads:
        job = threads.submit(run_job, JobRequest(run=spec), cluster=ray.cluster)
        saved = wait_for(
            lambda: read_partition(Storage(), spec.output_path).progress.totals.rows, 300, "the first rows"
        )
        [core] = engine_cores(ray)
        harm(core)
    return job.result().summary, saved


@pytest.fixture
def spec(tmp_path):
    return JobSpec(
        model=TEXT_MODEL,
        input_path=write_jsonl(tmp_path / "in.jsonl", questions(ROWS)),
        output_path=str(tmp_path / "out"),
        input_column="question",
        sampling_params={"temperature": 0, "max_tokens": 8, "ignore_eos": True},
        vllm_kwargs={"max_num_seqs": 4, **SMALL_ENGINE},
        checkpoint_config={"checkpoint_frequency": 4},
    )


def assert_each_row_is_whole_and_there_once(spec):
    assert [(row["id"], row["response_generated_tokens"]) for row in read_output(spec.output_path)] == [
        (number, 8) for number in range(ROWS)
    ]


def test_a_job_outlasts_its_engine_which_listens_on_loopback_only(shared_ray, spec):
    listening = set()

    def kill(core):
        listening.update(one.laddr.ip for one in core.net_connections() if one.status == psutil.CONN_LISTEN)
        core.kill()

    summary, _ = run_and_harm(shared_ray, spec, kill)
    assert (summary.state, summary.engine_restarts, summary.rows_generated) == ("succeeded", 1, ROWS)
    assert listening <= {"127.0.0.1"}
    assert_each_row_is_whole_and_there_once(spec)


@pytest.mark.extended
def test_a_killed_driver_takes_its_engine_along_and_the_job_resumes(shared_ray, spec):
    def kill_the_driver(core):
        for driver in named(shared_ray, "-m airflow_provider_rayllm.runtime.driver"):
            driver.kill()
        wait_for(lambda: not is_alive(core.pid), 90, "the engine to end with its job")

    killed, saved = run_and_harm(shared_ray, spec, kill_the_driver)
    resumed = run_job(JobRequest(run=spec), cluster=shared_ray.cluster).summary
    assert (killed.state, resumed.state) == ("failed", "succeeded")
    assert saved <= resumed.rows_resumed < ROWS
    assert resumed.rows_generated == ROWS - resumed.rows_resumed
    assert_each_row_is_whole_and_there_once(spec)


@pytest.mark.extended
def test_columns_of_two_models_resume_after_a_kill(shared_ray, spec):
    columns = {
        "topic": {
            "task": "classify",
            "labels": ["Yes", "No"],
            "template": "{input}\n\nA question? Yes or No.",
        },
        "summary": {"template": "{input}\n\nYou said {topic}. Why?", "when": [("id", "!=", 1)]},
        "vector": {"task": "embed", "model": EMBEDDING_MODEL, "input_column": "summary"},
    }
    settings = spec.model_dump() | {"output_columns": columns, "rows_per_shard": 12}
    spec, progress = JobSpec.parse(settings), lambda: read_partition(Storage(), spec.output_path).progress
    with ThreadPoolExecutor() as threads:
        job = threads.submit(run_job, JobRequest(run=spec), cluster=shared_ray.cluster)
        saved = wait_for(
            lambda: progress().totals.of("summary").generated_tokens // 8, 400, "the first summaries"
        )
        for driver in named(shared_ray, "-m airflow_provider_rayllm.runtime.driver"):
            driver.kill()
    resumed = run_job(JobRequest(run=spec), cluster=shared_ray.cluster).summary
    assert (job.result().summary.state, resumed.state) == ("failed", "succeeded"), resumed.error
    print(resumed.model_dump_json())
    topic, summary, _ = resumed.columns.values()
    assert topic.rows_resumed >= 12
    assert topic.rows_generated + topic.rows_resumed == ROWS
    assert saved <= summary.rows_resumed < ROWS
    rows = read_output(spec.output_path)
    assert [(row["id"], row["summary_generated_tokens"], len(row["vector"] or ())) for row in rows] == [
        (1, None, 0) if number == 1 else (number, 8, 384) for number in range(ROWS)
    ]
