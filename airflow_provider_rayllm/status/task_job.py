"""Which of an output's partitions and attempts are a task's own. Other tasks may write there too."""

from dataclasses import dataclass

from pydantic import BaseModel, Field

from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.runs import Run, read_own_runs

JOB_XCOM_KEY = "rayllm_job"


class TaskJob(BaseModel, defer_build=True):
    """The job of a task's latest try, as the task tells it in an XCom."""

    name: str | None
    """The job's `Run` has it too."""
    output_path: str
    partitions: list[str] = Field(default_factory=list)
    """Known once the job has ended, if it got as far as listing its input."""
    refused: list[str] = Field(default_factory=list)
    """Those whose stored answers it would not replace."""


@dataclass(frozen=True)
class OwnWork:
    partitions: frozenset[str] | None
    """``None`` for all, where nothing tells which."""
    runs: list[Run]
    """Of all the task's tries, oldest first."""
    has_planned: bool
    """Whether the latest try claimed any partition."""
    refused: frozenset[str] = frozenset()


def read_own_work(storage: Store, output_path: str, task_run: str, job: TaskJob | None) -> OwnWork:
    name = job and job.name  # a task can attach to a job that another one started
    found = read_own_runs(storage, output_path)
    runs = [run for run in found if run.task_run == task_run or (name and run.job_name == name)]
    partitions = (job.partitions if job else None) or (runs[-1].partitions if runs else [])
    return OwnWork(
        None if partitions is None else frozenset(partitions),
        runs,
        has_planned=any(run.job_name == name for run in runs),
        refused=frozenset(job.refused if job else ()),
    )
