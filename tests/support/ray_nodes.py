"""A Ray cluster of several nodes on this machine, whose nodes and head can be killed."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil

from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from tests.support.s3 import free_ports

# `ray start --address` would leave loopback, so a node is started the way ray.cluster_utils starts one.
_NODE = """
import json, os, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

options = json.loads(sys.argv[1])
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
# Nodes that start together would pick the same names.
own = f"{os.environ['RAY_TMPDIR']}/{os.getpid()}"
options |= dict(raylet_socket_name=f"{own}-raylet", plasma_store_socket_name=f"{own}-plasma", **ports)
node = Node(RayParams(node_ip_address="127.0.0.1", object_store_memory=100 * 2**20, **options), head=False)
print("ready", flush=True)
sys.stdin.read()
"""
_QUICK_TO_NOTICE = {
    "RAY_health_check_initial_delay_ms": "2000",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "4",
}


def kill_tree(pid, spare_the_root=False):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), *([] if spare_the_root else [root])]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def with_own_disk(folder):
    """A launcher whose process has an empty disk of its own at `folder`. Empty if that is not allowed."""
    launcher = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs own "$0" && exec "$@"',
        folder,
    ]
    return launcher if subprocess.run([*launcher, "true"], capture_output=True).returncode == 0 else []


class Nodes:
    """The head has no CPU and no GPU, so every worker lands on an added node."""

    def __init__(self, environment=None):
        self.environment = {**os.environ, **_QUICK_TO_NOTICE, **(environment or {})}
        self.port, self.token = free_ports(1)[0], secrets.token_hex(16)
        self.nodes, self._stack = {}, ExitStack()

    def __enter__(self):
        self._start_head()
        return self

    def __exit__(self, *_):
        for node in list(self.nodes):
            self.kill_node(node)
        self._stack.close()

    def _start_head(self):
        options = ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={100 * 2**20}"]
        self.head = self._stack.enter_context(
            embedded_ray(port=self.port, token=self.token, environment=self.environment, options=options)
        )
        self.cluster = self.head.cluster
        self.address = (self.head.folder / "ray_current_cluster").read_text().strip()

    def add(self, *shapes, launcher=()):
        """Each shape holds arguments of RayParams, such as num_cpus, num_gpus and resources."""
        started = [
            subprocess.Popen(
                [*launcher, sys.executable, "-c", _NODE, json.dumps({**shape, "gcs_address": self.address})],
                env=psutil.Process(self.head.keeper_pid).environ(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for shape in shapes
        ]
        self.nodes |= dict(zip(started, shapes, strict=True))
        for node in started:
            assert "ready\n" in iter(node.stdout.readline, ""), self._raylet_logs()

    def _raylet_logs(self):
        logs = sorted(self.head.folder.glob("session_latest/logs/raylet*"))
        return "\n".join(f"{log.name}: {log.read_text()[-1200:]}" for log in logs)

    def node_of(self, pid):
        ancestors = {process.pid for process in psutil.Process(pid).parents()}
        return next(node for node in self.nodes if node.pid in ancestors)

    def kill_node(self, node):
        kill_tree(node.pid)
        node.communicate()
        return self.nodes.pop(node)

    def restart_head(self):
        """Without its head a node is useless, so all come back new, as they do under KubeRay."""
        kill_tree(self.head.keeper_pid, spare_the_root=True)
        shapes = [self.kill_node(node) for node in list(self.nodes)]
        self._stack.close()
        self._start_head()
        self.add(*shapes)

    def driver(self):
        for process in psutil.Process(self.head.keeper_pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.cmdline()[1:] == ["-m", "airflow_provider_rayllm.runtime.driver"]:
                    return process
        raise AssertionError("no driver is running")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition, seconds, what):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, f"waited {seconds} s for {what}"
        time.sleep(0.1)
    return result
