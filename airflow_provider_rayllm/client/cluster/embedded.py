"""A private Ray on this machine: on loopback, behind a token, and gone when its owner is."""

import errno
import importlib.util
import os
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from airflow_provider_rayllm.client.cluster.api import Cluster, ClusterError, JobsApi
from airflow_provider_rayllm.client.cluster.keeper import kept
from airflow_provider_rayllm.errors import ConfigError

_START_SECONDS = 180
# A node dies if its agent needs over 15 s to start, which no setting changes. Ray then says this.
_TOO_SLOW = "timed out during startup"
_STARTS = 3
# Ray's sockets lie about 75 characters below its folder, and a socket's path holds 107.
_LONGEST_TEMP_FOLDER = 15

PRIVATE_VARIABLES = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this is what keeps Ray on 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
_DEFAULTS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "DASHBOARD_METRIC_PORT": "0",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "120",
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "120",
    # With one node there is nowhere to fail over to, so a busy machine must not pass for a dead one.
    "RAY_health_check_timeout_ms": "120000",
    "RAY_agent_register_timeout_ms": "180000",
    "RAY_worker_register_timeout_seconds": "300",
    # A job has its own runtime environment, so it could not use workers that were started ahead.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}
_RAY_COMMAND = str(Path(__file__).with_name("ray_command.py"))
# These would point the private Ray at another cluster.
_NOT_INHERITED = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_AUTH_TOKEN_PATH")


class EmbeddedRay:
    def __init__(
        self, cluster: Cluster, folder: Path, keeper: subprocess.Popen[bytes], output: IO[bytes]
    ) -> None:
        self.cluster = cluster
        self.folder = folder
        self.keeper_pid = keeper.pid
        """Every process of this Ray descends from it."""
        self._keeper = keeper
        self._output = output

    def cause_of_death(self) -> str | None:
        """``None`` while it lives."""
        if self._keeper.poll() is None:
            return None
        self._output.seek(0)
        said = self._output.read().decode(errors="replace")
        # `ray start` names the processes that died and quotes their logs. Its banner comes before.
        _, has_deaths, deaths = said.partition("exited unexpectedly:")
        lines = [line for line in (deaths or said).splitlines() if line.strip()]
        return "\n".join(["The private Ray has ended. It said:", *(lines[:30] if has_deaths else lines[-8:])])


@contextmanager
def embedded_ray(
    *,
    port: int | None = None,
    token: str | None = None,
    environment: Mapping[str, str] | None = None,
    options: Sequence[str] = (),
) -> Iterator[EmbeddedRay]:
    """Start Ray, with ``environment`` in place of our own and ``options`` added to ``ray start``."""
    if importlib.util.find_spec("ray") is None:
        raise ConfigError(
            "Ray is not installed here, so no private Ray can start. Install this package's `vllm` extra, "
            "or name a cluster with ray_conn_id (--ray-address for the rayllm command)."
        )
    inherited = dict(os.environ if environment is None else environment)
    with ExitStack() as stack:
        for _ in range(_STARTS):
            try:
                ray = stack.enter_context(_started(port or _free_port(), token, inherited, options))
                break
            except ClusterError as error:
                if _TOO_SLOW not in str(error):
                    raise
        else:
            raise ClusterError(f"The private Ray {_TOO_SLOW}, {_STARTS} times.", code="ray_did_not_start")
        yield ray


@contextmanager
def _started(
    port: int, token: str | None, inherited: dict[str, str], options: Sequence[str]
) -> Iterator[EmbeddedRay]:
    cluster = Cluster(
        f"http://127.0.0.1:{port}",
        token or secrets.token_hex(32),
        python=sys.executable,
        job_environment={"HOME": inherited.get("HOME") or str(Path.home())},
    )
    short_enough = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    folder = Path(tempfile.mkdtemp(prefix="rayllm-", dir=None if short_enough else "/tmp"))
    # Without this file in its home folder, Ray's dashboard asks the cloud metadata addresses where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    command, env = [*_start_command(port, folder), *options], _environment(inherited, cluster, folder)
    with tempfile.TemporaryFile() as output, kept(command, folder, output, env=env, cwd=folder) as keeper:
        ray = EmbeddedRay(cluster, folder, keeper, output)
        try:
            _wait_until_ready(ray)
            yield ray
        except ClusterError as error:
            raise ClusterError(ray.cause_of_death() or str(error)) from None


def _start_command(port: int, folder: Path) -> list[str]:
    # Port 0 lets the system choose, so that any number of these can share a machine.
    return [
        *(sys.executable, "-P", _RAY_COMMAND, "start", "--head", "--block", "--no-monitor"),
        *("--disable-usage-stats", "--include-dashboard=true", f"--temp-dir={folder}"),
        *("--node-ip-address=127.0.0.1", "--dashboard-host=127.0.0.1", f"--dashboard-port={port}"),
        *("--port=0", "--dashboard-agent-listen-port=0", f"--ray-client-server-port={_free_port()}"),
        *("--min-worker-port=0", "--max-worker-port=0"),
    ]


def _environment(inherited: dict[str, str], cluster: Cluster, folder: Path) -> dict[str, str]:
    home = cluster.job_environment["HOME"]
    variables = {
        **_DEFAULTS,
        # Ray's own processes get another home folder, and the job gets the real one back.
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": f"{home}/.cache",
        **{name: value for name, value in inherited.items() if name not in _NOT_INHERITED},
        **PRIVATE_VARIABLES,
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_TOKEN": str(cluster.token),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), inherited.get("PATH", os.defpath)]),
    }
    if search_path := inherited.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    for name in ("no_proxy", "NO_PROXY"):
        exempt = inherited.get(name) or inherited.get(name.swapcase())
        variables[name] = "*" if exempt == "*" else ",".join(filter(None, [exempt, "127.0.0.1,localhost"]))
    return variables


def _wait_until_ready(ray: EmbeddedRay) -> None:
    give_up_at = time.monotonic() + _START_SECONDS
    with JobsApi(ray.cluster) as api:
        while not ray.cause_of_death() and time.monotonic() < give_up_at:
            # `ray start` writes this file last. A job that starts before could join another Ray here.
            if (ray.folder / "ray_current_cluster").exists():
                with suppress(ClusterError):
                    api.ray_version()
                    return
            time.sleep(0.05)
    raise ClusterError(f"The private Ray did not start in {_START_SECONDS} s. Is this machine overloaded?")


def _free_port() -> int:
    """Below the range that the system hands out, so that it is still free when Ray gets to it."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return port
