"""Real Ray and Airflow around real engines. These take the whole GPU."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from airflow_provider_rayllm import VLLMBatchInferencer
from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.airflow_services import REPOSITORY, AirflowServices, wait_for
from tests.support.engines import TEXT_MODEL, needs_a_gpu
from tests.support.jobs import read_output, write_jsonl
from tests.support.ray_cluster import connected_to

pytestmark = [pytest.mark.slow, needs_a_gpu]

ROWS = [{"q": f"What is the capital of {country}?"} for country in ("France", "Japan")]
GREEDY = {"temperature": 0, "max_tokens": 12}
SHARE = {"gpus_per_worker": 0.1}
EAGER = {"enforce_eager": True}


def test_a_warm_engine_and_a_transform_on_fractions_of_the_gpu(tmp_path):
    def run(name, **settings):
        files = {"input_path": write_jsonl(tmp_path / "in.jsonl", ROWS), "output_path": str(tmp_path / name)}
        spec = {"model": TEXT_MODEL, "vllm_kwargs": EAGER, "input_column": "q", "keep_warm": 600}
        summary = run_job(
            JobRequest(run=JobSpec.parse(spec | SHARE | files | settings)), None, ray.cluster
        ).summary
        assert summary.state == "succeeded", summary.error
        return summary.engines_reused, [row["response"] for row in read_output(tmp_path / name)]

    with embedded_ray() as ray:
        reused, answers = run("first", sampling_params=GREEDY)
        assert (reused, "Paris" in answers[0], "Tokyo" in answers[1]) == (0, True, True)
        labels = [f"The capital of {country}" for country in ("Japan", "France")]
        assert run("second", task="classify", labels=labels) == (1, labels[::-1])
        with connected_to(ray) as module:
            inferencer = VLLMBatchInferencer(model=TEXT_MODEL, vllm_kwargs=EAGER)
            rows = inferencer.transform(
                module.data.from_items(ROWS), input_column="q", sampling_params=GREEDY, **SHARE
            )
            assert sorted(row["response"] for row in rows.take_all()) == sorted(answers)


def test_an_example_dag_is_killed_and_resumes_over_gsm8k(shared_data, tmp_path):
    lines = (shared_data / "gsm8k/test.jsonl").read_text().splitlines()
    # The GPU answers them once in two seconds, which leaves no time for a kill.
    days = range(1, 9)
    for day in days:
        rows = [
            {"id": at, "question": f"Day {day}. {json.loads(line)['question']}"}
            for at, line in enumerate(lines)
        ]
        write_jsonl(tmp_path / "in" / f"dt=2026-12-{day:02}" / "rows.jsonl", rows)
    settings = {"RAYLLM_DAILY_SCHEDULE": "", "HOME": str(Path.home())}
    with AirflowServices(tmp_path / "airflow", settings, [REPOSITORY / "dags"]) as airflow:
        airflow.start("api-server", "scheduler", "dag-processor")
        task = airflow.trigger("rayllm_demo", tickets=tmp_path / "in", replies=tmp_path / "out").task(
            "answer"
        )
        task.wait_for_state("running")
        process = task.info()["pid"]
        while not list(tmp_path.glob("out/*/part-*")):
            assert psutil.pid_exists(process), task.log()[-6000:]
            time.sleep(0.02)
        os.kill(process, signal.SIGKILL)
        task.wait_for_state("failed")
        task.clear()
        wait_for(lambda: task.info()["state"] != "failed", "the clearing")
        task.wait_for_state("success", timeout=400)
        summary = task.xcom()
    print(json.dumps(summary))
    assert 0 < summary["rows_resumed"] < summary["rows_total"] == len(days) * len(lines)
    assert summary["rows_generated"] == summary["rows_total"] - summary["rows_resumed"]
    for folder in tmp_path.glob("out/dt=*"):
        rows = read_output(folder)
        assert [row["id"] for row in rows] == list(range(len(lines)))
        assert all(row["reply"] for row in rows)
        assert (folder / "_SUCCESS").exists()
