"""OpenLineage datasets, named as its specification names objects and files."""

from collections.abc import Iterable
from typing import Any

from airflow_provider_rayllm.hooks._connections import StoreConnections
from airflow_provider_rayllm.io.storage.paths import is_remote, normalize, split_bucket


def lineage(inputs: Iterable[str], output: str) -> Any:
    # Only the OpenLineage provider calls this, so it is installed.
    from airflow.providers.openlineage.extractors import OperatorLineage

    return OperatorLineage(inputs=[_dataset(path) for path in inputs], outputs=[_dataset(output)])


def _dataset(path: str) -> Any:
    from openlineage.client.event_v2 import Dataset

    path = normalize(StoreConnections().take_from(path))
    if not is_remote(path):
        return Dataset(namespace="file", name=path)
    bucket, key = split_bucket(path)
    return Dataset(namespace=bucket, name=key or "/")
