"""A task's life under a real scheduler and triggerer, on a real Ray.

The cases mostly wait, so several run at once, each in a thread; a test then reports one of them.
"""

import json
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest

from airflow_provider_rayllm.client.cluster.api import JobsApi
from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from tests.support.airflow_jobs import Relay, SlowJob, write_questions
from tests.support.airflow_services import connection_to, wait_for
from tests.support.jobs import read_output
from tests.support.s3 import Bucket

pytestmark = [pytest.mark.slow, pytest.mark.engines]

CASES = {}
CASES_AT_ONCE = 6  # with more on two cores, a Ray that is starting can give up
# It starts Ray twice. The short fault campaign restarts a head too.
EXTENDED = {"after_a_head_restart_the_job_is_submitted_again_and_resumes"}
BUSY_STATE = {"waiting": "running", "deferred": "deferred"}


def case(function):
    CASES[function.__name__] = function
    return function


def in_both_modes(function):
    for mode in BUSY_STATE:
        CASES[f"{function.__name__}-{mode}"] = partial(function, mode=mode)
    return function


def add_connection(airflow, cluster):
    conn_id = f"ray_{uuid.uuid4().hex[:8]}"
    airflow.add_connection(conn_id, **connection_to(cluster))
    return conn_id


@in_both_modes
def a_job_is_shown_while_it_runs_and_outlasts_a_dashboard_outage(airflow, job, mode, **_):
    with closing(Relay(job.cluster.address)) as relay:
        conn_id = add_connection(airflow, replace(job.cluster, address=relay.address))
        task = job.start(airflow, f"lifecycle_{mode}", ray_conn_id=conn_id)
        job.wait_until_generating()
        task.wait_for_state(BUSY_STATE[mode])
        wait_for(lambda: "of 600 rows" in task.log(), "progress in the task's log")
        links = task.links()
        assert links["Ray job"] == f"{relay.address}/#/jobs/{job.ray_jobs()[0].submission_id}"
        assert links["Report"].startswith(f"{airflow.url}/rayllm/report/lifecycle_{mode}/")

        relay.is_down = True
        wait_for(lambda: "does not answer" in task.log(), "the outage to be noticed")
        relay.is_down = False
        job.release()
        task.wait_for_state("success")
    assert job.states() == ["SUCCEEDED"]
    assert (task.xcom()["state"], task.xcom()["rows_generated"]) == ("succeeded", 600)
    assert task.links() == links
    assert task.log().count("Running entrypoint") == 1
    job.assert_each_row_is_answered_once()


@in_both_modes
def a_wrong_column_fails_with_its_cause_and_is_not_retried(airflow, job, mode, **_):
    write_questions(job.input, ["one"], column="questions")
    task = job.start(airflow, f"lifecycle_{mode}_retrying")
    assert task.wait_for_state("failed")["try_number"] == 1
    assert task.xcom()["state"] == "failed"
    assert "questions" in task.xcom()["error"]
    assert "Traceback" not in task.log()
    assert job.model.starts() == 0


@in_both_modes
def a_job_stopped_from_outside_fails_the_task_and_keeps_its_metrics(airflow, job, mode, **_):
    task = job.start(airflow, f"lifecycle_{mode}")
    job.wait_until_generating()
    with JobsApi(job.cluster) as api:
        api.stop(job.ray_jobs()[0].submission_id)
    task.wait_for_state("failed")
    assert "STOPPED" in task.xcom()["error"]
    assert task.xcom()["rows_done"] > 0
    assert job.states() == ["STOPPED"]


@in_both_modes
def clearing_and_marking_failed_each_stop_the_job(airflow, job, mode, **_):
    task = job.start(airflow, f"lifecycle_{mode}")
    job.wait_until_generating()
    handover = f"Another trigger follows Ray job {job.ray_jobs()[0].submission_id}"
    task.clear()

    def has_a_job_again():
        # Airflow ends the old trigger only once the new try is scheduled, so that try can be the quicker.
        # A trigger's last line goes to the triggerer's own log if it arrives after the trigger's end.
        logs = task.log() + (airflow.home / "triggerer.log").read_text()
        return job.states() == ["STOPPED", "RUNNING"] or handover in logs

    wait_for(has_a_job_again, "a successor to the stopped job, or a handover")
    jobs = job.ray_jobs()
    first_line = f"Running entrypoint for job {jobs[-1].submission_id}"
    tries_that_show_it = 2 if len(jobs) == 1 else 1
    wait_for(lambda: task.log().count(first_line) >= tries_that_show_it, "the new try to follow its job")
    task.wait_for_state(BUSY_STATE[mode], attempt=2)
    task.mark("failed")
    wait_for(lambda: job.states() == ["STOPPED"] * len(jobs), "the job to stop")


@in_both_modes
def the_execution_timeout_fails_the_task_and_ends_the_job(airflow, job, mode, **_):
    task = job.start(airflow, f"lifecycle_{mode}_timed")
    task.wait_for_state("failed")
    assert "AirflowTaskTimeout" in task.log()
    assert task.xcom()["state"] == "stopped"
    wait_for(
        lambda: [ray_job.has_ended for ray_job in job.ray_jobs()] == [True], "the job to end", timeout=60
    )


@case
def after_a_worker_crash_the_retry_attaches_and_the_cluster_has_seen_one_job(airflow, job, **_):
    task = job.start(airflow, "lifecycle_waiting_retrying")
    wait_for(job.ray_jobs, "the job")
    os.kill(task.info()["pid"], signal.SIGKILL)
    wait_for(lambda: "Attaching to Ray job" in task.log(), "the retry to attach")
    job.release()
    assert task.wait_for_state("success")["try_number"] == 2
    assert job.states() == ["SUCCEEDED"]
    job.assert_each_row_is_answered_once()


@case
def after_a_head_restart_the_job_is_submitted_again_and_resumes(airflow, job, **_):
    with embedded_ray() as first:
        conn_id = add_connection(airflow, first.cluster)
        jobs = {mode: SlowJob(job.output.parent / mode, first.cluster) for mode in BUSY_STATE}
        tasks = {mode: jobs[mode].start(airflow, f"lifecycle_{mode}", ray_conn_id=conn_id) for mode in jobs}
        for each in jobs.values():
            wait_for(lambda each=each: first.cause_of_death() or each.model.answered(), "an answer", 240)
            assert not first.cause_of_death()
            each.wait_until_generating()
    with embedded_ray(port=urlsplit(first.cluster.address).port, token=first.cluster.token):
        for each in jobs.values():
            each.release()
        for mode, task in tasks.items():
            assert task.wait_for_state("success")["try_number"] == 1
            assert task.xcom()["rows_resumed"] > 0
            jobs[mode].assert_each_row_is_answered_once()


@case
def a_task_on_a_private_ray_waits_and_its_ray_ends_when_it_is_killed(airflow, job, **_):
    task = job.start(airflow, "lifecycle_deferred", ray_conn_id="")
    job.wait_until_generating()
    info = task.info()
    assert info["state"] == "running"
    assert "waits instead of deferring" in task.log()
    processes = psutil.Process(info["pid"]).children(recursive=True)
    folder = processes[0].cwd()
    os.kill(info["pid"], signal.SIGKILL)
    assert len(processes) > 5
    assert psutil.wait_procs(processes[1:], timeout=60)[1] == []
    wait_for(lambda: not os.path.exists(folder), "Ray's folder to go")


@case
def mapped_tasks_each_run_a_job_and_their_asset_events_start_a_dag(airflow, job, **_):
    days = ["dt=2026-12-01", "dt=2026-12-02"]
    job.release()
    for day in days:
        write_questions(job.input / day, [day])
    job.start(airflow, "lifecycle_mapped").run.wait_for_success()
    assert sorted(row["response"] for row in read_output(job.output)) == [
        f"echo: {{{{ literally }}}} {d}" for d in days
    ]

    query = {"source_dag_id": "lifecycle_mapped"}
    events = airflow.api("GET", "/assets/events", params=query)["asset_events"]
    extras = [event["extra"] for event in events if event["name"] == "mapped_replies"]
    assert sorted(day for extra in extras for day in extra["partitions"]) == days

    def consumed():
        runs = airflow.api("GET", "/dags/lifecycle_consumer/dagRuns")["dag_runs"]
        tasks = [airflow.run("lifecycle_consumer", run["dag_run_id"]).task("consume") for run in runs]
        return [extra for task in tasks for extra in task.xcom() or []]

    # Not always both: Airflow keeps an event that comes while a run is queued for the run after it.
    assert all(extra in extras for extra in wait_for(consumed, "the downstream DAG", interval=2))
    uris = {asset["uri"] for asset in airflow.api("GET", "/assets", params={"only_active": False})["assets"]}
    assert uris >= {f"file://{job.output}/{day}" for day in days}


@case
def forwarded_keys_open_s3_and_reach_no_log_xcom_or_job_listing(airflow, job, s3, ray, **_):
    secret = s3.access.secrets.aws_secret_access_key
    extra = json.dumps({"endpoint_url": s3.access.s3.endpoint_url, "region_name": "us-east-1"})
    airflow.add_connection(
        "store", conn_type="aws", login=s3.access.secrets.aws_access_key_id, password=secret, extra=extra
    )
    bucket = s3.name
    s3.client.create_bucket(Bucket=bucket)
    s3.client.upload_file(str(job.input / "questions.jsonl"), bucket, "task/in/questions.jsonl")
    job.release()
    paths = {"input": f"{s3.url}/task/in", "output": f"{s3.url}/task/out"}
    task = airflow.trigger("lifecycle_s3", model=job.model.path, aws_conn_id="store", **paths).task("answer")
    task.wait_for_state("success")
    assert task.xcom()["rows_generated"] == 600

    stored = s3.client.list_objects_v2(Bucket=bucket, Prefix="task/out/")["Contents"]
    contents = [s3.client.get_object(Bucket=bucket, Key=item["Key"])["Body"].read() for item in stored]
    logs = [*airflow.home.rglob("*.log"), *ray.folder.glob("session_latest/logs/job-*")]
    contents += [path.read_bytes() for path in logs]
    contents.append(json.dumps([task.xcom(), task.xcom("rayllm_run"), task.info()]).encode())
    with JobsApi(job.cluster) as api:
        contents.append(api._call("GET", "/api/jobs/").content)
    assert not any(
        hidden.encode() in content for content in contents for hidden in (secret, job.cluster.token)
    )


@pytest.fixture(scope="module")
def outcomes(request, airflow, shared_ray, seaweed_endpoint, tmp_path_factory):
    """Starts the cases that were selected."""
    selected = [item for item in request.session.items if getattr(item, "function", None) is test_task]
    given = {"airflow": airflow, "ray": shared_ray, "s3": Bucket(seaweed_endpoint, "lifecycle")}
    with ThreadPoolExecutor(CASES_AT_ONCE) as pool:
        yield {
            name: pool.submit(
                CASES[name], job=SlowJob(tmp_path_factory.mktemp("case"), shared_ray.cluster), **given
            )
            for name in (item.callspec.params["name"] for item in selected)
        }


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.extended) if name in EXTENDED else name for name in CASES]
)
def test_task(name, outcomes):
    outcomes[name].result()


def test_a_triggerer_restart_leaves_the_job_running(airflow, ray_cluster, tmp_path):
    job = SlowJob(tmp_path, ray_cluster)
    task = job.start(airflow, "lifecycle_deferred")
    wait_for(lambda: "Following Ray job" in task.log(), "the trigger to start")
    airflow.restart("triggerer")
    wait_for(lambda: task.log().count("Following Ray job") == 2, "the new triggerer to take over")
    job.release()
    task.wait_for_state("success")
    assert job.states() == ["SUCCEEDED"]


def test_the_connection_form_is_there_and_its_test_works(airflow, ray_cluster):
    hooks = airflow.http.get("/ui/connections/hook_meta").raise_for_status().json()
    [form] = [hook for hook in hooks if hook["connection_type"] == "rayllm"]
    assert form["standard_fields"]["password"]["title"] == "Token"

    def connect(**fields):
        body = {"connection_id": "tried", **connection_to(ray_cluster), **fields}
        return airflow.api("POST", "/connections/test", json=body)

    assert connect()["status"] is True
    assert "refused the token" in connect(password="wrong")["message"]
