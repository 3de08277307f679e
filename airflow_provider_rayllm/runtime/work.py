"""What a worker does before and after its engine. It differs between the file job and ``transform``."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import Place, Totals
from airflow_provider_rayllm.engines.protocol import EngineLimits
from airflow_provider_rayllm.errors import RayLLMError, RowError, describe
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.runtime.inference.ordering import ShardOrder
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.checkpoint import CheckpointConfig
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.answers import Outcome
from airflow_provider_rayllm.tasks.contract import Asked

# The most shards whose rows are sent as one. A worker holds them all, with their prompts.
INTERLEAVED_SHARDS, INTERLEAVED_BYTES = 64, 512 * 2**20


class RowsMissingError(RayLLMError):
    """A chunk was lost or damaged after it was written."""


class ShardRef(Protocol):
    """All that a worker needs to get a shard's rows. Only its `Work` looks further than the key."""

    @property
    def key(self) -> str: ...


class LoadedShard:
    def __init__(
        self,
        table: pa.Table,
        build: Callable[[int], Asked],
        warnings: Collection[str],
        places: Sequence[Place] = (),
        reorders: bool = True,
        file: str = "",
        needs_few: bool = False,
    ) -> None:
        """``build`` makes the request of a row, given its number, and may add to ``warnings``.

        With ``needs_few``, that is put off until the row is leased.
        """
        self.table, self.warnings, self.places, self._file = table, warnings, places, file
        requests = _Unbuilt(build, table.num_rows)
        self.requests = requests if needs_few else list(requests)
        self.order = ShardOrder(self.requests, reorders and not needs_few)

    def name_of(self, row: int) -> str:
        if not self.places:
            return "A row"
        number, line = self.places[row]
        return f"Line {line} of {self._file}" if line else f"Row {number} of {self._file}"


@dataclass(frozen=True)
class _Unbuilt(Sequence[Asked | RowError]):
    build: Callable[[int], Asked]
    rows: int

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[Asked | RowError]:
        return map(self.__getitem__, range(self.rows))

    def __getitem__(self, row: int) -> Asked | RowError:  # type: ignore[override]
        try:
            return self.build(row)
        except (RowError, TypeError, ValueError, RecursionError) as error:  # a cell can hold anything
            return RowError(describe(error))


@dataclass
class Finished:
    shard: Any
    outcomes: list[tuple[int, Outcome]] = field(default_factory=list)
    """Each with its row's number in the shard."""


@dataclass(frozen=True)
class Saved:
    key: str
    totals: Totals
    answers: pa.Table | None = None
    """For a driver that does not find them in storage."""


@dataclass
class Work(ABC):
    """It travels to each worker, which calls it on threads."""

    step: Step
    pool: PoolSettings
    checkpoints: CheckpointConfig
    access: Access
    image_folders: Sequence[str] = ()

    @abstractmethod
    def load(self, storage: Store, shard: Any) -> LoadedShard: ...

    @abstractmethod
    def saved_rows(self, storage: Store, shard: Any) -> set[int]: ...

    @abstractmethod
    def save(self, storage: Store, finished: list[Finished]) -> list[Saved]: ...

    @abstractmethod
    def publish(self, storage: Store, shard: Any, loaded: LoadedShard | None, limits: EngineLimits) -> Any:
        """Every row is saved. ``loaded`` are the shard's rows, if the worker still has them."""
