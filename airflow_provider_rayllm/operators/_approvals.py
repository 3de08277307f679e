"""What a task that answers leaves for the approval and the publishing after it."""

from typing import Any

from airflow_provider_rayllm.hooks._task_states import task_states
from airflow_provider_rayllm.status.summary import JobStatus

REVIEW_IDS_XCOM_KEY = "rayllm_review_ids"
"""`JobStatus.review_ids`, by which a later task publishes nothing but what this one has left."""
_HAS_ASKED = {"scheduled", "queued", "running", "deferred", "awaiting_input", "success"}


def announce_review(task: Any, instance: Any, status: JobStatus) -> None:
    """If the task was cleared alone, an approval shows its earlier result, and so counts for no id."""
    from airflow.providers.standard.operators.hitl import HITLOperator

    states = (
        state
        for approval in relatives_of_kind(task, HITLOperator, upstream=False)
        for index in {-1, instance.map_index}
        for state in task_states(instance.dag_id, instance.run_id, approval.task_id, index)
    )
    ids = status.review_ids if _HAS_ASKED.isdisjoint(states) else dict.fromkeys(status.review_ids, "")
    instance.xcom_push(key="review", value=status.review)
    instance.xcom_push(key=REVIEW_IDS_XCOM_KEY, value=ids)


def relatives_of_kind(task: Any, kind: type, upstream: bool) -> list[Any]:
    relatives = task.get_flat_relatives(upstream=upstream) if task.has_dag() else []
    return [one for one in relatives if issubclass(getattr(one, "operator_class", type(one)), kind)]
