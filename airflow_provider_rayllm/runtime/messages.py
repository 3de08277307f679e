"""What the driver and a worker tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from airflow_provider_rayllm.errors import ErrorCode
from airflow_provider_rayllm.runtime.poison_rows import Row
from airflow_provider_rayllm.runtime.pool.failure import EngineFailure
from airflow_provider_rayllm.runtime.pool.meter import Gauges
from airflow_provider_rayllm.runtime.work import Saved, ShardRef


@dataclass(frozen=True)
class Lease:
    """Some of a shard's rows, by their positions in `ShardOrder`. Workers can share a shard this way."""

    id: int
    shard: ShardRef
    positions: Sequence[int]
    revision: int
    """Rises whenever rows of a lease that is handed out may be saved already. At 0, none are."""
    give_up: str | None = None
    """Write this error for its rows, and do not send them to the engine."""
    is_interleaved: bool = False
    """Its shard takes turns with others, a few rows at a time."""


@dataclass
class Orders:
    leases: list[Lease] = field(default_factory=list)
    publish: list[ShardRef] = field(default_factory=list)


@dataclass(frozen=True)
class ShardFailure:
    key: str
    lease: int | None
    """``None`` if it was the publishing that failed."""
    kind: Literal["retryable", "final", "rows_missing", "superseded"]
    cause: str
    code: ErrorCode | None = None


@dataclass
class Report:
    """What happened since the last report."""

    wanted_rows: int = 0
    saved: list[Saved] = field(default_factory=list)
    settled: list[int] = field(default_factory=list)
    """Leases whose rows are all saved."""
    published: dict[str, Any] = field(default_factory=dict)
    shard_failures: list[ShardFailure] = field(default_factory=list)
    failure: EngineFailure | None = None
    in_flight: list[Row] = field(default_factory=list)
    """At the failure, in the order of sending."""
    warnings: Sequence[str] = ()
    """All of this worker's so far."""
    first_prompt: str | None = None
    oldest_request_seconds: float = 0.0
    gauges: Gauges = field(default_factory=Gauges)
