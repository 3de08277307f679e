"""Asset events for finished partitions. Airflow registers them only if the task succeeds."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any
from urllib.parse import quote

from airflow.providers.common.compat.sdk import Context
from airflow.sdk import Asset, AssetAlias

from airflow_provider_rayllm.io.storage.paths import is_remote, join, split_bucket

METRICS_IN_EVENTS = {"rows_total", "rows_generated", "rows_failed", "rows_truncated"}


def emit_partition_events(
    context: Context, output_path: str, partitions: Sequence[str], metrics: Mapping[str, Any]
) -> None:
    """Tell the task's outlets of ``partitions``, which are folders below ``output_path``.

    An `Asset` gets one event that lists them. An `AssetAlias` gets one event for each, on an asset
    whose URI is the partition's folder.
    """
    task = context["task"]
    folders = [join(output_path, partition) for partition in partitions]
    keys = [key for folder in folders if (key := _partition_key(folder))]
    for outlet in task.outlets:
        if isinstance(outlet, AssetAlias):
            for folder in folders:
                bucket, key = split_bucket(folder if is_remote(folder) else f"file://{folder}")
                asset = Asset(f"{bucket}/{quote(key, safe='/:=')}")
                extra = {"output_path": folder, "partition": _partition_key(folder)}
                context["outlet_events"][outlet].add(asset, extra=dict(extra))
        elif isinstance(outlet, Asset):
            events: Any = context["outlet_events"][outlet]
            events.extra.update(metrics, output_path=output_path)
            # An event with a partition key starts no DAG that is scheduled on the plain asset, so
            # only a DAG that asks for keys gets them. Airflow copies the extra into the event of each.
            if keys and getattr(context["dag"].timetable, "partitioned_at_runtime", False):
                events.add_partitions(keys)
            else:
                events.extra["partitions"] = keys


def _partition_key(folder: str) -> str:
    """The same for a daily run into ``replies/dt=X/`` and for a backfill into ``replies/``."""
    return "/".join(reversed(list(takewhile(lambda name: "=" in name, reversed(folder.split("/"))))))
