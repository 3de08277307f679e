"""What a task does in each mode, against a mock dashboard."""

import asyncio
import json
import time
from datetime import timedelta
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException, AirflowTaskTimeout
from airflow.sdk import DAG, Asset, AssetAlias
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

from airflow_provider_rayllm.hooks import _metrics
from airflow_provider_rayllm.operators import RetryFailedShardsOperator, VLLMBatchInferenceOperator
from airflow_provider_rayllm.spec.request import SECRETS_FILE
from tests.support.airflow_tasks import TaskRun, first_event
from tests.support.mock_dashboard import TOKEN

pytestmark = pytest.mark.usefixtures("ray_connection")


def make_task(try_number=1, **arguments):
    given = {"model": "org/model", "input_path": "/in", "output_path": "/out", "input_column": "q"}
    given |= {"task_id": "answer", "ray_conn_id": "ray", "poll_interval": 0.001}
    return TaskRun(VLLMBatchInferenceOperator(**{**given, **arguments}), try_number)


@pytest.fixture(params=[False, True], ids=["waiting", "deferred"])
def task(request):
    return lambda **arguments: make_task(deferrable=request.param, **arguments)


def test_a_job_that_succeeds_returns_its_summary_and_shows_its_log(task, dashboard):
    steps = iter(
        [lambda job: job.report(rows_total=8, rows_done=2, rows_per_second=4), lambda job: job.succeed()]
    )
    dashboard.on_submit = lambda job: job.say("100% of {a} line")
    dashboard.on_poll = lambda job: next(steps)(job)
    run = task()
    assert run.finish()["state"] == "succeeded"
    assert bool(run.triggers) == run.operator.deferrable
    assert run.log.getvalue().count("100% of {a} line") == 1
    assert "2 of 8 rows (25%), 4.0 rows/s" in run.log.getvalue()
    assert "RAYLLM_STATUS" not in run.log.getvalue()


@pytest.mark.parametrize("retryable", [True, False])
def test_a_failed_job_fails_the_task_with_its_cause_and_leaves_its_metrics(task, dashboard, retryable):
    dashboard.on_submit = lambda job: job.fail("No column 'q'.", retryable=retryable, rows_done=4)
    run = task()
    with pytest.raises(AirflowException, match=r"^No column 'q'\.") as caught:
        run.finish()
    assert isinstance(caught.value, AirflowFailException) != retryable
    assert (run.xcom["return_value"]["state"], run.xcom["return_value"]["rows_done"]) == ("failed", 4)


def test_a_task_that_fails_before_its_job_tells_the_report_its_output_and_its_error(task, dashboard):
    run = task(try_number=2, num_workers=0, aws_conn_id="aws", do_xcom_push=False)
    with pytest.raises(AirflowFailException, match="/rayllm/report/"):
        run.finish()
    assert run.xcom["rayllm_run"] == {"output_path": "/out", "aws_conn_id": "aws", "ray_job_url": None}
    assert run.xcom["rayllm_error"]["try_number"] == 2
    assert run.xcom["rayllm_error"]["error"].startswith("num_workers")


def test_the_code_of_a_failure_reaches_the_summary_and_the_report(task, dashboard):
    dashboard.on_submit = lambda job: job.fail("No room.", error_code="no_room")
    run = task()
    with pytest.raises(AirflowException):
        run.finish()
    assert [run.xcom[key]["error_code"] for key in ("return_value", "rayllm_error")] == ["no_room"] * 2


def test_progress_bars_stay_out_of_the_log(task, dashboard):
    bars = [
        "(Host pid=7) Loading safetensors checkpoint shards:   0% Completed | 0/1 [00:00<?, ?it/s]",
        "\rCapturing graphs:  50%|# | 1/2 [00:01<00:01,  1.00it/s]\r100%|##| 2/2 [00:02<00:00, 2.1s/it]",
        "model.safetensors: 100%|██████████| 269M/269M [00:03<00:00, 80.1MB/s]",
        "(Host pid=7) (EngineCore pid=9) \rCapturing graphs:   0%| | 0/2 [00:00<?, ?it/s]",
        "(Host pid=7, ip=10.0.0.2) ",
        "(Host pid=7) 100%|##| 2/2 [00:02<00:00, 2.1s/it] [repeated 4x across cluster] (Ray deduplicates)",
    ]
    lines = [*bars, f"{bars[1]}\rOut of memory", "(Host pid=8) Hello (again)"]
    dashboard.on_submit = lambda job: (job.say(*lines), job.succeed())[1]
    run = task()
    run.finish()
    assert "[00:0" not in run.log.getvalue()
    assert "pid=7" not in run.log.getvalue()
    assert "repeated" not in run.log.getvalue()
    assert "Out of memory" in run.log.getvalue()
    assert "(Host pid=8) Hello (again)" in run.log.getvalue()


@pytest.mark.parametrize("pasted", ["dt=1/part-000001\r\n dt=2 \n", ["dt=1/part-000001\r", " dt=2", ""]])
def test_a_pasted_list_of_shards_may_have_line_breaks_and_spaces(dashboard, pasted):
    TaskRun(
        RetryFailedShardsOperator(task_id="r", output_path="/out", shards=pasted, ray_conn_id="ray")
    ).finish()
    assert dashboard.job.request["retry"]["shards"] == ["dt=1/part-000001", "dt=2"]


def test_a_job_stopped_from_outside_fails_the_task(task, dashboard):
    dashboard.on_submit = lambda job: setattr(job, "state", "STOPPED")
    with pytest.raises(AirflowException, match="STOPPED"):
        task().finish()
    assert len(dashboard.submitted) == 1


def test_after_a_head_restart_the_job_is_submitted_again(task, dashboard):
    dashboard.on_submit = lambda job: dashboard.restart() if len(dashboard.submitted) == 1 else job.succeed()
    assert task().finish()["state"] == "succeeded"
    assert len(dashboard.submitted) == 2


def test_the_execution_timeout_stops_the_job_and_is_known_to_it(task, dashboard):
    dashboard.on_submit = lambda job: job.report(rows_done=3)
    run = task(execution_timeout=timedelta(seconds=0.1), poll_interval=60)
    with pytest.raises(AirflowTaskTimeout):
        run.finish()
    assert dashboard.job.state == "STOPPED"
    assert dashboard.job.request["deadline"] == pytest.approx(time.time(), abs=10)
    assert run.xcom["return_value"]["rows_done"] == 3


def test_killing_a_waiting_task_stops_the_job_it_attached_to_and_submits_no_other(dashboard):
    dashboard.on_submit = lambda job: None
    make_task(deferrable=True).start()
    run = make_task(try_number=2, poll_interval=60)
    run.operator._log_line = lambda line: line.startswith("Progress") and run.operator.on_kill()
    with pytest.raises(AirflowException, match="killed"):
        run.finish()
    assert [job.state for job in dashboard.submitted] == ["STOPPED"]


def test_a_cancelled_trigger_leaves_the_job_to_the_next_one(dashboard):
    dashboard.on_submit = lambda job: None
    trigger = make_task(deferrable=True).start()

    async def cancel():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await first_event(trigger)
        await trigger.cleanup()

    asyncio.run(cancel())
    assert dashboard.job.state == "RUNNING"
    dashboard.job.succeed()
    assert asyncio.run(first_event(type(trigger)(**trigger.serialize()[1]))).payload["verdict"] == "done"


@pytest.mark.parametrize(("task_state", "job_state"), [("failed", "STOPPED"), ("deferred", "RUNNING")])
def test_a_killed_trigger_stops_the_job_unless_another_took_over(
    dashboard, monkeypatch, task_state, job_state
):
    dashboard.on_submit = lambda job: None
    run = make_task(deferrable=True)
    trigger, instance = run.start(), run.context["ti"]
    trigger.task_instance = instance
    states = {instance.run_id: {"answer": task_state}}
    monkeypatch.setattr(RuntimeTaskInstance, "get_task_states", lambda **_: states)
    asyncio.run(trigger.on_kill())
    assert dashboard.job.state == job_state


@pytest.mark.parametrize(
    ("arguments", "message", "is_final"),
    [
        ({"sampling_params": {"temprature": 1}}, "Did you mean 'temperature'", True),
        ({"output_path": "ftp://bucket/out"}, "Give a local path, or a bucket", True),
        ({"ray_conn_id": "wrong_token"}, "refused the token", True),
        pytest.param(
            {"ray_conn_id": "absent"},
            "no connection 'absent'",
            False,
            marks=pytest.mark.skipif(
                version("apache-airflow").startswith("3.1."), reason="needs a supervisor"
            ),
        ),
    ],
)
def test_only_errors_that_no_retry_can_mend_fail_the_task_for_good(
    task, dashboard, set_connection, arguments, message, is_final
):
    set_connection("wrong_token", conn_type="rayllm", host=dashboard.address, password="wrong")
    run = task(**arguments)
    with pytest.raises(AirflowException, match=message) as caught:
        run.finish()
    assert isinstance(caught.value, AirflowFailException) == is_final
    assert (dashboard.submitted, run.xcom["return_value"]["state"]) == ([], "failed")


def test_secrets_travel_in_the_secrets_file_and_nowhere_else(task, dashboard, set_connection):
    extra = {"endpoint_url": "http://127.0.0.1:9", "aws_session_token": "hush-session"}
    set_connection("aws", conn_type="aws", login="hush-id", password="hush-key", extra=extra)
    set_connection("hub", conn_type="generic", password="hush-hub")
    set_connection("llm", conn_type="http", host="http://127.0.0.1:9/v1", password="hush-llm")
    run = task(aws_conn_id="aws", hf_conn_id="hub", endpoint_conn_id="llm", forward_aws_credentials=True)
    run.finish()
    job = dashboard.job
    assert len([value for value in job.files[SECRETS_FILE].values() if str(value).startswith("hush-")]) == 5
    assert job.request["run"]["endpoint"]["url"] == "http://127.0.0.1:9/v1"
    visible = json.dumps([job.body, job.request, run.xcom, run.triggers, run.log.getvalue()])
    assert "hush-" not in visible
    assert TOKEN not in visible


def test_a_remote_cluster_gets_the_s3_endpoint_but_no_keys_unless_asked(dashboard, set_connection):
    set_connection(
        "aws", conn_type="aws", login="id", password="key", extra={"endpoint_url": "http://s3:8333"}
    )
    make_task(aws_conn_id="aws").finish()
    assert dashboard.job.request["s3"]["endpoint_url"] == "http://s3:8333"
    assert SECRETS_FILE not in dashboard.job.files


def test_the_links_and_the_output_are_known_as_soon_as_the_job_is_submitted(dashboard, monkeypatch):
    monkeypatch.setenv("AIRFLOW__API__BASE_URL", "https://airflow.example/")
    with DAG("replies"):
        run = make_task(deferrable=True, output_path="/out/")
    run.start()
    job_url = f"{dashboard.address}/#/jobs/{dashboard.job.id}"
    assert run.xcom["rayllm_run"] == {"output_path": "/out", "aws_conn_id": None, "ray_job_url": job_url}
    assert {link.name: run.xcom[link.xcom_key] for link in run.operator.operator_extra_links} == {
        "Ray job": job_url,
        "Report": "https://airflow.example/rayllm/report/replies/"
        "manual__2026-12-01T00%3A00%3A00%2B00%3A00/answer?map_index=-1",
    }


@pytest.mark.parametrize(("output", "finished"), [("/out", "dt=2026-12-01"), ("/out/dt=2026-12-01", "")])
def test_outlets_hear_of_finished_partitions(task, dashboard, output, finished):
    dashboard.on_submit = lambda job: job.succeed(finished_partitions=[finished])
    asset, alias = Asset("replies"), AssetAlias("days")
    run = task(output_path=output, outlets=[asset, alias])
    run.finish()
    events = run.context["outlet_events"]
    assert (events[asset].extra["partitions"], events[asset].extra["rows_total"]) == (["dt=2026-12-01"], 10)
    assert [event.dest_asset_key.uri for event in events[alias].asset_alias_events] == [
        "file:///out/dt=2026-12-01"
    ]


def test_a_trial_starts_no_dag_that_waits_for_the_asset(task, dashboard):
    dashboard.on_submit = lambda job: job.succeed(is_a_trial=True)
    run = task(limit=10, outlets=[Asset("replies")])
    run.finish()
    assert (run.operator.outlets, list(run.context["outlet_events"])) == ([], [])


def test_the_tries_of_a_task_run_share_one_rendered_ceiling(dashboard):
    for number in (1, 2):
        make_task(number, max_gpu_hours="{{ 2 * 1.25 }}", limit="{{ none }}", sample="{{ '' }}").finish()
    first, second = (job.request for job in dashboard.submitted)
    assert first["task_run"] == second["task_run"] is not None
    assert [first["run"][name] for name in ("max_gpu_hours", "limit", "sample")] == [2.5, None, None]


def test_a_dag_that_is_partitioned_at_runtime_gets_an_event_for_each_partition(dashboard):
    sdk = pytest.importorskip("airflow.sdk")
    if not hasattr(sdk, "PartitionedAtRuntime"):
        pytest.skip("partition keys came with Airflow 3.3")
    dashboard.on_submit = lambda job: job.succeed(finished_partitions=["dt=1", "dt=2"])
    with DAG("keyed", schedule=sdk.PartitionedAtRuntime()):
        run = make_task(outlets=[Asset("replies")])
    run.finish()
    assert run.context["outlet_events"][Asset("replies")].partition_keys == {"dt=1", "dt=2"}


def test_throughput_reaches_airflows_metrics(task, dashboard, monkeypatch):
    seen = {}

    def record(name, value, tags=None):
        seen[name] = value

    monkeypatch.setattr(_metrics, "Stats", SimpleNamespace(gauge=record, incr=record))
    dashboard.on_submit = lambda job: job.succeed(rows_per_second=12.5, rows_generated=7)
    task().finish()
    assert (seen["rayllm.rows_per_second"], seen["rayllm.rows_generated"]) == (12.5, 7)


def test_a_partition_with_any_name_can_be_an_asset(dashboard):
    dashboard.on_submit = lambda job: job.succeed(finished_partitions=["city=São Paulo #2"])
    run = make_task(outlets=[AssetAlias("cities")])
    run.finish()
    [event] = run.context["outlet_events"][AssetAlias("cities")].asset_alias_events
    assert event.dest_asset_key.uri == "file:///out/city=S%C3%A3o%20Paulo%20%232"
    assert event.extra["partition"] == "city=São Paulo #2"


def test_a_secret_that_a_library_prints_reaches_neither_the_log_nor_xcom(task, dashboard, set_connection):
    def die(job):
        job.say("token hf_hush")
        job.state, job.details = "FAILED", {"driver_exit_code": 1, "message": "ValueError: bad token hf_hush"}

    set_connection("hf", conn_type="generic", password="hf_hush")
    dashboard.on_submit = die
    run = task(hf_conn_id="hf")
    with pytest.raises(AirflowException, match=r"bad token \*\*\*"):
        run.finish()
    assert "hf_hush" not in run.log.getvalue() + json.dumps(run.xcom)


def test_an_output_path_that_renders_as_none_is_refused(task, dashboard):
    with pytest.raises(AirflowFailException, match="output_path"):
        task(output_path="{{ none }}").finish()
    assert not dashboard.submitted


def test_the_summary_survives_a_few_failed_reads_of_the_log(task, dashboard):
    failures = iter([(500, "busy")] * 6)
    dashboard.on_submit = lambda job: job.succeed()
    dashboard.intercept = lambda method, path: next(failures, None) if "logs" in path else None
    assert task().finish()["rows_total"] == 10


def test_a_retry_does_not_guess(dashboard, mocker):
    with pytest.raises(AirflowFailException, match="empty list"):
        TaskRun(RetryFailedShardsOperator(task_id="retry", output_path="/out", shards=[])).finish()
    origin = {"ray_address": dashboard.address}
    mocker.patch("airflow_provider_rayllm.operators.retry.read_origin", return_value=origin)
    with pytest.raises(AirflowFailException, match="Give ray_conn_id"):
        TaskRun(RetryFailedShardsOperator(task_id="retry", output_path="/out")).finish()
