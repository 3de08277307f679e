"""Checks and publishing, as tasks."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG, Asset

from airflow_provider_rayllm import DriftCheck, ShareCheck
from airflow_provider_rayllm.client.publishing import Approval, publish_output
from airflow_provider_rayllm.hooks import _metrics
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.operators import PublishOutputOperator, VLLMBatchInferenceOperator, _approvals
from tests.support.airflow_tasks import TaskRun
from tests.support.jobs import attempt_for, questions

ASSET = Asset("replies")


class Tasks:
    """The job runs in this process, and its status goes through the operator."""

    def __init__(self, job, reason=None, **settings):
        with DAG("d"):
            self._answer = VLLMBatchInferenceOperator(
                task_id="answer", outlets=[ASSET], **job.settings(**settings)
            )
            self._publish = PublishOutputOperator(
                task_id="publish", output_path=job.output, reason=reason, outlets=[ASSET]
            )
            self._answer >> ApprovalOperator(task_id="approve", subject="?") >> self._publish
        self.xcom, self._approval = {}, None

    def answer(self, **variables):
        run = TaskRun(self._answer, **variables)
        self.xcom["answer"] = run.xcom
        self._answer._wait = lambda _, submission, __: asyncio.run(attempt_for(submission.request).run())
        with mock.patch.object(_approvals, "task_states", return_value=[self._approval]):
            run.start()
        return run

    def approve(self):
        self._approval = "success"

    def publish(self):
        run = TaskRun(self._publish)
        run.context["ti"].xcom_pull = lambda task_ids, key="return_value", **_: self.xcom[task_ids].get(key)
        run.start()
        return run


def test_the_asset_event_comes_from_the_task_that_publishes_its_own_partitions(job):
    job.write(2, "dt=1/a.jsonl")
    job.write(2, "dt=2/a.jsonl")
    job.succeed(publish=False, partitions="dt=1")
    tasks = Tasks(job, publish=False, partitions="dt=2")
    answer = tasks.answer()
    assert answer.operator.outlets == []
    assert "Held back: 2 of 2 rows" in answer.xcom["review"]
    tasks.approve()
    for _ in range(2):  # as after a kill before Airflow heard of the first
        assert tasks.publish().context["outlet_events"][ASSET].extra["partitions"] == ["dt=2"]
    assert [path.parent.name for path in job.output.glob("*/_SUCCESS")] == ["dt=2"]
    assert Tasks(job, publish=False, partitions="dt=2").answer().operator.outlets == []


@pytest.mark.parametrize("by_the_same_task", [False, True])
def test_a_result_that_changed_after_its_approval_is_refused(job, by_the_same_task):
    job.write(2)
    tasks = Tasks(job, publish=False)
    tasks.answer()
    tasks.approve()
    job.write(questions(3))
    tasks.answer() if by_the_same_task else job.succeed(publish=False)
    with pytest.raises(AirflowFailException, match="was answered again since it was looked at"):
        tasks.publish()
    assert not list(job.output.glob("part-*"))


def test_an_approval_that_was_cleared_too_covers_only_the_result_that_it_first_showed(job):
    job.write(questions(2, first=1))
    tasks = Tasks(job, publish=False, checks=[ShareCheck(where=[("id", "=", 0)], at_least=0.1)])
    with pytest.raises(AirflowFailException):
        tasks.answer()
    job.write(questions(3))
    for _ in range(2):
        assert all(tasks.answer().xcom[_approvals.REVIEW_IDS_XCOM_KEY].values())
    job.write(questions(4))
    tasks.answer()
    tasks.approve()
    with pytest.raises(AirflowFailException, match="takes a new DAG run"):
        tasks.publish()


def test_an_approval_that_showed_nothing_covers_no_later_result(job):
    job.write(2)
    job.succeed(publish=False)
    publish_output(Storage(), str(job.output), Approval(by="test"), print)
    tasks = Tasks(job, publish=False)
    assert "Nothing is held back" in tasks.answer().xcom["review"]
    job.write(questions(3))
    tasks.answer()
    tasks.approve()
    with pytest.raises(AirflowFailException, match="takes a new DAG run"):
        tasks.publish()


def test_a_task_that_never_ran_vouches_for_nothing(job):
    job.write(2)
    job.succeed(publish=False)
    tasks = Tasks(job, publish=False)
    tasks.xcom["answer"] = {}
    with pytest.raises(AirflowFailException, match="has left nothing to publish"):
        tasks.publish()


def test_a_miss_fails_without_a_retry_and_reaches_xcom_and_the_metrics(job, monkeypatch):
    gauges = {}
    stats = SimpleNamespace(
        gauge=lambda name, value, **_: gauges.update({name: value}), incr=lambda *_, **__: 0
    )
    monkeypatch.setattr(_metrics, "Stats", stats)
    job.write(4)
    checks = [
        ShareCheck(where=[("id", "<", 1)], at_least=0.9, name="low ids"),
        DriftCheck(against=f"{job.folder}/{{{{ day }}}}", at_most=0.1),
    ]
    tasks = Tasks(job, reason="as agreed", checks=checks)
    with pytest.raises(AirflowFailException, match=r"0\.25, and must be at least 0\.9"):
        tasks.answer(day="monday")
    summary = tasks.xcom["answer"]["return_value"]
    assert summary["checks"][0] == {"name": "low ids", "value": 0.25, "passed": False}
    assert f"{job.folder}/monday has no published answers" in summary["warnings"][0]
    assert [gauges[f"rayllm.check_{kind}.d.answer.low_ids"] for kind in ("value", "passed")] == [0.25, 0]
    assert "It was published all the same: 'as agreed'" in tasks.publish().log.getvalue()
    job.assert_each_row_once(4)
