"""Runs the services of docker-compose.yaml as processes of this machine.

Commands, variables, mounts, health checks and the order of starts are read from that file. What a
container would give is stood in for: hosts become loopback, ports become free ones, paths move to a folder.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from graphlib import TopologicalSorter
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from airflow_provider_rayllm.client.cluster import keeper
from tests.support.airflow_services import REPOSITORY, free_port, wait_for

SEARCH_PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), str(REPOSITORY / ".tools" / "bin"), os.environ["PATH"]]
)
_PORTS = ("5432", "6379", "8080", "8265", "8333", "52365")
_FOLDERS = ("/opt/airflow", "/opt/sample", "/root", "/data")


def resolved_config(folder, *options):
    """What ``docker compose config`` makes of the file, with fresh secrets."""
    script = REPOSITORY / "scripts" / "compose_secrets.py"
    (folder / "secrets").write_bytes(subprocess.check_output([sys.executable, script]))
    command = ["docker-compose", f"--env-file={folder / 'secrets'}", *options, "config", "--format=json"]
    text = subprocess.check_output(command, cwd=REPOSITORY, env={"PATH": SEARCH_PATH}, text=True)
    return json.loads(text.replace("$$", "$"))


class LocalCompose(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.config = resolved_config(folder)
        self._places = {port: str(free_port()) for port in _PORTS}
        self._places |= {path: str(folder / path.strip("/")) for path in _FOLDERS}
        self._places |= {"/models": HF_HOME, "0.0.0.0": "127.0.0.1"}
        self._places |= {f"{name}:": "127.0.0.1:" for name in self.config["services"]}
        self._processes = {}
        for path in _FOLDERS:
            Path(self._places[path]).mkdir(parents=True)

    def local(self, text):
        """``text`` as it reads on this machine."""
        choices = (re.escape(place) + ("" if place.endswith(":") else r"\b") for place in self._places)
        return re.sub(rf"(?<![\w.])({'|'.join(choices)})", lambda found: self._places[found[0]], text)

    def environment(self, name):
        given = self.config["services"][name]["environment"]
        return {
            "PATH": SEARCH_PATH,
            "HOME": self.local("/root"),
            "HF_HUB_OFFLINE": "1",
            # These keep Ray and vLLM on loopback, and Ray's files apart from any other Ray's.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": str(self.folder),
            "DASHBOARD_METRIC_PORT": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            **{variable: self.local(value) for variable, value in given.items()},
        }

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def up(self):
        services = self.config["services"]
        order = TopologicalSorter({name: service.get("depends_on", {}) for name, service in services.items()})
        order.prepare()
        while order.is_active():
            names = order.get_ready()
            for name in names:
                self._start(name, services[name])
            for name in names:
                wait_for(lambda name=name: self._is_ready(name), f"the service {name}", 300, interval=2)
                order.done(name)

    def _start(self, name, service):
        for mount in service.get("volumes", []):
            target = Path(self.local(mount["target"]))
            if mount["type"] == "bind" and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                source = Path(mount["source"])
                (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
        for config in service.get("configs", []):
            Path(self.local(config["target"])).write_text(self.config["configs"][config["source"]]["content"])
        # The keeper ends the service and all that it started, even if the tests are killed.
        kept = [sys.executable, "-P", keeper.__file__, str(os.getpid()), str(self.folder / "no-folder")]
        command = self._command(name, service)
        if "healthcheck" not in service:
            kept = []  # it runs once, and its exit code counts
        with (self.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [*kept, *command], env=self.environment(name), cwd=self.folder, stdout=log, stderr=log
            )
        self._processes[name] = process
        self.callback(process.wait, 60)
        self.callback(process.terminate)

    def _command(self, name, service):
        words = [self.local(word) for word in (service.get("entrypoint") or []) + (service["command"] or [])]
        stand_ins = Path(__file__).parent
        match name:
            case "postgres":
                data = self.folder / "postgres"
                return [sys.executable, stand_ins / "postgres_image.py", data, self.local("5432")]
            case "ray-worker":
                return [sys.executable, stand_ins / "ray_worker_node.py", *words[2:]]
            case "ray-head":
                unused_ports = ["--dashboard-agent-listen-port=0", f"--ray-client-server-port={free_port()}"]
                return [*words, *unused_ports, "--min-worker-port=0", "--max-worker-port=0"]
            case "seaweedfs":
                inner = [
                    f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
                ]
                return [*words, *(f"-{flag}={free_port()}" for flag in [*inner, "s3.port.grpc"])]
        return words

    def _is_ready(self, name):
        service, exit_code = self.config["services"][name], self._processes[name].poll()
        if "healthcheck" not in service:
            assert not exit_code, f"{name} failed:\n{self.log(name)[-4000:]}"
            return exit_code == 0
        assert exit_code is None, f"{name} ended:\n{self.log(name)[-4000:]}"
        _, *check = map(self.local, service["healthcheck"]["test"])
        return subprocess.run(check, env=self.environment(name), capture_output=True).returncode == 0
