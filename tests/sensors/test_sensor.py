import asyncio
import json
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from airflow.providers.common.compat.sdk import (
    AirflowException,
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    TaskDeferred,
)
from airflow.sdk import DAG, Asset, BaseOperator
from airflow.sdk.execution_time.context import OutletEventAccessors

from airflow_provider_rayllm.errors import ConfigError, StorageError
from airflow_provider_rayllm.operators import PublishOutputOperator, RetryFailedShardsOperator
from airflow_provider_rayllm.sensors import PartitionCheckpointSensor
from airflow_provider_rayllm.triggers.partition import PartitionTrigger
from tests.support.airflow_tasks import first_event
from tests.support.outputs import Attempt, write_questions

DAY = "dt=2026-12-01"
both_modes = pytest.mark.parametrize("deferrable", [False, True], ids=["poke", "deferrable"])


@pytest.fixture
def start(tmp_path):
    questions = write_questions(tmp_path / "questions", [DAY], rows=2)
    return lambda **settings: Attempt(questions, tmp_path / "replies", **settings)


@pytest.fixture
def sensor_and_context(tmp_path, mocker):
    def make(**arguments):
        defaults = {
            "output_path": tmp_path / "replies",
            "partition": DAY,
            "poke_interval": 0.01,
            "timeout": 20,
        }
        with DAG("backfill") as dag:
            BaseOperator(task_id="answer")
            sensor = PartitionCheckpointSensor(task_id="wait", **{**defaults, **arguments})
        run = SimpleNamespace(start_date=datetime.now(UTC))
        context = {"dag": dag, "task": sensor, "run_id": "run", "dag_run": run, "ti": mocker.Mock()}
        return sensor, {**context, "outlet_events": OutletEventAccessors()}

    return make


def deferral_of(call, *arguments):
    with pytest.raises(TaskDeferred) as deferred:
        call(*arguments)
    return deferred.value


def fire(deferral):
    """As the triggerer does: from JSON to JSON."""
    _, arguments = deferral.trigger.serialize()
    trigger = PartitionTrigger(**json.loads(json.dumps(arguments)))
    return json.loads(json.dumps(asyncio.run(first_event(trigger)).payload))


def run(sensor, context):
    try:
        return sensor.execute(context)
    except TaskDeferred as deferral:
        return sensor.execute_complete(context, fire(deferral))


@both_modes
def test_a_complete_partition_gives_its_metrics_and_an_asset_event(start, sensor_and_context, deferrable):
    start().complete()
    sensor, context = sensor_and_context(deferrable=deferrable, outlets=[asset := Asset("replies")])

    metrics = json.loads(json.dumps(sensor.execute(context)))

    assert (metrics["partition"], metrics["state"], metrics["rows_done"]) == (DAY, "complete", 2)
    assert context["outlet_events"][asset].extra["partitions"] == [DAY]


@both_modes
def test_a_failed_partition_fails_the_try_with_its_cause_and_metrics(start, sensor_and_context, deferrable):
    start().fail_shard(DAY, 0, "disk full").give_up(DAY, "failed", "1 shard failed")
    sensor, context = sensor_and_context(deferrable=deferrable)

    with pytest.raises(AirflowException, match="1 shard failed") as failure:
        run(sensor, context)

    assert not isinstance(failure.value, AirflowFailException)
    assert context["ti"].xcom_push.call_args.kwargs["value"]["shards_failed"] == 1


@both_modes
def test_the_sensor_times_out(sensor_and_context, deferrable):
    with pytest.raises(AirflowSensorTimeout):
        run(*sensor_and_context(deferrable=deferrable, timeout=0.03))


def test_execution_timeout_holds_while_deferred(sensor_and_context):
    sensor, context = sensor_and_context(deferrable=True, execution_timeout=timedelta(seconds=5))
    assert deferral_of(sensor.execute, context).trigger.deadline == pytest.approx(time.time() + 5, abs=2)


@both_modes
def test_soft_fail_skips_on_a_timeout_and_on_a_failure(start, sensor_and_context, deferrable):
    with pytest.raises(AirflowSkipException):
        run(*sensor_and_context(deferrable=deferrable, soft_fail=True, timeout=0.03))
    start().give_up(DAY, "failed", "the engine died")
    with pytest.raises(AirflowSkipException):
        run(*sensor_and_context(deferrable=deferrable, soft_fail=True))


def test_a_redo_that_begins_before_the_task_resumes_defers_it_again_to_the_same_deadline(
    start, sensor_and_context
):
    sensor, context = sensor_and_context(deferrable=True)
    first = deferral_of(sensor.execute, context)
    start().complete()
    event = fire(first)
    redo = start(model="another/model", overwrite=True)

    second = deferral_of(sensor.execute_complete, context, event)

    assert second.trigger.deadline == first.trigger.deadline
    redo.complete()
    assert sensor.execute_complete(context, fire(second))["state"] == "complete"


def test_a_storage_error_in_the_triggerer_alone_does_not_fail_the_task(start, sensor_and_context, mocker):
    sensor, context = sensor_and_context(deferrable=True)
    deferral = deferral_of(sensor.execute, context)
    broken = mocker.patch("airflow_provider_rayllm.triggers.partition.StoreConnections.storage")
    broken.return_value.read.side_effect = StorageError("the keys have expired")
    event = fire(deferral)
    start().complete()
    assert sensor.execute_complete(context, event)["state"] == "complete"


@both_modes
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"partition": "2026-12-01"}, "key=value"),
        ({"min_share": "90"}, "min_share"),
        ({"output_path": ""}, "output_path"),
        ({"output_path": "ftp://bucket/key"}, "s3://"),
        ({"producer_task_id": "anwser"}, "Did you mean 'answer'"),
    ],
)
def test_a_wrong_setting_fails_with_no_retry(sensor_and_context, deferrable, arguments, message):
    with pytest.raises(AirflowFailException, match=message):
        run(*sensor_and_context(deferrable=deferrable, **arguments))


@pytest.mark.parametrize("share", [0, 90, float("nan")])
def test_a_wrong_share_is_refused_when_the_dag_is_parsed(sensor_and_context, share):
    with pytest.raises(ConfigError, match="min_share"):
        sensor_and_context(min_share=share)


def test_paths_and_the_share_are_templated(start, sensor_and_context, tmp_path):
    start().answer(DAY, [0])
    sensor, context = sensor_and_context(
        output_path="{{ root }}/replies/",
        partition="dt={{ ds }}/",
        min_share="{{ 1 / 2 }}",
        aws_conn_id="{{ None }}",
    )
    sensor.render_template_fields({"root": tmp_path, "ds": "2026-12-01"})
    assert sensor.execute(context)["share"] == 0.5


def test_only_this_providers_operators_are_held_to_their_own_job():
    with DAG("backfill"):
        PublishOutputOperator(task_id="publish", output_path="/out")
        RetryFailedShardsOperator.partial(task_id="mapped").expand(output_path=["/out"])
        BaseOperator(task_id="other")
        sensors = [
            PartitionCheckpointSensor(task_id=f"after_{name}", output_path="/out", producer_task_id=name)
            for name in ("publish", "mapped", "other")
        ]
    context = {"dag_run": SimpleNamespace(start_date=datetime.now(UTC))}
    assert [one._wait(context).producer_names_its_job for one in sensors] == [True, True, False]


def test_default_deferrable_is_honoured(sensor_and_context, monkeypatch):
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "true")
    assert sensor_and_context()[0].deferrable
    assert not sensor_and_context(deferrable=False)[0].deferrable


@pytest.mark.slow
def test_parsing_a_dag_and_loading_the_plugin_import_nothing_heavy():
    script = """
import sys
import airflow.sdk, airflow.providers.common.compat.sdk
before = set(sys.modules)
import airflow_provider_rayllm.plugin
from airflow_provider_rayllm.hooks import CheckpointHook
from airflow_provider_rayllm.sensors import PartitionCheckpointSensor
PartitionCheckpointSensor(task_id="wait", output_path="s3://bucket/replies")
assert not (heavy := {"pyarrow", "boto3", "ray", "fastapi"} & sys.modules.keys() - before), heavy
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
