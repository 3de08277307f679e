"""What state an output is in, in one sentence, and the retry that mends it."""

import shlex
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_rayllm.checkpoint.plan import allowed_failures
from airflow_provider_rayllm.io.storage.paths import scheme_of
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.remedies import REDO_FAILED_ROWS, REMEDIES, Remedy, remedy_for
from airflow_provider_rayllm.status.overview import Overview
from airflow_provider_rayllm.status.plans import load_plan
from airflow_provider_rayllm.status.report.formats import counted, duration, percent

_PLANS_READ = 20
_STUCK_SECONDS = 60
_FLAGS = {"overwrite": "--overwrite", "retry_failed_rows": "--failed-rows"}


@dataclass(frozen=True)
class Advice:
    state: str
    """The Summary's or "silent", or that of a task."""
    headline: str
    cause: str | None = None
    action: str | None = None
    retry: dict[str, Any] | None = None
    """The fields of the retry that helps, if one does."""
    settings: list[str] = field(default_factory=list)
    """Those that the action names."""
    error_code: str | None = None


def advise(storage: Store, overview: Overview) -> Advice:
    summary = overview.summary
    states = Counter(one.state_at(overview.read_at) for one in overview.partitions)
    state = "silent" if summary.state == "incomplete" and states["silent"] else summary.state
    has_too_many = _has_too_many_failed_rows(storage, overview)
    headline = _headline(overview, state, states["failed"], has_too_many)
    if states["silent"] and state != "silent":
        headline += f"; the job of {counted(states['silent'], 'partition')} has gone silent"
    if overview.is_a_finished_trial:
        action = "Run the job without limit and sample. It keeps these answers."
        return Advice(state, f"A trial of {counted(summary.rows_total, 'row')} is done", action=action)
    if not (summary.shards_failed or states["failed"] or states["stopped"] or states["silent"]):
        if states["missing"] and state != "running":
            action = "Run the original job again. It keeps every shard that is whole."
            return Advice(state, headline, action=action)
        if state == "held":
            action = "Approve it in Airflow, or run `rayllm publish` on this output."
            return Advice(state, headline, action=action)
        if summary.rows_failed and state == "succeeded":
            retry = retry_for(REMEDIES["too_many_failed_rows"], overview)
            return Advice(state, headline, action=REDO_FAILED_ROWS, retry=retry)
        return Advice(state, headline)

    cause, code = summary.error, summary.error_code
    if groups := overview.shards_by_cause:
        failure = overview.failures[groups[0][0]]
        cause, code = failure.cause, failure.error_code
    general = "shards_failed" if groups or states["failed"] else "stopped"
    remedy = remedy_for(code) or REMEDIES["too_many_failed_rows" if has_too_many else general]
    action = f"Wait for the job to end. {remedy.advice}" if state == "running" else remedy.advice
    return Advice(state, headline, cause, action, retry_for(remedy, overview), remedy.settings, code)


def retry_for(remedy: Remedy, overview: Overview) -> dict[str, Any] | None:
    """``overwrite`` drops the answers to files that are gone, so it is kept to the partitions concerned.

    So is a task's retry. With none concerned, it would succeed and leave the task's own work undone.
    """
    overwrites = bool(remedy.retry and remedy.retry.get("overwrite"))
    if remedy.retry is None or not (overview.own or (overwrites and len(overview.partitions) > 1)):
        return remedy.retry
    idle = [one for one in overview.partitions if not one.has_a_live_job(overview.read_at)]
    concerned = (
        [one for one in idle if overview.own and one.name in overview.own.refused]
        or [one for one in idle if one.status != "complete" and not one.is_held_back]
        or [one for one in idle if one.progress.totals.failed and remedy.retry.get("retry_failed_rows")]
    )
    if not concerned:
        return None
    names = [one.name for one in concerned]
    has_others = overview.other_partitions or overview.summary.partitions_held  # a check would fail again
    has_to_name_them = all(names) and (overwrites or has_others)
    return {**remedy.retry, "shards": names} if has_to_name_them else remedy.retry


def command_for(storage: Store, overview: Overview, retry: dict[str, Any], s3_endpoint: str | None) -> str:
    """The same retry, for a shell."""
    output_path = overview.summary.output_path
    words = ["rayllm", "retry", output_path, *(flag for name, flag in _FLAGS.items() if retry.get(name))]
    words += [word for name in retry.get("shards", ()) for word in ("--shard", name)]
    words += ["--truncated-rows", "--max-tokens", str(retry["max_tokens"])] if "max_tokens" in retry else []
    plan = load_plan(storage, overview.newest_partition)
    if plan and "ray_address" in plan.origin:
        words += ["--ray-address", plan.origin["ray_address"]]
        if plan.origin.get("forward_aws_credentials") or {"forward_credentials", "aws_conn_id"} <= {
            *plan.origin
        }:
            words.append("--forward-aws-credentials")
    if s3_endpoint and scheme_of(output_path) == "s3":
        return f"AWS_ENDPOINT_URL={shlex.quote(s3_endpoint)} {shlex.join(words)}"
    return shlex.join(words)


def _headline(overview: Overview, state: str, failed_partitions: int, has_too_many: bool) -> str:
    summary = overview.summary
    rows = counted(summary.rows_total, "row")
    shards = f"{counted(summary.shards_failed, 'shard')} failed"
    partitions = f"{failed_partitions:,} of {counted(summary.partitions_total, 'partition')}"
    if state == "succeeded":
        return f"{rows} done{f', {summary.rows_failed:,} with an error' if summary.rows_failed else ''}"
    if state == "held":
        return f"{rows} answered, and {counted(summary.partitions_held, 'partition')} held back"
    if state == "failed" and summary.error_code == "check_failed":
        return f"A check failed, and holds back {counted(summary.partitions_held, 'partition')}"
    if state == "running":
        failed = shards if summary.shards_failed else f"{partitions} failed" if failed_partitions else ""
        answered = percent(summary.rows_done, summary.rows_total)
        return f"{answered} of {rows} answered{_outlook(overview)}{f'; {failed}' if failed else ''}"
    # Rows that are saved but in no output file are not what anyone waits for.
    written = f"{percent(overview.rows_written, summary.rows_total)} of {rows} written"
    if state == "failed":
        if summary.shards_failed:
            return f"{shards}{f' in {partitions}' if summary.partitions_total > 1 else ''}; {written}"
        if has_too_many:
            which = f"{partitions} unpublished" if summary.partitions_total > 1 else "too many to publish"
            return f"{summary.rows_failed:,} of {rows} failed, {which}"
        return f"{partitions if summary.partitions_total > 1 else 'The job'} failed; {written}"
    if state == "silent":
        silence = duration(overview.read_at - overview.newest_partition.updated_at)
        return f"The job has been silent for {silence}, so it probably died; {written}"
    if state == "stopped":
        return f"The job was stopped; {written}"
    return "The state of a partition is missing or damaged"


def _outlook(overview: Overview) -> str:
    summary, run = overview.summary, overview.latest_run
    if run and run.phase not in ("", "generating"):
        return f", {run.phase}"
    if not (run and summary.rows_per_second):
        return ""
    # The rate ends at the last result, so it would promise an early end for a job that is stuck.
    times = [seconds for seconds, rows, _ in run.timeline if rows == run.timeline[-1][1]]
    if times and times[-1] - times[0] >= _STUCK_SECONDS:
        return f", but no row has finished for {duration(times[-1] - times[0])}"
    live = [one.progress for one in overview.partitions if one.has_a_live_job(overview.read_at)]
    seconds = sum(one.rows_total - one.totals.rows for one in live) / summary.rows_per_second
    return f", about {duration(round(seconds / 60) * 60)} left" if seconds >= 60 else ", under a minute left"


def _has_too_many_failed_rows(storage: Store, overview: Overview) -> bool:
    """A retry that does not redo them would then fail again."""
    unfinished = [
        one for one in overview.partitions if one.status != "complete" and one.progress.totals.failed
    ]
    unfinished.sort(key=lambda one: one.progress.totals.failed / one.progress.rows_total, reverse=True)
    return any(
        (plan := load_plan(storage, one))
        and one.progress.totals.failed > allowed_failures(plan.spec.max_failed_rows, plan.rows)
        for one in unfinished[:_PLANS_READ]
    )
