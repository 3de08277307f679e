"""Stands for ``ray start --address``, which refuses to join a cluster that is kept on loopback."""

import argparse
import signal

from ray._private.node import Node
from ray._private.parameter import RayParams

parser = argparse.ArgumentParser()
parser.add_argument("--block", action="store_true", required=True)
parser.add_argument("--address", required=True)
parser.add_argument("--dashboard-agent-listen-port", type=int, required=True)
args = parser.parse_args()

settings = RayParams(
    gcs_address=args.address,
    dashboard_agent_listen_port=args.dashboard_agent_listen_port,
    node_manager_port=0,
    min_worker_port=0,
    max_worker_port=0,
)
node = Node(settings, head=False)
signal.pause()
