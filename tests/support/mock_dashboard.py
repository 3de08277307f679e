"""A stand-in for Ray's dashboard on loopback, with the quirks that the client has to cope with."""

import io
import json
import threading
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from airflow_provider_rayllm.client.cluster import submit, watch
from airflow_provider_rayllm.client.cluster.api import Cluster
from airflow_provider_rayllm.spec.request import REQUEST_FILE
from airflow_provider_rayllm.status.summary import JobStatus, Summary

TOKEN = "the-ray-token"


class MockJob:
    def __init__(self, body, packages):
        self.body, self.id = body, body["submission_id"]
        self.state, self.log, self.details = "RUNNING", "", {}
        with zipfile.ZipFile(io.BytesIO(packages[body["runtime_env"]["working_dir"]])) as archive:
            self.files = {name: json.loads(archive.read(name)) for name in archive.namelist()}
        self.request = self.files[REQUEST_FILE]

    def say(self, *lines):
        self.log += "".join(f"{line}\n" for line in lines)

    def report(self, retryable=True, finished_partitions=(), phase="generating", is_a_trial=False, **summary):
        output_path = (self.request["run"] or self.request["retry"])["output_path"]
        status = JobStatus(
            summary=Summary(output_path=output_path, **summary),
            phase=phase,
            is_a_trial=is_a_trial,
            retryable=retryable,
            finished_partitions=list(finished_partitions),
        )
        self.say(status.to_line())

    def succeed(self, **status):
        self.report(**{"state": "succeeded", "rows_total": 10, "rows_done": 10, **status})
        self.state = "SUCCEEDED"

    def fail(self, error, **status):
        self.report(state="failed", error=error, **status)
        self.state, self.details = "FAILED", {"driver_exit_code": 1, "message": "Traceback..."}

    def to_json(self):
        node = None if self.state == "PENDING" else "node"
        known = {"submission_id": self.id, "status": self.state, "metadata": self.body["metadata"]}
        return {**known, "driver_node_id": node, **self.details}


class MockDashboard:
    def __init__(self):
        self.address = None
        self.version, self.takes_tokens = "2.58.2", True
        self.jobs, self.packages, self.calls = {}, {}, []
        self.submitted = []
        """Every job, also those that a restart made the dashboard forget."""
        self.on_submit = lambda job: None
        self.on_poll = lambda job: None
        self.intercept = lambda method, path: None
        """Returns (status, body) to answer in Ray's place."""
        self._lock = threading.Lock()

    @property
    def cluster(self):
        return Cluster(self.address, TOKEN)

    @property
    def job(self):
        return self.submitted[-1]

    def restart(self):
        self.jobs.clear()
        self.packages.clear()

    def answer(self, method, url, authorization, body):
        path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
        self.calls.append((method, path, query))
        if intercepted := self.intercept(method, path):
            return intercepted
        if (authorization or None) != (f"Bearer {TOKEN}" if self.takes_tokens else None):
            return (403, "Forbidden") if authorization and self.takes_tokens else (401, "Unauthorized")
        with self._lock:
            return self._route(method, path.strip("/").split("/")[1:], query, body)

    def _route(self, method, parts, query, body):
        match method, parts:
            case "GET", ["version"]:
                return 200, {"ray_version": self.version}
            case "GET", ["packages", "gcs", name]:
                return (200, "") if f"gcs://{name}" in self.packages else (404, f"{name} does not exist")
            case "PUT", ["packages", "gcs", name]:
                self.packages[f"gcs://{name}"] = body
                return 200, ""
            case "GET", ["jobs"]:
                return 200, [{"submission_id": None}, *(job.to_json() for job in self.jobs.values())]
            case "POST", ["jobs"]:
                job = MockJob(json.loads(body), self.packages)
                if job.id in self.jobs:
                    return 500, f"Traceback...\nValueError: Job with submission_id {job.id} already exists."
                self.jobs[job.id] = job
                self.submitted.append(job)
                return self.on_submit(job) or (200, {"submission_id": job.id})
            case _, ["jobs", name, *_] if name not in self.jobs:
                return 404, f"Job {name} does not exist"
            case "GET", ["jobs", name]:
                job = self.jobs[name]
                self.on_poll(job)
                return 200, job.to_json()
            case "POST", ["jobs", name, "stop"]:
                if self.jobs[name].state == "RUNNING":  # a pending job says yes, and starts all the same
                    self.jobs[name].state = "STOPPED"
                return 200, {"stopped": True}
            case "GET", ["jobs", name, "logs"]:
                return 200, {"logs": self.jobs[name].log}
            case "GET", ["v0", "logs", "file"]:
                log = self.jobs[query["filename"].removeprefix("job-driver-").removesuffix(".log")].log
                return 200, "".join(log.splitlines(keepends=True)[-int(query["lines"]) :])
        return 404, "Not Found"


@contextmanager
def mock_dashboard(tls_context=None):
    dashboard = MockDashboard()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = dashboard.answer(self.command, self.path, self.headers["Authorization"], sent)
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        dashboard.address = f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield dashboard
        finally:
            server.shutdown()


@pytest.fixture
def dashboard(monkeypatch):
    monkeypatch.setattr(submit, "_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(submit, "_FIRST_CONTACT_SECONDS", 0.05)
    monkeypatch.setattr(watch, "_STOP_POLL_SECONDS", 0.001)
    with mock_dashboard() as mock:
        yield mock
