"""The one decision that is made at each poll, by a waiting task, a trigger and the command line alike."""

import re
import time
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, Field

from airflow_provider_rayllm.client.cluster.api import ClusterError, JobsApi, RayJob
from airflow_provider_rayllm.client.cluster.logs import LogCursor
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.status.summary import JobStatus

OUTAGE_SECONDS = 900.0
MAX_RESUBMISSIONS = 5
STOP_SECONDS = 28.0
# After a clear, the new try can attach before the old one's stop has arrived or taken effect.
_HANDOVER_SECONDS = 120.0
_STOP_POLL_SECONDS = 0.5
_LAST_READS = 6
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# tqdm's, which vLLM and the libraries below it draw: "Loading: 50%|##  | 1/2 [00:01<00:01, 1.0it/s]".
_PROGRESS_BAR = re.compile(r"(?:^|(?<=\r))[^\r]*\[[\d:]+(?:<[\d:?]+)?, +[\d.?]+ ?\w*/\w+[^\]\r]*\]")
# What Ray and vLLM put around each piece of a bar: the names of its processes, and how often it came.
_AROUND_A_BAR = re.compile(r"(?: ?\(\w+ pid=[^()]+\))*(?: *\[repeated \d+x across cluster\].*)?")
_EXCEPTION_LINE = re.compile(r"[\w.]*(Error|Exception)\b.*")


@dataclass
class Poll:
    verdict: Literal["wait", "resubmit", "done"] = "wait"
    lines: list[str] = field(default_factory=list)
    """What is new in the job's log, and what the poll itself has to say."""


class JobWatch(BaseModel, defer_build=True):
    """All that is known of a job between polls: plain JSON with no secret, which a trigger can carry."""

    submission_id: str
    metadata: dict[str, str]
    """The job's own. Ids start over when the head restarts, so this tells the job from a namesake."""
    task: str
    attempt: str
    since: float
    deadline: float | None = None
    resubmissions: int = 0
    failed_last_reads: int = 0
    unreachable_since: float | None = None
    cursor: LogCursor = Field(default_factory=LogCursor)
    status: JobStatus

    def poll(self, api: JobsApi) -> Poll:
        """Look at the job once. After "done", ``status`` says how it ended."""
        poll = Poll()
        try:
            job = self._look(api, poll)
            if self.unreachable_since is not None:
                poll.lines.append("The Ray dashboard answers again.")
                self.unreachable_since = None
            if job is None:
                self._resubmit(poll, "is no longer known to the cluster, whose head must have restarted")
            elif job.has_ended:
                self._judge(job, poll)
        except ClusterError as error:
            self._endure(error, poll)
        if self._seconds_left <= 0 and self.status.summary.state != "succeeded":
            poll.lines += self.stop(api, "The time limit was reached")
            poll.verdict = "done"
        return poll

    def stop(self, api: JobsApi, reason: str, wait: float = STOP_SECONDS) -> list[str]:
        """Stop the job, unless another task started it. Returns lines for the log, and never raises."""
        poll = Poll()
        name = f"Ray job {self.submission_id}"
        try:
            if self.metadata.get("rayllm_task") != self.task:
                outcome = f"{name} goes on for {self.metadata.get('rayllm_task')}, which started it"
            elif stop_job(api, self.submission_id, self.metadata, wait):
                outcome = f"{name} was stopped"
                self._look(api, poll)
            else:
                outcome = f"{name} was told to stop"
        except ClusterError as error:
            outcome = f"{name} may still be running: {str(error).rstrip('.')}"
        text = f"{reason}, and {outcome}. Finished rows are kept for the next try."
        self.end("stopped", text)
        return [*poll.lines, text]

    def redact(self, secrets: Secrets) -> None:
        summary = self.status.summary
        summary.error = summary.error and secrets.redact(summary.error)
        summary.failed_shards = {name: secrets.redact(why) for name, why in summary.failed_shards.items()}

    def seconds_to_next_poll(self, poll_interval: float) -> float:
        # A wrong path or a finished output ends a job within seconds, so a young job is watched closely.
        while_young = 1 + (time.time() - self.since) / 10
        return max(0.0, min(poll_interval, while_young, self._seconds_left))

    @property
    def _seconds_left(self) -> float:
        return (self.deadline or float("inf")) - time.time()

    def _look(self, api: JobsApi, poll: Poll) -> RayJob | None:
        job = api.job(self.submission_id)
        if job is None or job.metadata != self.metadata:
            return None
        for line in self._new_lines(api, job):
            if status := JobStatus.from_line(line):
                # A driver that does not fit its cluster ends before it has read the request.
                status.summary.output_path = status.summary.output_path or self.status.summary.output_path
                self.status = status
            elif shown := _without_terminal_output(line):
                poll.lines.append(shown)
        return job

    def _new_lines(self, api: JobsApi, job: RayJob) -> list[str]:
        if job.driver_node_id is None:
            return []
        try:
            return self.cursor.advance(lambda lines: api.log_tail(job, lines), has_ended=job.has_ended)
        except ClusterError:
            if not job.has_ended:
                return []  # the next poll catches up
        try:
            whole = api.whole_log(job).split("\n")
        except ClusterError as error:
            self.failed_last_reads += 1
            if job.state == "SUCCEEDED" and self.failed_last_reads < _LAST_READS:
                raise  # the summary is at the end of the log, so it is worth another poll
            api.job(self.submission_id)  # raises if this is an outage, and not the loss of the log's node
            return [f"(The end of the job's log cannot be read. {error})"]
        return self.cursor.advance(lambda lines: "\n".join(whole[-lines - 1 :]), has_ended=True)

    def _judge(self, job: RayJob, poll: Poll) -> None:
        summary = self.status.summary
        if job.state == "SUCCEEDED":
            if summary.state != "succeeded":
                summary.advice = (
                    "The job's last report was lost, so these counts are low. See `rayllm status`."
                )
                poll.lines.append(summary.advice)
            summary.state = "succeeded"
        elif reason := self._why_it_was_taken_from_us(job):
            self._resubmit(poll, reason)
            return
        elif job.state == "STOPPED":
            self.end(
                "stopped",
                f"Ray job {self.submission_id} is STOPPED: it was stopped from outside. "
                "Finished rows are kept for the next try.",
            )
        elif summary.state not in ("failed", "stopped") or not summary.error:
            self.end("failed", f"Ray job {self.submission_id} FAILED: {_root_cause(job)}")
        poll.verdict = "done"

    def _why_it_was_taken_from_us(self, job: RayJob) -> str | None:
        """Why the job ended, if that had nothing to do with its work or with this try."""
        if job.error_type == "JOB_SUPERVISOR_ACTOR_DIED":
            return "died with its node"
        if job.metadata.get("rayllm_task") != self.task:
            if job.state == "STOPPED":
                return "was stopped for the task that started it"
        elif job.metadata.get("rayllm_attempt") == self.attempt:
            return None
        elif job.state == "STOPPED" and time.time() - self.since < _HANDOVER_SECONDS:
            return "was stopped by the end of the try that started it"
        if time.time() >= float(job.metadata.get("rayllm_deadline") or "inf"):
            return "reached the time limit of the try that started it"
        return None

    def _resubmit(self, poll: Poll, reason: str) -> None:
        what_happened = f"Ray job {self.submission_id} {reason}."
        if self.resubmissions < MAX_RESUBMISSIONS:
            poll.lines.append(f"{what_happened} Submitting it again; it resumes from its checkpoints.")
            poll.verdict = "resubmit"
        else:
            self.end(
                "failed",
                f"{what_happened} It was already submitted again {self.resubmissions} times. "
                "Check the health of the head node.",
            )
            poll.verdict = "done"

    def _endure(self, error: ClusterError, poll: Poll) -> None:
        if self.unreachable_since is None:
            self.unreachable_since = time.time()
            poll.lines.append(f"{error} Waiting up to {OUTAGE_SECONDS:.0f} s for it.")
        elif time.time() - self.unreachable_since >= OUTAGE_SECONDS:
            self.end(
                "failed",
                f"{error} This has lasted {OUTAGE_SECONDS:.0f} s. If Ray job {self.submission_id} "
                "is still running, the next try attaches to it.",
            )
            poll.verdict = "done"

    def end(self, state: Literal["failed", "stopped"], error: str) -> None:
        self.status.summary.end(state, error, "stopped" if state == "stopped" else None)
        self.status.retryable = True


def stop_job(api: JobsApi, submission_id: str, metadata: dict[str, str], wait: float = STOP_SECONDS) -> bool:
    """Whether the job has ended. A job with other metadata is a namesake, and is left alone."""
    give_up_at = time.time() + wait
    was_running = False
    while True:
        job = api.job(submission_id)
        if job is None or job.has_ended or job.metadata != metadata:
            return True
        # A pending job accepts a stop and can start all the same, so ask until it has been seen to run.
        if not was_running:
            api.stop(submission_id)
        was_running = job.state == "RUNNING"
        if time.time() >= (give_up_at if was_running else give_up_at + max(0, STOP_SECONDS - wait)):
            return False
        time.sleep(_STOP_POLL_SECONDS)


def _root_cause(job: RayJob) -> str:
    """For a driver that ended without saying why. Ray's message holds the last lines of its log."""
    if job.exit_code in (-9, 137):
        return "its driver was killed (SIGKILL). The usual cause is a head node that is out of memory."
    lines = [_COLOURS.sub("", line).strip() for line in (job.message or "").splitlines()]
    lines = [line for line in lines if line and not JobStatus.from_line(line)]
    errors = [line for line in lines if _EXCEPTION_LINE.fullmatch(line)]
    cause = (errors or lines or ["Ray gives no reason."])[-1][:1000]
    return cause if errors or job.exit_code is None else f"exit code {job.exit_code}, after: {cause}"


def _without_terminal_output(line: str) -> str:
    text = _PROGRESS_BAR.sub("", _COLOURS.sub("", line)).rstrip().rpartition("\r")[2]
    return "" if _AROUND_A_BAR.fullmatch(text) else text
