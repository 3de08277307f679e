"""A page that is served for a task. It leads with that try, since the output may be another run's work."""

from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_rayllm.remedies import advice_line, remedy_for
from airflow_provider_rayllm.status.overview import Overview
from airflow_provider_rayllm.status.report.advice import Advice, retry_for

_FAILED = ("failed", "up_for_retry")
_NO_CAUSE = (
    "The task left no cause. It was marked failed, or its process was ended, or Airflow could not start it "
    "or render its templates. Its log says which."
)


@dataclass(frozen=True)
class TaskTry:
    state: str | None = None
    number: int = 0
    started_at: float = 0
    ended_at: float = 0
    error: str | None = None
    error_code: str | None = None
    refused_folder: str | None = None

    @property
    def has_failed(self) -> bool:
        return self.state in _FAILED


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

    @property
    def refresh_seconds(self) -> int:
        return 30 if self.this_try and self.this_try.state in ("success", "failed") else 5


def lead_with(task: TaskTry, overview: Overview | None = None, output: Advice | None = None) -> Advice:
    """``output`` itself, if that is the whole truth about this try."""
    written_at = overview.newest_partition.updated_at if overview else 0
    own = output if written_at >= task.started_at else None
    if task.state == "success":
        return output if output and output.state == "succeeded" else Advice("succeeded", "The task succeeded")
    if task.state in ("running", "deferred"):
        if own and own.state in ("running", "silent"):
            return own
        return Advice("running", "The job has ended" if own else "The job is starting")
    if task.state in ("upstream_failed", "skipped", "removed"):
        return Advice("stopped", f"The task did not run: its state is {task.state.replace('_', ' ')}")
    if not task.has_failed:
        return Advice("waiting", f"The task is {(task.state or 'not scheduled yet').replace('_', ' ')}")

    code = own.error_code if own and not task.error else task.error_code
    cause = (task.error or (own and own.cause) or _NO_CAUSE).removesuffix(advice_line(code)).rstrip()
    lead = Advice("failed", "The task failed", cause)
    if remedy := remedy_for(code):
        retry = retry_for(remedy, overview, task.refused_folder) if overview else None
        lead = Advice("failed", remedy.title, cause, remedy.advice, retry, remedy.settings)
    if task.state == "up_for_retry":
        return replace(lead, headline=f"{lead.headline}, and Airflow will try again", retry=None)
    if output and written_at > task.ended_at and (lead.retry is not None or not task.error):
        if output.state == "succeeded":
            action = "Run the task again. It finds its work done, turns green, and lets later tasks start."
            return Advice("failed", "The task failed, and its output has been repaired since", cause, action)
        if output.state == "running":
            action = "Wait for that job to end, then run the task again."
            return Advice("failed", "The task failed, and a job is writing to its output now", cause, action)
    return lead
