"""How another task of a DAG run stands. Workers and triggers can both ask."""

from airflow.providers.common.compat.sdk import XCom
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

from airflow_provider_rayllm.status.readiness import STATES_WITH_A_JOB, ProducerTry
from airflow_provider_rayllm.status.task_job import JOB_XCOM_KEY, TaskJob


def task_states(dag_id: str, run_id: str, task_id: str | None, index: int | None = None) -> list[str | None]:
    """One state, or without ``index`` one for each instance of a mapped task."""
    return list(_states_by_index(dag_id, run_id, task_id, index).values())


def task_tries(dag_id: str, run_id: str, task_id: str | None) -> list[ProducerTry]:
    """The latest of each instance. It takes a call for each."""

    def job_of(index: int) -> TaskJob | None:
        job = XCom.get_one(
            key=JOB_XCOM_KEY, dag_id=dag_id, run_id=run_id, task_id=task_id or "", map_index=index
        )
        return TaskJob.model_validate(job) if job else None

    states = _states_by_index(dag_id, run_id, task_id).items()
    return [ProducerTry(one, job_of(index) if one in STATES_WITH_A_JOB else None) for index, one in states]


def _states_by_index(
    dag_id: str, run_id: str, task_id: str | None, index: int | None = None
) -> dict[int, str | None]:
    if task_id is None:
        return {}
    states = RuntimeTaskInstance.get_task_states(
        dag_id=dag_id, task_ids=[task_id], run_ids=[run_id], map_index=index
    )
    return {
        -1 if name == task_id else int(name.rpartition("_")[2]): state
        for name, state in states.get(run_id, {}).items()
    }
