"""The operator that publishes what a job has held back."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException, BaseOperator, Context

from airflow_provider_rayllm.errors import ConfigError, RayLLMError
from airflow_provider_rayllm.hooks._assets import METRICS_IN_EVENTS, emit_partition_events
from airflow_provider_rayllm.hooks._connections import OutputConnections
from airflow_provider_rayllm.io.storage.paths import is_within, normalize, relative_to
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.operators._approvals import REVIEW_IDS_XCOM_KEY, relatives_of_kind
from airflow_provider_rayllm.operators._arguments import optional, templatable, without_empty_values
from airflow_provider_rayllm.operators._base import JobOperator
from airflow_provider_rayllm.operators._lineage import lineage
from airflow_provider_rayllm.operators._links import RUN_XCOM_KEY, task_run_name
from airflow_provider_rayllm.operators._rendering import KeepsText
from airflow_provider_rayllm.remedies import advice_line
from airflow_provider_rayllm.status.counts import fill_in_checks, fill_in_counts
from airflow_provider_rayllm.status.summary import Summary

__all__ = ["PublishOutputOperator"]


class PublishOutputOperator(KeepsText, BaseOperator):
    """Publish what ``publish=False`` or a failed check has held back: files, table, ``_SUCCESS`` and assets.

    After a task that answered, it publishes that task's partitions, and only as that task left them.
    Otherwise it publishes all that is held. It runs on the worker, and needs no Ray.

    :param output_path: The output of that task, or one of its partitions.
    :param reason: Publish past a failed check. It is stored with the check's result.
    :param aws_conn_id: For an output on S3. By default, that of the task that answered.
    :param gcp_conn_id: The same for Google Cloud Storage.
    :param azure_conn_id: The same for Azure.
    :param postgres_conn_id: The same for an ``output_table`` in Postgres.
    """

    template_fields: Sequence[str] = (
        "output_path",
        "reason",
        "aws_conn_id",
        "gcp_conn_id",
        "azure_conn_id",
        "postgres_conn_id",
    )
    ui_color = JobOperator.ui_color

    def __init__(
        self,
        *,
        output_path: str | PathLike[str],
        reason: str | None = None,
        aws_conn_id: str | None = None,
        gcp_conn_id: str | None = None,
        azure_conn_id: str | None = None,
        postgres_conn_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.output_path = templatable(output_path)
        self.reason = reason
        self.aws_conn_id = aws_conn_id
        self.gcp_conn_id = gcp_conn_id
        self.azure_conn_id = azure_conn_id
        self.postgres_conn_id = postgres_conn_id

    def get_openlineage_facets_on_start(self) -> Any:
        return lineage([], self.output_path)

    def execute(self, context: Context) -> dict[str, Any]:
        try:
            return self._publish(context)
        except RayLLMError as error:
            kind = AirflowException if error.retryable else AirflowFailException
            raise kind(f"{error}{advice_line(error.code)}") from None

    def _publish(self, context: Context) -> dict[str, Any]:
        from airflow_provider_rayllm.client.publishing import Approval, publish_output  # loads pyarrow

        instance: Any = context["ti"]
        given = {name: getattr(self, name) for name in OutputConnections.model_fields}
        stores = OutputConnections.parse(without_empty_values(given))
        if not optional(self.output_path):
            raise ConfigError("output_path is empty. Did the task that answers fail before it had a result?")
        root = normalize(stores.take_from(self.output_path))
        seen = self._left_by_earlier_tasks(instance, root, stores)
        approval = Approval(
            by=task_run_name(instance),
            reason=str(optional(self.reason) or "").strip() or None,
            partitions=[name for name, _ in seen] or None,
            ids={review_id for _, review_id in seen} or None,
        )
        storage = Storage(stores.with_postgres(stores.store_access()))
        partitions = publish_output(storage, root, approval, lambda line: self.log.info("%s", line))
        summary = Summary(state="succeeded", output_path=root)
        fill_in_counts(summary, [one.progress for one in partitions], {})
        fill_in_checks(summary, {one.name: one.review for one in partitions})
        complete = [one.name for one in partitions if one.status == "complete"]
        summary.partitions_done = len(complete)
        if not complete:
            self.outlets = []  # Airflow gives an event to each asset that a succeeded task still names
        emit_partition_events(context, root, complete, summary.model_dump(include=METRICS_IN_EVENTS))
        if self.do_xcom_push and not self.multiple_outputs:
            instance.xcom_push(key="output_path", value=root)
        return summary.model_dump(mode="json")

    def _left_by_earlier_tasks(
        self, instance: Any, root: str, stores: OutputConnections
    ) -> list[tuple[str, str]]:
        """Each partition's name with its id. Their connections fill the gaps in ``stores``."""
        jobs, seen = set[str](), list[tuple[str, str]]()
        for task in relatives_of_kind(self, JobOperator, upstream=True):
            if not (runs := _pull(instance, task.task_id, RUN_XCOM_KEY)):
                jobs.add(task.task_id)  # it has not run, so what is held is another run's
            for run in runs:
                path = normalize(run["output_path"])
                if is_within(path, root) or is_within(root, path):
                    jobs.add(task.task_id)
                    for name in OutputConnections.model_fields:
                        setattr(stores, name, getattr(stores, name) or run.get(name))
            for ids in _pull(instance, task.task_id, REVIEW_IDS_XCOM_KEY):
                seen += [(relative_to(path, root), one) for path, one in ids.items() if is_within(path, root)]
        if jobs and not seen:
            raise ConfigError(
                f"The task {min(jobs)!r} has left nothing to publish in {root}. Give it publish=False, and "
                "let it finish."
            )
        return seen


def _pull(instance: Any, task_id: str, key: str) -> list[dict[str, Any]]:
    """A mapped task has one value for each index."""
    found = instance.xcom_pull(task_ids=task_id, key=key)
    return [found] if isinstance(found, dict) else list(filter(None, found or ()))
