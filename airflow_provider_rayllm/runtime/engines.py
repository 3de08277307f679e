"""The Ray job behind ``rayllm engines``. Its arguments are nothing, or ``stop`` and any names."""

import asyncio
import json
import sys
from typing import Any

from airflow_provider_rayllm.runtime.pool.ray_backend import join_the_cluster
from airflow_provider_rayllm.runtime.pool.ray_warm_pool import list_engines, stop_engines


async def _list_or_stop(arguments: list[str]) -> list[dict[str, Any]]:
    stops, names, rows = bool(arguments), arguments[1:], []
    for one in await list_engines():
        state = "in use" if one["seconds_left"] is None else "idle"
        if stops and (one["name"] in names or not names):
            state = "stopped" if await stop_engines(one["name"]) else "in use"
        rows.append(
            {
                "name": one["name"],
                "model": one["model"],
                "engines": one["engines"],
                "gpus": one["resources"].get("GPU", 0),
                "state": state,
                "seconds_idle": round(one["seconds_idle"]),
                "seconds_left": round(one["seconds_left"] or 0) if state == "idle" else None,
            }
        )
    return rows


if __name__ == "__main__":
    join_the_cluster()
    print("RAYLLM_ENGINES", json.dumps(asyncio.run(_list_or_stop(sys.argv[1:]))))
