"""The state of an output, for Python code in a DAG."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from airflow.providers.common.compat.sdk import BaseHook

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.hooks._connections import StoreConnections
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.inputs import DateRange, InputOptions
from airflow_provider_rayllm.status.metrics import read_metrics
from airflow_provider_rayllm.status.overview import read_overview

Path = str | os.PathLike[str]


class CheckpointHook(BaseHook):
    """Read how far an output is from its checkpoints. It writes nothing and needs no Ray.

    Every result is plain JSON, so a task can return it.

    :param aws_conn_id: For paths on S3. By default, boto3 finds its own keys.
    :param gcp_conn_id: The same for Google Cloud Storage.
    :param azure_conn_id: The same for Azure.
    """

    def __init__(
        self,
        aws_conn_id: str | None = None,
        *,
        gcp_conn_id: str | None = None,
        azure_conn_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.aws_conn_id = aws_conn_id
        self.gcp_conn_id = gcp_conn_id
        self.azure_conn_id = azure_conn_id
        self._storages: dict[str, Storage] = {}

    def get_partition(self, output_path: Path, partition: str = "") -> dict[str, Any]:
        """One partition's state and counts. If no job has written it, its ``state`` is "missing"."""
        return dict(read_metrics(*self._reach(output_path), partition))

    def get_status(self, output_path: Path) -> dict[str, Any]:
        """What ``rayllm status --json`` prints. It raises if no job has written there."""
        return read_overview(*self._reach(output_path)).to_json()

    def input_partitions(
        self,
        input_path: Path | Sequence[Path],
        partitions: str | Sequence[str] | Mapping[str, Any] | None = None,
        input_options: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """The partitions that a job on this input writes, whether they are complete yet or not."""
        from airflow_provider_rayllm.io.sources.contract import source_at  # loads pyarrow

        storage, inputs = self._reach(input_path)
        paths = [inputs] if isinstance(inputs, str) else inputs
        options = InputOptions.parse(input_options or {})
        found = source_at(storage, paths, options).partitions(paths, options, _chosen(partitions), ())
        return [one.name for one in found]

    def missing_partitions(
        self,
        output_path: Path,
        input_path: Path | Sequence[Path] | None = None,
        partitions: str | Sequence[str] | Mapping[str, Any] | None = None,
        input_options: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """The partitions that are not complete, for ``.expand()``. Those being written are among them.

        :param input_path: Look at this input. A partition with a new or changed file is missing too.
        :param partitions: Only these: names, or a date range as ``{"start": ..., "end": ..., "key": ...}``.
        :param input_options: The job's, if they set the format of files with unusual names.
        """
        from airflow_provider_rayllm.status.missing import missing_by_input, missing_by_name  # loads pyarrow

        chosen = _chosen(partitions)
        if chosen == []:
            return []
        storage, (root, inputs) = self._reach([output_path, input_path])
        if inputs:
            options = InputOptions.parse(input_options or {})
            return missing_by_input(
                storage, root, [inputs] if isinstance(inputs, str) else inputs, chosen, options
            )
        if chosen is None:
            raise ConfigError("Give input_path or partitions, which say what the output should hold.")
        return missing_by_name(storage, root, chosen)

    def _reach(self, paths: Any) -> tuple[Storage, Any]:
        """A storage with the connections that ``paths`` name too, and the paths as text."""
        stores = StoreConnections(**{name: getattr(self, name) for name in StoreConnections.model_fields})
        paths, key = stores.take_from(paths), stores.model_dump_json()
        if key not in self._storages:
            self._storages[key] = stores.storage()
        return self._storages[key], paths


def _chosen(partitions: str | Sequence[str] | Mapping[str, Any] | None) -> list[str] | DateRange | None:
    if partitions is None or partitions == "all":
        return None
    if isinstance(partitions, Mapping | DateRange):
        return DateRange.parse(partitions)
    return [partitions] if isinstance(partitions, str) else list(partitions)
