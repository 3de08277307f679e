"""Waits for a partition by its checkpoints."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, NoReturn

from airflow.providers.common.compat.sdk import (
    XCOM_RETURN_KEY,
    AirflowException,
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    BaseSensorOperator,
    Context,
    PokeReturnValue,
    conf,
)

from airflow_provider_rayllm.errors import ConfigError, RayLLMError, did_you_mean
from airflow_provider_rayllm.hooks._assets import emit_partition_events
from airflow_provider_rayllm.hooks._connections import StoreConnections
from airflow_provider_rayllm.hooks._task_states import task_states, task_tries
from airflow_provider_rayllm.io.storage.paths import normalize
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.operators._arguments import optional, templatable
from airflow_provider_rayllm.operators._base import JobOperator
from airflow_provider_rayllm.operators._rendering import KeepsText
from airflow_provider_rayllm.operators.publish import PublishOutputOperator
from airflow_provider_rayllm.status.metrics import partition_name
from airflow_provider_rayllm.status.readiness import PartitionWait, Verdict
from airflow_provider_rayllm.triggers.partition import PartitionTrigger

# The trigger wakes the task at the deadline. Airflow ends it this much later, if no triggerer is running.
_DEFERRAL_GRACE_SECONDS = 120
_METRICS_IN_ASSET_EVENTS = ("state", "share", "rows_total", "rows_failed", "rows_truncated")


class PartitionCheckpointSensor(KeepsText, BaseSensorOperator):
    """Succeed once a partition of an output is complete, and return its metrics.

    It fails on a failed partition, and keeps waiting on one that was stopped or is being redone.

    :param output_path: The job's ``output_path``.
    :param partition: Its ``key=value`` folders below ``output_path``. By default, the whole output.
    :param min_share: Below 1, succeed as soon as this share of the rows is in published files.
    :param producer_task_id: The task of this DAG run that writes the partition. While it can still run,
        a failure, or a result that an earlier run left, is waited out. Once it has ended without having
        written or checked the partition, the sensor fails.
    :param aws_conn_id: For an output on S3. By default, boto3 finds its own keys.
    :param gcp_conn_id: The same for Google Cloud Storage.
    :param azure_conn_id: The same for Azure.
    :param deferrable: Wait in the triggerer, which must then see ``output_path`` too.
    """

    template_fields: Sequence[str] = (
        "output_path",
        "partition",
        "min_share",
        "producer_task_id",
        "aws_conn_id",
        "gcp_conn_id",
        "azure_conn_id",
    )
    ui_color = "#e3f1fc"

    def __init__(
        self,
        *,
        output_path: str | os.PathLike[str],
        partition: str = "",
        min_share: float | str = 1.0,
        producer_task_id: str | None = None,
        aws_conn_id: str | None = None,
        gcp_conn_id: str | None = None,
        azure_conn_id: str | None = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.output_path = templatable(output_path)
        self.partition = partition
        self.min_share = _share(min_share) if isinstance(min_share, int | float) else min_share
        self.producer_task_id = producer_task_id
        self.aws_conn_id = aws_conn_id
        self.gcp_conn_id = gcp_conn_id
        self.azure_conn_id = azure_conn_id
        if deferrable is None:
            deferrable = conf.getboolean("operators", "default_deferrable", fallback=False)
        self.deferrable = deferrable

    def poke(self, context: Context) -> PokeReturnValue:
        try:
            wait = self._wait(context)
            producer = self.dag_id, context.get("run_id", ""), wait.producer_task_id
            verdict = wait.check(self._storage, task_states(*producer), partial(task_tries, *producer))
        except RayLLMError as error:
            if error.retryable:
                raise
            self._fail(AirflowFailException(str(error)))
        self.log.info("%s", verdict.message)
        if verdict.outcome == "wait":
            return PokeReturnValue(False)
        if verdict.outcome == "failed":
            self._fail_with_metrics(context, verdict)
        metrics = dict(verdict.metrics)
        if self.outlets:
            in_event = {name: metrics[name] for name in _METRICS_IN_ASSET_EVENTS}
            emit_partition_events(context, wait.output_path, [wait.partition], in_event)
        return PokeReturnValue(True, metrics)

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            return super().execute(context)
        # Airflow does not enforce execution_timeout while a task is deferred.
        limit = self.execution_timeout.total_seconds() if self.execution_timeout else self.timeout
        return self.execute_complete(context, {"deadline": time.time() + min(limit, self.timeout)})

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        """The trigger only wakes the task, which looks again: a redo may have begun in between."""
        try:
            if result := self.poke(context):
                return result.xcom_value
        except RayLLMError as error:
            if not self.silent_fail:
                if self.never_fail:
                    self._fail(error)
                raise
            self.log.error("%s", error)
        seconds_left = event["deadline"] - time.time()
        if seconds_left <= 0:
            self._fail(AirflowSensorTimeout("The sensor timed out before the partition was ready."))
        trigger = PartitionTrigger(
            wait=asdict(self._wait(context)),
            **self._connections.model_dump(),
            dag_id=self.dag_id,
            run_id=context.get("run_id", ""),
            poke_interval=self.poke_interval,
            deadline=event["deadline"],
        )
        timeout = timedelta(seconds=seconds_left + _DEFERRAL_GRACE_SECONDS)
        self.defer(trigger=trigger, method_name="execute_complete", timeout=timeout)

    def _wait(self, context: Context) -> PartitionWait:
        output_path = self._connections.take_from(self.output_path)
        if not isinstance(output_path, str) or not optional(output_path):
            raise ConfigError(f"output_path is {self.output_path!r}. Give the output_path of the job.")
        producer, since, is_ours = optional(self.producer_task_id), 0.0, False
        if producer:
            others = [task_id for task_id in self.dag.task_ids if task_id != self.task_id]
            if producer not in others:
                hint = did_you_mean(producer, others)
                raise ConfigError(f"producer_task_id is {producer!r}, no other task of this DAG. {hint}")
            run = context["dag_run"]
            since = (run.start_date or run.run_after).timestamp()
            kind = self.dag.get_task(producer).operator_class
            is_ours = isinstance(kind, type) and issubclass(kind, JobOperator | PublishOutputOperator)
        name = partition_name(optional(self.partition) or "")
        return PartitionWait(normalize(output_path), name, _share(self.min_share), producer, since, is_ours)

    @cached_property
    def _connections(self) -> StoreConnections:
        return StoreConnections(
            **{name: optional(getattr(self, name)) for name in StoreConnections.model_fields}
        )

    @cached_property
    def _storage(self) -> Storage:
        return self._connections.storage()

    def _fail_with_metrics(self, context: Context, verdict: Verdict) -> NoReturn:
        if self.do_xcom_push and (instance := context.get("ti")):  # a task that raises returns nothing
            instance.xcom_push(key=XCOM_RETURN_KEY, value=dict(verdict.metrics))
        # A producer that we cannot see may still try again, so the sensor's own retries apply.
        is_final = optional(self.producer_task_id) is not None
        self._fail(AirflowFailException(verdict.message) if is_final else AirflowException(verdict.message))

    def _fail(self, error: Exception) -> NoReturn:
        if self.soft_fail or self.never_fail:
            raise AirflowSkipException(str(error)) from None
        raise error from None


def _share(value: float | str) -> float:
    try:
        if 0 < float(value) <= 1:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"min_share is {value!r}, but must be above 0 and at most 1, such as 0.9 for 90%.")
