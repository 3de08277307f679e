"""What the pool needs from a cluster. Ray provides it; the quick tests run workers in one process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from airflow_provider_rayllm.engines.protocol import EngineNeeds
from airflow_provider_rayllm.runtime.pool.matching import Listed
from airflow_provider_rayllm.runtime.pool.packing import GPU
from airflow_provider_rayllm.runtime.pool.placement import Placement, Resources


class WorkerHandle(Protocol):
    """A process that holds one engine."""

    async def call(self, method: str, *arguments: Any) -> Any:
        """May raise `WorkerLostError`."""

    async def gpu(self) -> GPU: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class WarmEngines:
    """The started engines of one reservation."""

    key: str
    needs: EngineNeeds
    model: str
    workers: list[WorkerHandle]
    keep_seconds: float
    placement: Placement
    nodes: list[Resources]
    group: Any = None
    """The backend's own handle on the reservation."""


@dataclass(frozen=True)
class Handover:
    engines: WarmEngines
    seconds_idle: float
    seconds_booked: float
    """The idle time that the job before has put in its own summary."""


class Reservation(Protocol):
    """The resources of one worker, which one or more engines use."""

    async def ready(self) -> list[str]:
        """Waits for the resources, and names the node of each GPU."""

    def launch(self, engines: int) -> WorkerHandle:
        """One of ``engines`` processes that share the resources."""

    def release(self) -> None: ...

    async def offer(self, engines: WarmEngines) -> None:
        """From now on they stay if this process is killed. The backend fills in where they are."""

    async def keep(self) -> bool:
        """In place of `release`, after `offer`. Whether the engines are well, and so do stay."""


class WarmCluster(Protocol):
    """The engines that jobs have left on the cluster."""

    @property
    def runtime_env(self) -> Mapping[str, Any]:
        """What a worker that this process launches would run in."""

    async def listing(self) -> list[Listed]: ...

    async def take(self, name: str, keep_seconds: float) -> tuple[Reservation, Handover] | None: ...

    async def stop(self, name: str) -> bool: ...


class Backend(Protocol):
    can_grow: bool

    @property
    def warm(self) -> WarmCluster | None:
        """``None`` on a cluster that ends with its job."""

    def nodes(self) -> list[Resources]: ...

    def free_resources(self) -> Resources: ...

    def reserve(self, placement: Placement, may_stay: bool) -> Reservation: ...

    def spread(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """The results in order. It blocks. A machine gets one call at a time, which may use every core."""

    async def close(self) -> None: ...
