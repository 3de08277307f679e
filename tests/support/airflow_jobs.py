"""A job for a DAG run to do: some questions, a fake model that is slow until released, and its Ray jobs."""

import ipaddress
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

from airflow_provider_rayllm.client.cluster.api import JobsApi
from tests.support.airflow_services import wait_for
from tests.support.fake_engine import FakeModel
from tests.support.jobs import read_output, write_jsonl


def write_questions(folder, questions, column="question"):
    write_jsonl(folder / "questions.jsonl", [{"id": n, column: text} for n, text in enumerate(questions)])


def listening_addresses(root_pid):
    addresses = set()
    for process in psutil.Process(root_pid).children(recursive=True):
        try:
            addresses |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
        except psutil.NoSuchProcess:
            continue
    return {ipaddress.ip_address(address.removeprefix("::ffff:")) for address in addresses}


class SlowJob:
    def __init__(self, folder, cluster):
        self.cluster, self.input, self.output = cluster, folder / "in", folder / "out"
        self.questions = [f"question {number}" for number in range(600)]
        write_questions(self.input, self.questions)
        self.model = FakeModel(folder / "model", delay=1, max_sequences=2)

    def start(self, airflow, dag_id, **params):
        run = airflow.trigger(dag_id, model=self.model.path, input=self.input, output=self.output, **params)
        return run.task("answer")

    def wait_until_generating(self):
        wait_for(lambda: len(self.model.answered()) >= 10, "the first answers", timeout=240)

    def release(self):
        """The engine is replaced by a quick one."""
        self.model.configure(delay=0)
        if self.model.starts():
            self.model.kill_the_engine()

    def ray_jobs(self):
        with JobsApi(self.cluster) as api:
            jobs = [job for job in api.jobs() if job.metadata.get("rayllm_output") == str(self.output)]
        return sorted(jobs, key=lambda job: job.submission_id)

    def states(self):
        return [job.state for job in self.ray_jobs()]

    def assert_each_row_is_answered_once(self):
        rows = read_output(self.output)
        assert sorted((row["id"], row["response"]) for row in rows) == [
            (number, f"echo: {question}") for number, question in enumerate(self.questions)
        ]


class Relay:
    """Passes connections on to a local server, or hangs up on them while ``is_down``."""

    def __init__(self, address):
        self.is_down = False
        self._target = ("127.0.0.1", urlsplit(address).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._target)
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, destination):
        with source, suppress(OSError):
            while (data := source.recv(65536)) and not self.is_down:
                destination.sendall(data)
            destination.shutdown(socket.SHUT_RDWR)
