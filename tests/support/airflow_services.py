"""One real Airflow for all slow tests: API server, scheduler, DAG processor and triggerer, with a login.

It runs the DAGs of dags/ and of tests/support/dags/. Its connection ``ray`` is the shared Ray.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
import pytest

from airflow_provider_rayllm.client.cluster import keeper
from tests.support.postgres import postgresql

REPOSITORY = Path(__file__).parents[2]
ROLE_OF_USER = {"admin": "admin", "viewer": "viewer", "analyst": "viewer", "guest": ""}
ENDED = ("success", "failed", "skipped", "upstream_failed")
_COMMANDS = {
    "api-server": ["api-server", "--host", "127.0.0.1", "--workers", "1"],
    # The log servers would listen on every interface, and all logs are on this disk.
    "scheduler": ["scheduler", "--skip-serve-logs"],
    "triggerer": ["triggerer", "--skip-serve-logs"],
    "dag-processor": ["dag-processor"],
}


def wait_for(look, what, timeout=180, interval=0.5):
    """The first true result of ``look``."""
    give_up_at = time.monotonic() + timeout
    while not (result := look()):
        assert time.monotonic() < give_up_at, f"waited {timeout} s for {what}"
        time.sleep(interval)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def connection_to(cluster):
    return {"conn_type": "rayllm", "host": cluster.address, "password": cluster.token}


class AirflowServices:
    """A context manager. Making one sets up the database; `start` starts any of the services."""

    def __init__(self, home, environment=None, dag_folders=()):
        self.home = Path(home)
        self.url = f"http://127.0.0.1:{free_port()}"
        self.passwords = {user: secrets.token_hex(8) for user in ROLE_OF_USER}
        self.environment = {**os.environ, **self._settings(dag_folders), **(environment or {})}
        self._keepers = {}
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.home.mkdir(parents=True, exist_ok=True)
        (self.home / "passwords.json").write_text(json.dumps(self.passwords))
        self.cli("db", "migrate")

    def _settings(self, dag_folders):
        bundles = [
            {
                "name": f"folder-{number}",
                "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
                "kwargs": {"path": str(folder)},
            }
            for number, folder in enumerate(dag_folders)
        ]
        settings = {
            "api__base_url": self.url,
            "api__port": self.url.rpartition(":")[2],
            "api_auth__jwt_secret": secrets.token_hex(64),
            "core__execution_api_server_url": f"{self.url}/execution/",
            "core__dags_are_paused_at_creation": "false",
            "core__dagbag_import_timeout": 120,
            "core__load_examples": "false",
            "core__parallelism": 16,
            "core__simple_auth_manager_passwords_file": self.home / "passwords.json",
            "core__simple_auth_manager_users": ",".join(f"{u}:{role}" for u, role in ROLE_OF_USER.items()),
            "core__test_connection": "Enabled",
            "dag_processor__dag_file_processor_timeout": 150,
            "dag_processor__min_file_process_interval": 3600,
            "database__sql_alchemy_conn": f"sqlite:///{self.home}/airflow.db",
            "openlineage__disabled": "true",
            "workers__execution_api_timeout": 60,
            "workers__min_heartbeat_interval": 3,
        }
        if bundles:
            settings["dag_processor__dag_bundle_config_list"] = json.dumps(bundles)
        return {
            **{f"AIRFLOW__{name.upper()}": str(value) for name, value in settings.items()},
            "AIRFLOW_HOME": str(self.home),
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(*self._keepers)
        self.http.close()

    def cli(self, *arguments):
        command = [sys.executable, "-m", "airflow", *arguments]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *services):
        """By default, all four. Each ends with this process, even if that is killed."""
        services = services or tuple(_COMMANDS)
        for name in services:
            kept = [sys.executable, "-P", keeper.__file__, str(os.getpid()), str(self.home / "no-folder")]
            with (self.home / f"{name}.log").open("ab") as log:
                self._keepers[name] = subprocess.Popen(
                    [*kept, sys.executable, "-m", "airflow", *_COMMANDS[name]],
                    env=self.environment,
                    cwd=self.home,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        if "api-server" in services:
            wait_for(self._is_up, "the API server")
            self.http.headers["Authorization"] = f"Bearer {self.login('admin')}"

    def stop(self, *services):
        for name in services:
            self._keepers[name].terminate()
        for name in services:
            self._keepers.pop(name).wait(60)

    def restart(self, service):
        """With SIGTERM, as a deployment does."""
        kept = self._keepers.pop(service)
        min(psutil.Process(kept.pid).children(), key=psutil.Process.create_time).terminate()
        kept.wait(90)
        self.start(service)

    def _is_up(self):
        assert self._keepers["api-server"].poll() is None, (self.home / "api-server.log").read_text()[-3000:]
        try:
            return self.http.get("/api/v2/version").is_success
        except httpx.TransportError:
            return False

    def login(self, user):
        response = self.http.post("/auth/token", json={"username": user, "password": self.passwords[user]})
        return response.raise_for_status().json()["access_token"]

    def api(self, method, path, **options):
        """Calls /api/v2 as the admin. ``None`` for a 404."""
        response = self.http.request(method, f"/api/v2{path}", **options)
        if response.status_code == 404:
            return None
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else {}

    def add_connection(self, conn_id, **fields):
        self.api("POST", "/connections", json={"connection_id": conn_id, **fields})

    def trigger(self, dag_id, **params):
        def is_parsed():
            errors = self.api("GET", "/importErrors")["import_errors"]
            assert not [error for error in errors if Path(error["filename"]).stem in dag_id], errors
            return self.api("GET", f"/dags/{dag_id}")

        wait_for(is_parsed, f"the DAG {dag_id}", interval=1)
        run_id = f"test-{uuid.uuid4().hex[:8]}"
        body = {
            "dag_run_id": run_id,
            "logical_date": None,
            "conf": json.loads(json.dumps(params, default=str)),
        }
        self.api("POST", f"/dags/{dag_id}/dagRuns", json=body)
        return self.run(dag_id, run_id)

    def run(self, dag_id, run_id):
        return DagRun(self, dag_id, run_id)


@dataclass
class DagRun:
    airflow: AirflowServices
    dag_id: str
    run_id: str

    @property
    def path(self):
        return f"/dags/{self.dag_id}/dagRuns/{quote(self.run_id, safe='')}"

    def task(self, task_id, map_index=-1):
        return TaskInstance(self, task_id, map_index)

    def tasks(self):
        return self.airflow.api("GET", f"{self.path}/taskInstances")["task_instances"]

    def wait_for_success(self, timeout=240):
        wait_for(lambda: self.airflow.api("GET", self.path)["state"] in ENDED, self.path, timeout, interval=1)
        failed = [self.task(t["task_id"], t["map_index"]) for t in self.tasks() if t["state"] == "failed"]
        assert not failed, failed[0].log()[-6000:]


@dataclass
class TaskInstance:
    run: DagRun
    task_id: str
    map_index: int

    def _call(self, method, suffix="", **options):
        return self.run.airflow.api(
            method, f"{self.run.path}/taskInstances/{self.task_id}{suffix}", **options
        )

    def info(self):
        return self._call("GET", f"/{self.map_index}" if self.map_index >= 0 else "") or {}

    def wait_for_state(self, *states, attempt=None, timeout=240):
        def look():
            info = self.info()
            if attempt not in (None, info.get("try_number")):
                return None
            state = info.get("state")
            assert state in states or state not in ENDED, f"{state}, not {states}:\n{self.log()[-6000:]}"
            return info if state in states else None

        return wait_for(look, f"{self.run.path}/{self.task_id} to be {states}", timeout, interval=1)

    def xcom(self, key="return_value"):
        entry = self._call("GET", f"/xcomEntries/{key}", params={"map_index": self.map_index})
        return entry and entry["value"]

    def links(self):
        return self._call("GET", "/links", params={"map_index": self.map_index})["extra_links"]

    def mark(self, state):
        self._call("PATCH", json={"new_state": state})

    def clear(self, **options):
        body = {
            "dry_run": False,
            "only_failed": False,
            "dag_run_id": self.run.run_id,
            "task_ids": [self.task_id],
            **options,
        }
        self.run.airflow.api("POST", f"/dags/{self.run.dag_id}/clearTaskInstances", json=body)

    def log(self):
        """The messages of every try, the triggerer's too, with the text of each exception."""
        folder = self.run.airflow.home / "logs" / f"dag_id={self.run.dag_id}" / f"run_id={self.run.run_id}"
        folder /= f"task_id={self.task_id}" + (f"/map_index={self.map_index}" if self.map_index >= 0 else "")
        lines = []
        for path in sorted(folder.glob("*.log")):
            for line in path.read_text().splitlines():
                try:
                    record = json.loads(line)
                except ValueError:  # still being written
                    continue
                lines.append(str(record.get("event")))
                lines += [f"{e['exc_type']}: {e['exc_value']}" for e in record.get("error_detail") or []]
        return "\n".join(lines)


@pytest.fixture(scope="session")
def airflow(tmp_path_factory, ray_cluster):
    environment = {
        "AIRFLOW_CONN_RAY": json.dumps(connection_to(ray_cluster)),
        "AIRFLOW__CORE__AUTH_MANAGER": "tests.support.auth_manager.SomeDagsAuthManager",
        "RAYLLM_RAY_CONN_ID": "ray",
        "RAYLLM_DAILY_SCHEDULE": "",
    }
    folders = [REPOSITORY / "dags", REPOSITORY / "tests" / "support" / "dags"]
    with postgresql() as database:
        environment["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = database
        with AirflowServices(tmp_path_factory.mktemp("airflow"), environment, folders) as services:
            services.start()
            yield services
