"""Runs an attempt as a process: its request comes from files, and a signal stops it."""

import asyncio
import signal
import sys
from pathlib import Path

from airflow_provider_rayllm.runtime.attempt import Attempt
from airflow_provider_rayllm.runtime.host import EngineWorker, collect_garbage_rarely
from airflow_provider_rayllm.runtime.logs import log_to_standard_output
from airflow_provider_rayllm.runtime.pool.backend import Backend
from airflow_provider_rayllm.spec.access import Access, Secrets
from airflow_provider_rayllm.spec.request import REQUEST_FILE, SECRETS_FILE, JobRequest
from airflow_provider_rayllm.status.summary import JobStatus


def run_request_in(folder: str) -> int:
    request = JobRequest.model_validate_json(Path(folder, REQUEST_FILE).read_bytes())
    secrets_file = Path(folder, SECRETS_FILE)
    secrets = Secrets.model_validate_json(secrets_file.read_bytes()) if secrets_file.exists() else Secrets()
    log_to_standard_output(secrets)
    collect_garbage_rarely()
    loop = asyncio.new_event_loop()

    def stop_on_signals() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(attempt.stop))

    def connect() -> Backend:
        from airflow_provider_rayllm.runtime.pool.ray_backend import RayBackend, join_the_cluster

        join_the_cluster()
        stop_on_signals()  # Ray has put its own handler in place, which exits without saving
        return RayBackend(EngineWorker, is_private=request.fixed_cluster)

    attempt = Attempt(request, Access.of(request, secrets), connect, _print_status)
    stop_on_signals()
    status = loop.run_until_complete(attempt.run())
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()
    return 0 if status.summary.state == "succeeded" else 1


def _print_status(status: JobStatus) -> None:
    sys.stdout.write(f"{status.to_line()}\n")
    sys.stdout.flush()
