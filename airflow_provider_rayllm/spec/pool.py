"""How many engines run, on which hardware, and how long they are waited for."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from airflow_provider_rayllm.spec.base import Settings, Sizes, Steers
from airflow_provider_rayllm.spec.engine import EngineSettings
from airflow_provider_rayllm.spec.placement import PlacementGroupConfig
from airflow_provider_rayllm.spec.runtime_env import Environment


class Timeouts(Settings):
    """Each is a number of seconds without progress. None of them limits a healthy job."""

    resources: PositiveFloat = 900
    """How long the cluster may have no room for any worker."""
    engine_start: PositiveFloat = 1800
    """How long one engine may take to start, with the download of its model."""
    stall: PositiveFloat = 600
    """How long an engine may produce no token, or one request none while later ones are answered."""
    storage: PositiveFloat = 120
    """How long a read or write may keep failing. A worker's call that hangs ends after this plus
    ``stall``."""
    row: PositiveFloat = 3600
    """How long a row function may take for one row, not counting waits behind other rows. The row then
    becomes an error row."""


class PoolSettings(EngineSettings, Environment):
    """The engine and its workers: all that the pool knows."""

    num_workers: Sizes[PositiveInt | tuple[PositiveInt, PositiveInt]] = 1
    """How many copies of the model run: a number, or ``(min, max)``. See docs/placement.md."""
    gpus_per_worker: Sizes[NonNegativeFloat | None] = None
    """A fraction of one GPU, or 0 for a CPU. By default, tensor times pipeline parallel size."""
    cpus_per_worker: Sizes[NonNegativeFloat | None] = None
    """The CPUs that a worker reserves, by default 1. On a CPU it is also the engine's thread count."""
    resources_per_worker: Sizes[dict[str, PositiveFloat]] = Field(default_factory=dict)
    """Custom Ray resources that a worker needs, such as ``{"fast_disk": 1}``."""
    accelerator_type: Sizes[str | None] = None
    """Ray's name for the kind of GPU to run on, such as ``H100``."""
    placement_group_config: Sizes[PlacementGroupConfig | None] = None
    """A worker's own bundles and strategy, in place of those that the job works out."""
    distributed_executor_backend: Sizes[Literal["mp", "ray"] | None] = None
    """How vLLM runs an engine on several GPUs. See docs/placement.md#several-gpus-for-one-model."""
    keep_warm: Sizes[float] = Field(0, ge=0, allow_inf_nan=False)
    """Seconds for which the engines wait on the cluster for the next job. See docs/warm-engines.md."""
    timeouts: Steers[Timeouts] = Field(default_factory=Timeouts)
    """How long the job waits for something that makes no progress."""
    max_engine_restarts: Steers[int] = Field(8, ge=0)
    """How often an engine is restarted without the job getting further. See
    docs/runbook.md#restarts-and-timeouts."""

    @model_validator(mode="after")
    def _check_the_placement(self) -> Self:
        if self.min_workers > self.max_workers:
            raise ValueError(f"num_workers is (min, max), but {self.min_workers} > {self.max_workers}")
        gpus, ranks = self.gpus_per_worker, self.ranks
        if gpus and gpus < 1 and ranks > 1:
            raise ValueError(
                f"gpus_per_worker={gpus} cannot go with TP x PP = {ranks}: each rank needs a whole GPU. "
                "Leave gpus_per_worker out."
            )
        if gpus and gpus >= 1 and gpus != ranks:
            raise ValueError(
                f"gpus_per_worker={gpus:g}, but the engine uses TP x PP = {ranks}. "
                "Set tensor_parallel_size in vllm_kwargs and leave gpus_per_worker out."
            )
        if self.distributed_executor_backend == "ray" and gpus is not None and gpus < 1:
            raise ValueError("the ray executor needs whole GPUs. Use distributed_executor_backend='mp'.")
        if self.placement_group_config and self.placement_group_config.bundles:
            self._check_bundles([bundle.get("GPU", 0) for bundle in self.placement_group_config.bundles])
        return self

    def _check_bundles(self, gpus: list[float]) -> None:
        wanted = self.ranks if self.gpus_per_worker is None else self.gpus_per_worker
        is_a_fraction = self.gpus_per_worker is None and self.ranks == 1 and 0 < sum(gpus) < 1
        if sum(gpus) != wanted and not is_a_fraction:
            raise ValueError(
                f"the bundles hold {sum(gpus):g} GPUs, but a worker uses {wanted:g} (TP x PP = {self.ranks})"
                ". Make them agree; for a CPU job, set gpus_per_worker=0."
            )
        with_gpus = [count for count in gpus if count]
        if len(with_gpus) > 1 and self.distributed_executor_backend == "mp":
            raise ValueError("the mp executor runs on one node, so all its GPUs go in one bundle")
        if (len(with_gpus) > 1 or self.distributed_executor_backend == "ray") and set(with_gpus) != {1}:
            raise ValueError("with the ray executor each bundle holds one GPU. Split the bundles.")

    def for_engine(self, engine: EngineSettings) -> Self:
        """A column's engine of another shape than the job's gets the resources that it would by default."""
        changes = dict(EngineSettings.part_of(engine))
        if engine.ranks != self.ranks or bool(engine.endpoint) != bool(self.endpoint):
            changes |= dict.fromkeys(("placement_group_config", "distributed_executor_backend"))
            stays_on_a_cpu = self.gpus_per_worker == 0
            changes["gpus_per_worker"] = 0 if stays_on_a_cpu else None
        if engine.endpoint and not self.endpoint:
            changes |= {"accelerator_type": None, "resources_per_worker": {}, "cpus_per_worker": 0}
        return self.model_copy(update=changes)

    @property
    def min_workers(self) -> int:
        return self.num_workers if isinstance(self.num_workers, int) else self.num_workers[0]

    @property
    def max_workers(self) -> int:
        return self.num_workers if isinstance(self.num_workers, int) else self.num_workers[1]
