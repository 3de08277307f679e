"""PostgreSQL on loopback. On SQLite, Airflow's API server deadlocks when two writes come at once."""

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

_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


@contextmanager
def postgresql():
    """Yields the URL of an empty database."""
    # Debian's comes first: the user nobody cannot reach a checkout that lies below /root.
    debians = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    initdb = debians or shutil.which("initdb", path=_TOOLS) or shutil.which("initdb")
    assert initdb, "PostgreSQL is missing. `make test` installs it."
    programs, password = Path(initdb).parent, secrets.token_hex(16)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with tempfile.TemporaryDirectory(prefix="postgresql-") as folder:
        options = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            options["user"] = pwd.getpwnam("nobody").pw_uid
            os.chown(folder, options["user"], -1)
        Path(folder, "password").write_text(password)
        setup = ["-U", "airflow", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-sync"]
        subprocess.run([initdb, "-D", "data", *setup], check=True, **options)
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with subprocess.Popen([*command, "-c", "log_min_messages=panic"], **options) as server:
            try:
                is_ready = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", port]
                while subprocess.run(is_ready).returncode:
                    assert server.poll() is None, "PostgreSQL did not start"
                    time.sleep(0.1)
                yield f"postgresql+psycopg2://airflow:{password}@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGQUIT)
