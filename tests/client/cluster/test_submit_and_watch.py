import io
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_provider_rayllm.client.cluster.api import Cluster, ClusterError, JobsApi
from airflow_provider_rayllm.client.cluster.prepare import with_absolute_paths
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.client.cluster.submit import Owner, Submission, submit_or_attach
from airflow_provider_rayllm.client.cluster.watch import MAX_RESUBMISSIONS
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest


def request(deadline=None, **settings):
    given = {"model": "org/model", "input_path": "/in", "output_path": "/out", "input_column": "q"}
    return JobRequest(run=JobSpec.parse({**given, **settings}), deadline=deadline)


@pytest.fixture
def api(dashboard):
    with JobsApi(dashboard.cluster) as client:
        yield client


@pytest.fixture
def submit(api):
    def submit_as(attempt="1", task="task", **settings):
        return submit_or_attach(api, Submission(request(**settings), Secrets(), Owner(task, attempt)), print)

    return submit_as


def test_a_leftover_token_is_dropped_for_a_cluster_that_takes_none(dashboard, submit):
    dashboard.takes_tokens = False
    submit()
    assert len(dashboard.submitted) == 1


@pytest.fixture
def skip_ahead(monkeypatch):
    def skip(seconds):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return skip


def test_the_code_is_uploaded_once_and_holds_the_package(dashboard, submit):
    submit()
    submit(task="other", output_path="/other")
    [code] = {job.body["runtime_env"]["py_modules"][0] for job in dashboard.submitted}
    assert [method for method, path, _ in dashboard.calls if path.endswith(code[6:])].count("PUT") == 1
    names = zipfile.ZipFile(io.BytesIO(dashboard.packages[code])).namelist()
    assert "airflow_provider_rayllm/spec/job.py" in names


def test_a_retry_attaches_to_the_running_job_even_with_another_deadline(dashboard, submit):
    first = submit("1", deadline=time.time() + 100)
    assert submit("2", deadline=time.time() + 200).submission_id == first.submission_id
    assert len(dashboard.submitted) == 1


def test_an_ended_job_gets_a_successor(dashboard, submit):
    first = submit("1")
    dashboard.job.fail("no luck")
    assert submit("2").submission_id == first.submission_id.removesuffix("1") + "2"


def test_of_racing_clients_one_submits_and_all_watch_that_job(dashboard, submit):
    with ThreadPoolExecutor(6) as pool:
        watches = list(pool.map(submit, "123456"))
    assert {watch.submission_id for watch in watches} == {job.id for job in dashboard.submitted}
    assert len(dashboard.submitted) == 1


def test_a_submit_whose_answer_is_lost_makes_no_second_job(dashboard, submit, monkeypatch):
    monkeypatch.setattr("airflow_provider_rayllm.client.cluster.submit._FIRST_CONTACT_SECONDS", 10)
    dashboard.on_submit = lambda job: (504, "Gateway Timeout")
    assert submit().submission_id == dashboard.job.id
    assert len(dashboard.submitted) == 1


def test_a_job_that_an_earlier_try_left_with_other_settings_is_stopped(dashboard, submit):
    submit(task="neighbour", output_path="/elsewhere")
    submit("1")
    submit("2", num_workers=4)
    assert [job.state for job in dashboard.submitted] == ["RUNNING", "STOPPED", "RUNNING"]


def test_a_ray_that_is_too_old_is_refused(dashboard, submit):
    dashboard.version = "2.9.3"
    with pytest.raises(ConfigError, match=r"runs Ray 2\.9\.3"):
        submit()


def test_a_job_has_no_hidden_time_limit(api, submit, skip_ahead):
    watch = submit()
    skip_ahead(30 * 24 * 3600)
    assert watch.poll(api).verdict == "wait"


def test_a_job_stopped_by_the_previous_try_is_submitted_again(api, submit):
    old, new = submit("1"), submit("2")
    old.stop(api, "Cleared")
    assert new.poll(api).verdict == "resubmit"


def test_an_attached_job_stopped_much_later_was_stopped_from_outside(dashboard, api, submit, skip_ahead):
    submit("1")
    watch = submit("2")
    skip_ahead(3600)
    dashboard.job.state = "STOPPED"
    assert watch.poll(api).verdict == "done"
    assert "STOPPED" in watch.status.summary.error


def test_the_deadline_of_an_earlier_try_does_not_fail_this_one(dashboard, api, submit, skip_ahead):
    submit("1", deadline=time.time() + 1000)
    watch = submit("2", deadline=time.time() + 5000)
    skip_ahead(1001)
    dashboard.job.fail("The deadline passed.")
    assert watch.poll(api).verdict == "resubmit"


def test_a_task_does_not_stop_the_job_that_another_task_started(dashboard, api, submit):
    submit(task="daily")
    submit(task="by hand").stop(api, "Cleared")
    assert dashboard.job.state == "RUNNING"


def test_a_late_stop_spares_a_job_that_got_the_same_id_after_a_restart(dashboard, api, submit):
    old = submit("1")
    dashboard.restart()
    assert submit("2").submission_id == old.submission_id
    old.stop(api, "Cleared")
    assert dashboard.job.state == "RUNNING"


def test_a_pending_job_is_stopped_once_it_starts(dashboard, api, submit):
    watch = submit()
    states = iter(["PENDING", "PENDING", "RUNNING"])
    dashboard.on_poll = lambda job: setattr(job, "state", next(states, job.state))
    watch.stop(api, "Cleared", wait=0)
    assert dashboard.job.state == "STOPPED"


@pytest.mark.parametrize("answer", [(503, "Unavailable"), (404, "nginx: Not Found"), (200, "<html>Sign in")])
def test_an_outage_is_waited_out_and_not_taken_for_a_restart(dashboard, api, submit, answer):
    watch = submit()
    dashboard.intercept = lambda *_: answer
    assert [watch.poll(api).verdict for _ in range(3)] == ["wait"] * 3
    dashboard.intercept = lambda *_: None
    dashboard.job.succeed()
    assert watch.poll(api).verdict == "done"
    assert watch.status.summary.state == "succeeded"


def test_a_long_outage_fails_the_try_and_leaves_the_job(dashboard, api, submit, skip_ahead):
    watch = submit()
    dashboard.intercept = lambda *_: (503, "Unavailable")
    watch.poll(api)
    skip_ahead(1000)
    assert watch.poll(api).verdict == "done"
    assert "next try attaches" in watch.status.summary.error
    assert (dashboard.job.state, watch.status.retryable) == ("RUNNING", True)


def test_the_summary_arrives_where_the_log_cannot_be_tailed(dashboard, api, submit):
    watch = submit()
    dashboard.intercept = lambda method, path: (500, "no such route") if "/v0/" in path else None
    assert watch.poll(api).verdict == "wait"
    dashboard.job.succeed(rows_total=77)
    watch.poll(api)
    assert watch.status.summary.rows_total == 77


@pytest.mark.parametrize(
    ("details", "cause"),
    [
        ({"driver_exit_code": -9, "message": "..."}, "out of memory"),
        (
            {"driver_exit_code": 1, "message": 'Traceback:\n  File "x"\nImportError: no vllm\nbye'},
            "FAILED: ImportError: no vllm",
        ),
        ({"message": "runtime_env setup failed: disk full"}, "disk full"),
    ],
)
def test_a_driver_that_dies_without_a_word_gets_a_short_cause(dashboard, api, submit, details, cause):
    watch = submit()
    dashboard.job.report(rows_done=5)
    dashboard.job.state, dashboard.job.details = "FAILED", details
    watch.poll(api)
    summary = watch.status.summary
    assert cause in summary.error
    assert (summary.state, summary.rows_done, "\n" in summary.error) == ("failed", 5, False)


def test_a_head_that_keeps_restarting_ends_the_run(dashboard):
    dashboard.on_poll = lambda job: dashboard.restart()
    dashboard.on_submit = lambda job: setattr(job, "state", "PENDING")
    status = run_job(request(), cluster=dashboard.cluster, poll_interval=0)
    assert "head" in status.summary.error
    assert len(dashboard.submitted) == MAX_RESUBMISSIONS + 1


@pytest.mark.parametrize(("raised", "state"), [(KeyboardInterrupt, "STOPPED"), (OSError, "RUNNING")])
def test_an_interruption_stops_the_job_but_a_fault_of_the_client_does_not(dashboard, raised, state):
    def interrupt(_):
        if dashboard.job.state == "RUNNING":
            raise raised

    with pytest.raises(raised):
        run_job(request(), cluster=dashboard.cluster, on_status=interrupt)
    assert dashboard.job.state == state


def test_a_dashboard_that_hangs_times_out(dashboard):
    dashboard.intercept = lambda *_: time.sleep(0.1)
    with (
        JobsApi(Cluster(dashboard.address, timeout=0.01)) as api,
        pytest.raises(ClusterError, match="Timeout"),
    ):
        api.ray_version()


@pytest.mark.parametrize(
    "address", ["ray://head:10001", "head:8265", "http://", "http://me:pw@head", "http://h:x"]
)
def test_an_address_that_is_no_dashboard_is_refused_without_its_password(address):
    with pytest.raises(ConfigError, match="Ray address") as caught:
        Cluster(address)
    assert "pw" not in str(caught.value)


def test_relative_paths_become_absolute_and_hub_names_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "adapters/a").mkdir(parents=True)
    relative = request(
        input_path=["in/*.csv", "s3://bucket/in/"],
        output_path="out",
        checkpoint_config={"path": "saved"},
        lora_config={"column": "who", "adapters": {"a": "adapters/a", "b": "org/adapter"}},
    )
    spec = with_absolute_paths(relative).run
    assert spec.input_path == [f"{tmp_path}/in/*.csv", "s3://bucket/in"]
    assert (spec.output_path, spec.checkpoint_config.path) == (f"{tmp_path}/out", f"{tmp_path}/saved")
    assert spec.lora_config.adapters == {"a": f"{tmp_path}/adapters/a", "b": "org/adapter"}
    assert spec.model == "org/model"
