"""``rayllm engines``: list the warm engines of a cluster, and stop them."""

from __future__ import annotations

import argparse
import json
from datetime import timedelta
from typing import Any

from airflow_provider_rayllm.client.cli.options import cluster_from
from airflow_provider_rayllm.client.cli.terminal import aligned
from airflow_provider_rayllm.errors import ConfigError, RayLLMError, did_you_mean


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "engines",
        help="list the warm engines of a cluster, and stop them",
        description="List the engines that jobs with keep_warm hold or have left on a cluster.",
    )
    parser.add_argument(
        "--ray-address",
        required=True,
        metavar="URL",
        help="a Ray dashboard, with its token in RAY_AUTH_TOKEN",
    )
    parser.add_argument("--stop", nargs="*", metavar="NAME", help="stop these, or with no name all idle ones")
    parser.add_argument("--json", action="store_true", help="print a list as JSON, and nothing else")
    parser.set_defaults(handler=_engines)


def _engines(args: argparse.Namespace) -> int:
    from airflow_provider_rayllm.client.cluster.engines import warm_engines

    if (cluster := cluster_from(args)) is None:
        raise ConfigError(
            "A private Ray ends with its job, and keeps no engines. Name a cluster's dashboard."
        )
    rows = warm_engines(cluster, args.stop)
    print(json.dumps(rows) if args.json else _table(rows))
    states = {row["name"]: row["state"] for row in rows}
    for name in args.stop or ():
        if name not in states:
            raise RayLLMError(f"The cluster has no warm engine {name!r}. {did_you_mean(name, states)}")
        if states[name] != "stopped":
            raise RayLLMError(f"A job is using {name}. Stop that job first, or wait for its end.")
    return 0


def _table(rows: list[dict[str, Any]]) -> str:
    if not rows:
        return "The cluster has no warm engines."
    lines = [["NAME", "STATE", "ENGINES", "GPUS", "ENDS IN", "MODEL"]]
    for row in rows:
        left = "" if row["seconds_left"] is None else str(timedelta(seconds=row["seconds_left"]))
        lines.append([row["name"], row["state"], str(row["engines"]), f"{row['gpus']:g}", left, row["model"]])
    return "\n".join(aligned(lines, "<" * len(lines[0])))
