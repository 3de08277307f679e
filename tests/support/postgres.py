"""PostgreSQL on loopback: for Airflow, and with pgvector for output tables."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

_TOOLS = Path(__file__).parents[2] / ".tools"


class Server:
    def __init__(self, programs, folder, settings):
        self._programs, self._settings, self.password = programs, settings, secrets.token_hex(16)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = str(probe.getsockname()[1])
        self.login = {"host": "127.0.0.1", "port": self.port, "user": "airflow", "password": self.password}
        self._options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self._options["user"] = pwd.getpwnam("nobody").pw_uid
            os.chown(folder, self._options["user"], -1)
        Path(folder, "password").write_text(self.password)
        setup = ["-U", "airflow", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-sync"]
        subprocess.run([programs / "initdb", "-D", "data", *setup], check=True, **self._options)

    def start(self):
        address = ["-h", "127.0.0.1", "-p", self.port]
        command = [self._programs / "postgres", "-D", "data", *address, "-k", "", *self._settings]
        self._process = subprocess.Popen([*command, "-c", "log_min_messages=panic"], **self._options)
        while subprocess.run([self._programs / "pg_isready", "-q", *address]).returncode:
            assert self._process.poll() is None, "PostgreSQL did not start"
            time.sleep(0.1)

    def crash(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()


@contextmanager
def _running(programs, settings=("-F",)):
    with tempfile.TemporaryDirectory(prefix="postgresql-") as folder:
        server = Server(programs, folder, settings)
        try:
            server.start()
            yield server
        finally:
            server.crash()


@contextmanager
def postgresql():
    """Yields the URL of an empty database. On SQLite, Airflow deadlocks when two writes come at once."""
    # Debian's comes first: the user nobody cannot reach a checkout that lies below /root.
    debians = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    initdb = debians or shutil.which("initdb", path=_TOOLS / "bin") or shutil.which("initdb")
    assert initdb, "PostgreSQL is missing. `make test` installs it."
    with _running(Path(initdb).parent) as server:
        yield f"postgresql+psycopg2://airflow:{server.password}@127.0.0.1:{server.port}/postgres"


@contextmanager
def with_pgvector(**options):
    prefix = (_TOOLS / "pgvector").resolve()
    assert prefix.exists(), "pgvector is missing. `make test` installs it."
    with tempfile.TemporaryDirectory(prefix="pgvector-") as folder:
        if os.geteuid() == 0 and not all(one.stat().st_mode & 0o001 for one in prefix.parents):
            os.chmod(folder, 0o755)  # the user nobody cannot reach the checkout
            prefix = shutil.copytree(prefix, Path(folder, "copy"), symlinks=True)
        with _running(prefix / "bin", **options) as server:
            yield server


class Database:
    """Emptied, since a new one is hundreds of files."""

    def __init__(self, server):
        self.server, self.login = server, server.login | {"dbname": "postgres"}
        schemas = self("SELECT oid::regnamespace::text FROM pg_namespace WHERE nspname !~ '^(pg_|inform)'")
        self(f"DROP SCHEMA {', '.join(name for (name,) in schemas)} CASCADE; CREATE SCHEMA public")
        self("GRANT USAGE ON SCHEMA public TO PUBLIC")

    @property
    def variables(self):
        return {
            "PGDATABASE" if name == "dbname" else f"PG{name.upper()}": one for name, one in self.login.items()
        }

    def connect(self):
        import psycopg

        return psycopg.connect(**self.login, autocommit=True)

    def __call__(self, statement, *values):
        with self.connect() as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    @property
    def as_connection(self):
        names = {"user": "login", "dbname": "schema"}
        fields = {names.get(name, name): value for name, value in self.login.items()}
        return {**fields, "conn_type": "postgres", "port": int(self.server.port)}


@pytest.fixture(scope="session")
def pgvector_server():
    with with_pgvector() as server:
        yield server


@pytest.fixture
def database(pgvector_server):
    """An empty one. Call it with a statement."""
    return Database(pgvector_server)
