"""What a worker does before and after its engine. It differs between the file job and ``transform``."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import Place, Totals
from airflow_provider_rayllm.engines.protocol import EngineLimits
from airflow_provider_rayllm.errors import NotAskedError, RayLLMError, RowError, describe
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
        builds: Mapping[int, Callable[[int], Asked]],
        warnings: Sequence[Collection[str]],
        places: Sequence[Place] = (),
        reorders: bool = True,
        file: str = "",
        bases: Sequence[Sequence[bytes]] = (),
        needs_few: bool = False,
    ) -> None:
        """Each step's build makes the request of a row, given its number, and may add to ``warnings``.

        ``requests`` has those of each row in turn, and where a worker says row, it means a place there.
        With ``needs_few``, each is built only once it is leased.
        """
        self.table, self._warnings, self.places, self._file = table, warnings, places, file
        self._steps, self._bases = len(builds), bases if any(bases) else ()
        requests = _Unbuilt(list(builds.items()), table.num_rows)
        self.requests = requests if needs_few else list(requests)
        self.order = ShardOrder(self.requests, reorders and not needs_few, len(builds))

    @property
    def warnings(self) -> set[str]:
        return {text for some in self._warnings for text in some}

    def basis_of(self, request: int) -> bytes:
        row, step = divmod(request, self._steps)
        return self._bases[step][row] if self._bases and self._bases[step] else b""

    def name_of(self, request: int) -> str:
        if not self.places:
            return "A row"
        number, line = self.places[request // self._steps]
        return f"Line {line} of {self._file}" if line else f"Row {number} of {self._file}"


@dataclass(frozen=True)
class _Unbuilt(Sequence[Asked | RowError]):
    builds: list[tuple[int, Callable[[int], Asked]]]
    rows: int

    def __len__(self) -> int:
        return self.rows * len(self.builds)

    def __iter__(self) -> Iterator[Asked | RowError]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, place: int) -> Asked | RowError:  # type: ignore[override]
        row, offset = divmod(place, len(self.builds))
        step, build = self.builds[offset]
        try:
            asked = build(row)
        except NotAskedError:
            return NotAskedError()  # without its traceback
        except (RowError, TypeError, ValueError, RecursionError) as error:  # a cell can hold anything
            return RowError(describe(error))
        asked.step = step
        return asked


@dataclass
class Finished:
    shard: Any
    outcomes: list[tuple[int, Outcome]] = field(default_factory=list)
    """Each with its place in `LoadedShard.requests`."""

    def by_step(self, steps: Sequence[int]) -> Iterator[tuple[int, list[tuple[int, Outcome]]]]:
        """Each outcome with its row's number in the shard."""
        for offset, step in enumerate(steps):
            if own := [(at // len(steps), one) for at, one in self.outcomes if at % len(steps) == offset]:
                yield step, own


@dataclass(frozen=True)
class Saved:
    key: str
    totals: Totals
    step: int = 0
    answers: pa.Table | None = None
    """For a driver that does not find them in storage."""


@dataclass
class Work(ABC):
    """It travels to each worker, which calls it on threads."""

    steps: Mapping[int, Step]
    """Those that this worker's engine answers, by their numbers."""
    pool: PoolSettings
    checkpoints: CheckpointConfig
    access: Access
    media_folders: Sequence[str] = ()

    @abstractmethod
    def load(self, storage: Store, shard: Any) -> LoadedShard: ...

    @abstractmethod
    def saved_rows(self, storage: Store, shard: Any) -> set[int]: ...

    @abstractmethod
    def save(self, storage: Store, finished: list[Finished]) -> list[Saved]: ...

    @abstractmethod
    def publish(self, storage: Store, shard: Any, loaded: LoadedShard | None, limits: EngineLimits) -> Any:
        """Every row is saved. ``loaded`` are the shard's rows, if the worker still has them."""
