"""A page that is served for a task. It leads with that try, since the output may be another run's work."""

from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.remedies import advice_line, remedy_for
from airflow_provider_rayllm.status.overview import Overview, read_overview
from airflow_provider_rayllm.status.report.advice import Advice, retry_for
from airflow_provider_rayllm.status.task_job import TaskJob, read_own_work

_FAILED = ("failed", "up_for_retry")
_ANSWERED = ("succeeded", "held")
_NO_CAUSE = (
    "The task left no cause. It was marked failed, or its process was ended, or Airflow could not start it "
    "or render its templates. Its log says which."
)
_MEND_IT = (
    "Mend what the error names, in the task's settings, its connections or its input. Then run the task "
    "again. It pays for no saved answer twice."
)
_RUN_AGAIN = "Run the task again. It does whatever is left, and then lets later tasks start."
_UNPAUSE = "Unpause the DAG. That also lets its other runs start, those that are due by its schedule too."


@dataclass(frozen=True)
class TaskTry:
    state: str | None = None
    number: int = 0
    started_at: float = 0
    ended_at: float = 0
    error: str | None = None
    error_code: str | None = None
    dag_is_paused: bool = False
    dag_run_is_queued: bool = False

    @property
    def has_failed(self) -> bool:
        return self.state in _FAILED

    @property
    def waits_for_unpausing(self) -> bool:
        return self.dag_is_paused and self.state in (None, "scheduled", "up_for_retry")


@dataclass(frozen=True)
class LivePage:
    task: str = ""
    links: dict[str, str] = field(default_factory=dict)
    """Addresses by their labels."""
    this_try: TaskTry | None = None
    address: str = ""
    """Of the report. Its other views add a parameter."""
    repairs: str | None = None
    """The report of the task that this one is a retry for."""
    for_the_script: dict[str, Any] = field(default_factory=dict)
    """What the page needs to call Airflow's API, with the visitor's own rights."""
    task_run: str | None = None
    job: TaskJob | None = None

    def read_overview(self, storage: Store, output_path: str) -> Overview:
        """Of this task's own partitions and attempts."""
        own = read_own_work(storage, output_path, self.task_run, self.job) if self.task_run else None
        if own and not own.partitions and self.this_try and self.this_try.state == "success":
            own = replace(own, partitions=None)  # it did not say which, and no error is there to show instead
        return read_overview(storage, output_path, own)

    @property
    def refresh_seconds(self) -> int:
        return 30 if self.this_try and self.this_try.state in ("success", "failed") else 5


def lead_with(task: TaskTry, overview: Overview | None = None, output: Advice | None = None) -> Advice:
    """``output`` itself, if that is the whole truth about this try."""
    written_at = overview.newest_partition.updated_at if overview else 0
    own = output if written_at >= task.started_at else None
    if task.state == "success":
        if output and output.state in _ANSWERED:
            return output
        if output and overview and overview.is_a_finished_trial:
            return replace(output, state="succeeded")
        return Advice("succeeded", "The task succeeded")
    if task.state in ("running", "deferred"):
        if own and own.state in ("running", "silent"):
            return own
        return Advice("running", "The job has ended" if own else "The job is starting")
    if task.state in ("upstream_failed", "skipped", "removed"):
        return Advice("stopped", f"The task did not run: its state is {task.state.replace('_', ' ')}")
    if not task.has_failed:
        return _why_it_waits(task)

    code = own.error_code if own and not task.error else task.error_code
    cause = (task.error or (own and own.cause) or _NO_CAUSE).removesuffix(advice_line(code)).rstrip()
    lead = Advice("failed", "The task failed", cause, _MEND_IT if task.error else None)
    if remedy := remedy_for(code):
        retry = retry_for(remedy, overview) if overview else None
        lead = Advice("failed", remedy.title, cause, remedy.advice, retry, remedy.settings)
    if task.waits_for_unpausing:
        headline = f"{lead.headline}, and Airflow will not try again while the DAG is paused"
        return replace(lead, headline=headline, action=_UNPAUSE, retry=None)
    if task.state == "up_for_retry":
        return replace(lead, headline=f"{lead.headline}, and Airflow will try again", retry=None)
    is_published = output and output.state == "succeeded" and written_at > task.ended_at
    if code == "check_failed" and is_published:
        return Advice("failed", "A check failed, and the output has been published since", cause, _RUN_AGAIN)
    a_retry_mends_it = not task.error or (remedy and remedy.retry is not None)
    if overview and output and a_retry_mends_it and _was_taken_up_since(task, overview):
        if output.state in _ANSWERED:
            headline = "The task failed, and its output has been repaired since"
            return Advice("failed", headline, cause, _RUN_AGAIN)
        if output.state == "running":
            action = "Wait for that job to end, then run the task again."
            return Advice("failed", "The task failed, and a job is writing to its output now", cause, action)
    return lead


def _why_it_waits(task: TaskTry) -> Advice:
    if task.waits_for_unpausing:
        return Advice("paused", "The task cannot start, since its DAG is paused", action=_UNPAUSE)
    if task.state is None and task.dag_run_is_queued:
        action = "If that lasts, let another run of the DAG end: it allows only `max_active_runs` at once."
        return Advice("waiting", "The task's DAG run is queued", action=action)
    return Advice("waiting", f"The task is {(task.state or 'not scheduled yet').replace('_', ' ')}")


def _was_taken_up_since(task: TaskTry, overview: Overview) -> bool:
    """A try that claimed nothing has left old results in place, which look as complete as repaired ones."""
    rewritten = {one.name for one in overview.partitions if one.updated_at > task.ended_at}
    if (own := overview.own) and not own.has_planned:
        return bool(own.refused) and own.refused <= rewritten
    return bool(rewritten)
