"""What a task that answers leaves for the approval and the publishing after it."""

from typing import Any

from airflow_provider_rayllm.hooks._task_states import task_states
from airflow_provider_rayllm.status.summary import JobStatus

REVIEW_IDS_XCOM_KEY = "rayllm_review_ids"
"""`JobStatus.review_ids`, by which a later task publishes nothing but what this one has left."""
_HAS_ASKED = {"scheduled", "queued", "running", "deferred", "awaiting_input", "success"}


def announce_review(task: Any, instance: Any, status: JobStatus) -> None:
    """An approval that shows an earlier result counts for no id."""
    from airflow.providers.standard.operators.hitl import HITLOperator

    ids, approvals = status.review_ids, relatives_of_kind(task, HITLOperator, upstream=False)
    if any(_shows_an_earlier_result(one, instance, status) for one in approvals):
        ids = dict.fromkeys(ids, "")
        task.log.warning("The approval keeps the text of an earlier try. To publish, start a new DAG run.")
    instance.xcom_push(key="review", value=status.review)
    instance.xcom_push(key=REVIEW_IDS_XCOM_KEY, value=ids)


def _shows_an_earlier_result(approval: Any, instance: Any, status: JobStatus) -> bool:
    """Airflow keeps the first text of an approval for the whole DAG run, even if it is cleared."""
    earlier = status.tries_with_other_ids
    if "succeeded" in earlier or (earlier and approval.trigger_rule != "all_success"):
        return True
    return any(
        state in _HAS_ASKED
        for index in {-1, instance.map_index}
        for state in task_states(instance.dag_id, instance.run_id, approval.task_id, index)
    )


def relatives_of_kind(task: Any, kind: type, upstream: bool) -> list[Any]:
    relatives = task.get_flat_relatives(upstream=upstream) if task.has_dag() else []
    return [one for one in relatives if issubclass(getattr(one, "operator_class", type(one)), kind)]
