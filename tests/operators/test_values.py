"""A value reaches the job as the DAG, or the task before, gave it."""

from types import SimpleNamespace

import pytest
from airflow.sdk import DAG
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import ErrorResponse, XComCountResponse, XComSequenceIndexResult

from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator
from airflow_provider_rayllm.planner.fingerprint import differences
from airflow_provider_rayllm.sensors import PartitionCheckpointSensor
from tests.support.airflow_tasks import TaskRun

pytestmark = pytest.mark.usefixtures("ray_connection")

COMMON = {"model": "org/model", "input_column": "q", "ray_conn_id": "ray", "poll_interval": 0.001}


def task(name, **arguments):
    given = {"input_path": "/in", "output_path": f"/{name}", **COMMON, **arguments}
    return VLLMBatchInferenceOperator(task_id=name, **given)


@pytest.mark.parametrize("native", [False, True])
def test_text_stays_text(dashboard, native):
    texts = {"a": "3.10", "b": "1,2", "c": "'x'", "d": "\n", "e": "", "f": "1_000", "g": "True"}
    with DAG("texts", render_template_as_native_obj=native):
        variables = {**texts, "h": "{{ params.version }}"}
        answer = task("a", template_vars=variables, filters=[("v", "in", ["3.10"])], partitions=["2026"])
        sensor = PartitionCheckpointSensor(task_id="wait", output_path="/a", partition="1.10")
    TaskRun(answer, params={"version": "3.10"}).finish()
    sent = dashboard.job.request["run"]
    assert sent["template_vars"] == {**texts, "h": "3.10"}
    assert (sent["filters"], sent["partitions"]) == ([[["v", "in", ["3.10"]]]], ["2026"])
    assert TaskRun(sensor).operator.partition == "1.10"


def test_a_variable_that_was_stored_as_a_number_is_the_same_as_its_text():
    stored, same, other = ({"template": "{v}", "template_vars": {"v": one}} for one in (3.1, "3.1", "3.10"))
    assert (len(differences(stored, same)), len(differences(stored, other))) == (0, 1)


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_tasks_output_path_is_the_next_tasks_input(dashboard, deferrable):
    with DAG("chain"):
        first = task("first", deferrable=deferrable)
        second = task("second", input_path=first.output["output_path"], deferrable=deferrable)
    (run := TaskRun(first)).finish()
    TaskRun(second, ti=SimpleNamespace(xcom_pull=lambda key, **_: run.xcom[key])).finish()
    assert (second.upstream_task_ids, dashboard.job.request["run"]["input_path"]) == ({"first"}, "/first")


def test_the_output_paths_of_a_mapped_task_are_the_next_tasks_input(dashboard, monkeypatch):
    with DAG("mapped"):
        partial = VLLMBatchInferenceOperator.partial(task_id="first", input_path="/in", **COMMON)
        first = partial.expand(output_path=["/a", "/b"])
        second = task("second", input_path=first.output["output_path"])
    runs = [TaskRun(first.unmap({"output_path": path})) for path in ("/a", "/b")]
    for run in runs:
        run.finish()

    def send(message):
        if not hasattr(message, "offset"):
            return XComCountResponse(len=len(runs))
        found = runs[message.offset :]
        return XComSequenceIndexResult(root=found[0].xcom[message.key]) if found else ErrorResponse()

    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", SimpleNamespace(send=send), raising=False)
    TaskRun(second).finish()
    assert dashboard.job.request["run"]["input_path"] == ["/a", "/b"]
