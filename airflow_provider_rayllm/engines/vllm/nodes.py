"""Readies the other nodes of an engine. vLLM sends its ranks only paths, and nodes may share no disk."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow_provider_rayllm.engines.models.fetch import cache_folder, local_model
from airflow_provider_rayllm.engines.protocol import EngineDiedError, EngineSetup
from airflow_provider_rayllm.errors import RayLLMError, StorageError


class OtherNodes:
    """Those of this actor's placement group, if vLLM runs its ranks on Ray."""

    def __init__(self, setup: EngineSetup) -> None:
        self._setup = setup
        self._nodes: set[str] = set()
        if setup.executor == "ray":
            import ray

            group = ray.util.placement_group_table(ray.util.get_current_placement_group())
            self._nodes = set(group["bundles_to_node_id"].values()) - {
                ray.get_runtime_context().get_node_id()
            }

    def fetch_model(self) -> str:
        """What vLLM can load on all nodes. Each fetches a bucket's model itself, to this node's path."""
        arguments = self._setup.settings.model, self._setup.access, cache_folder()
        model = local_model(*arguments)
        if model != arguments[0] and set(self._on_each(local_model, *arguments)) - {model}:
            raise StorageError(f"{arguments[0]} changed while it was being downloaded. Try again.")
        return model

    def copy_folder(self, folder: Path) -> None:
        """For a small one, whose path says what it holds."""
        if self._nodes:
            self._on_each(
                _write_missing, {file: file.read_bytes() for file in folder.iterdir() if file.is_file()}
            )

    def _on_each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        if not self._nodes:
            return []
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        task = ray.remote(num_cpus=0, max_calls=1)(function)  # no idle process is to keep the job's keys
        places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in self._nodes)
        try:
            return list(ray.get([task.options(scheduling_strategy=one).remote(*arguments) for one in places]))
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), RayLLMError):
                raise cause from None
            raise EngineDiedError(f"Another of its nodes failed. {str(error).strip()[-500:]}") from None


def _write_missing(files: dict[Path, bytes]) -> None:
    for path, data in files.items():
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = path.with_name(f".{uuid.uuid4().hex}")
                partial.write_bytes(data)
                partial.replace(path)
        except OSError as error:
            raise StorageError(
                f"Cannot write {path} on another node of the engine: {error.strerror}. Give all nodes the "
                "same home folder, TMPDIR and RAYLLM_CACHE."
            ) from None
