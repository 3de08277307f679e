"""Runs a job for ``run`` and ``retry``: progress on standard error, the summary on standard output."""

import argparse
import signal
import sys
from datetime import timedelta

from tqdm import tqdm

from airflow_provider_rayllm.client.cli.options import access_from_environment, cluster_from
from airflow_provider_rayllm.client.cli.summary_output import format_summary
from airflow_provider_rayllm.client.cluster.prepare import add_local_aws_keys
from airflow_provider_rayllm.client.cluster.progress import ProgressLines
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest, RetrySpec
from airflow_provider_rayllm.status.summary import JobStatus, Summary


def run_and_report(work: JobSpec | RetrySpec, args: argparse.Namespace) -> int:
    access, cluster = access_from_environment(), cluster_from(args)
    if cluster and args.forward_aws_credentials:
        add_local_aws_keys(access.secrets)
    request = JobRequest.parse({"run" if isinstance(work, JobSpec) else "retry": work, "s3": access.s3})
    display = _Display(Summary(output_path=work.output_path))
    exit_code = 1
    # SIGTERM takes the way of Ctrl-C, which stops the job and lets it save its rows.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_job(request, access.secrets, cluster, on_line=display.show_line, on_status=display.show_status)
    except RayLLMError as error:
        display.summary.end("failed", str(error), error.code)
    except KeyboardInterrupt:
        display.summary.state, exit_code = "stopped", 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        display.bar.close()
    summary = display.summary
    if args.json:
        print(summary.model_dump_json())
    elif summary.state == "succeeded" or summary.rows_total:
        print(format_summary(summary))
    if summary.state == "succeeded":
        return 0
    print(f"rayllm: {summary.error or 'Interrupted.'}", file=sys.stderr)
    return exit_code


class _Display:
    """A bar on a terminal, and a line now and then anywhere else."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self._lines = ProgressLines(self.show_line)
        self.bar = tqdm(
            desc="starting",
            file=sys.stderr,
            disable=not sys.stderr.isatty(),
            leave=False,
            bar_format="{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} rows [{elapsed}{postfix}]",
        )

    def show_line(self, line: str) -> None:
        tqdm.write(line, file=sys.stderr)

    def show_status(self, status: JobStatus) -> None:
        self.summary = summary = status.summary
        if self.bar.disable:
            self._lines.update(status)
            return
        # The job's own rate and estimate: the bar's would count resumed rows as speed.
        seconds = status.seconds_left
        left = "" if seconds is None else f", {timedelta(seconds=round(seconds))} left"
        self.bar.total, self.bar.n = summary.rows_total or None, summary.rows_done
        self.bar.set_description_str(status.phase, refresh=False)
        self.bar.set_postfix_str(f"{summary.rows_per_second:,.1f} rows/s{left}")
