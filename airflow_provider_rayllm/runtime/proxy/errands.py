"""What workers do for a proxy: embed a shard's rows, or ask the model for those that are sampled."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from airflow_provider_rayllm.checkpoint.documents import Marker, Totals
from airflow_provider_rayllm.engines.protocol import EngineLimits
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.file_shard import FileShard
from airflow_provider_rayllm.planner.passes import EngineGroup
from airflow_provider_rayllm.runtime.accounts import ShardAccount
from airflow_provider_rayllm.runtime.file_work import FileWork, Unpublished
from airflow_provider_rayllm.runtime.messages import ShardFailure
from airflow_provider_rayllm.runtime.proxy.vectors import Vectors
from airflow_provider_rayllm.runtime.router import Router
from airflow_provider_rayllm.runtime.work import Finished, LoadedShard, Saved
from airflow_provider_rayllm.tasks.contract import Asked
from airflow_provider_rayllm.tasks.prompt import PromptBuilder


@dataclass(frozen=True)
class SampledRows(FileShard):
    """To the scheduler and the worker, a shard with only these rows."""

    rows: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.planned.key_of(self.steps[0])}/sample"


@dataclass(frozen=True)
class RowsToEmbed(FileShard):
    made_with: str = ""

    @property
    def key(self) -> str:
        return f"{self.planned.key_of(self.steps[0])}/vectors"

    def vectors(self, storage: Store) -> Vectors:
        return Vectors(storage, self, self.steps[0], self.made_with)


class SamplingWork(FileWork):
    """The model's answers to a sample are saved as any others are."""

    def load(self, storage: Store, shard: FileShard) -> LoadedShard:
        if not isinstance(shard, SampledRows):
            return super().load(storage, shard)
        lazy = shard.planned.model_copy(update={"is_mostly_reused": True})  # which builds no other prompt
        whole, rows = super().load(storage, replace(shard, planned=lazy)), list(shard.rows)
        # A worker holds hundreds of such shards at once, so nothing may keep the other rows.
        requests, bases = [whole.requests[row] for row in rows], list(map(whole.basis_of, rows))

        def build(at: int) -> Asked:
            if isinstance(request := requests[at], RowError):
                raise request
            return request

        table, places = whole.table.take(rows), [whole.places[row] for row in rows]
        return LoadedShard(
            table, {shard.steps[0]: build}, [whole.warnings], places, file=shard.file.path, bases=[bases]
        )

    def saved_rows(self, storage: Store, shard: FileShard) -> set[int]:
        saved = super().saved_rows(storage, shard)
        if isinstance(shard, SampledRows):
            return {at for at, row in enumerate(shard.rows) if row in saved}
        return saved

    def save(self, storage: Store, finished: list[Finished]) -> list[Saved]:
        def by_their_rows(one: Finished) -> Finished:
            if not isinstance(one.shard, SampledRows):
                return one
            return Finished(one.shard, [(one.shard.rows[at], outcome) for at, outcome in one.outcomes])

        return super().save(storage, list(map(by_their_rows, finished)))


class EmbeddingWork(FileWork):
    """Its one step is the embedding, under the number of the step that it is for."""

    def load(self, storage: Store, shard: FileShard) -> LoadedShard:
        (rows,) = shard.read_for(storage, self._all_steps, shard.answers(storage))
        builder = PromptBuilder(self.steps[rows.step], None, rows.builder.columns, shard.input_folder)

        def build(row: int) -> Asked:
            if refusal := rows.refusal(row):
                raise refusal
            return builder.build(rows.cells[row], str(row), rows.is_from_arrow)

        return LoadedShard(rows.table, {rows.step: build}, [], rows.places, False, shard.file.path)

    def saved_rows(self, storage: Store, shard: FileShard) -> set[int]:
        assert isinstance(shard, RowsToEmbed)
        return shard.vectors(storage).saved_rows()

    def save(self, storage: Store, finished: list[Finished]) -> list[Saved]:
        def write(one: Finished) -> Saved:
            failed = one.shard.vectors(storage).write([(row, made.result) for row, made in one.outcomes])
            return Saved(one.shard.key, Totals(rows=len(one.outcomes), failed=failed))

        return [write(one) for one in finished if one.outcomes]

    def publish(
        self, storage: Store, shard: FileShard, loaded: LoadedShard | None, limits: EngineLimits | None
    ) -> Marker | Unpublished:
        return Unpublished(None)


class Errand:
    """The scheduler's `Account` of such work on one shard."""

    def __init__(
        self,
        account: ShardAccount,
        shard: FileShard,
        rows: int,
        saved_rows: int,
        on_saved: Callable[[Totals], None] = lambda totals: None,
    ) -> None:
        self.account, self.shard, self._on_saved = account, shard, on_saved
        self.rows, self.saved_rows, self.quarantined = rows, saved_rows, list[int]()
        self.name, self.partition, self.is_taken_over = account.name, account.partition, account.is_taken_over
        self.has_answers = account.totals.rows > account.totals.failed
        self.end: asyncio.Future[ShardFailure | None] = asyncio.get_running_loop().create_future()

    def mark_running(self) -> None:
        self.account.mark_running()

    def mark_interrupted(self) -> None:
        """It publishes nothing."""

    def add_saved(self, saved: Saved) -> None:
        self._on_saved(saved.totals)

    def mark_published(self, result: Any) -> None:
        self.mark_failed(None)

    def mark_failed(self, failure: ShardFailure | None) -> None:
        if not self.end.done():
            self.end.set_result(failure)


async def run_errands(router: Router, group: EngineGroup, errands: list[Errand]) -> None:
    """Returns once each has ended. One that fails makes its shard fail."""
    scheduler, errands = router.schedulers[group], [one for one in errands if one.account in router]

    def call_off(errand: Errand) -> None:
        scheduler.drop(errand.shard.key)
        errand.mark_failed(None)

    for errand in errands:
        scheduler.add(errand)
        router.when_dropped(errand.account, partial(call_off, errand))
        router.on_lent(group)
    for errand in errands:
        if (failure := await errand.end) and errand.account in router:
            router.drop(errand.account)
            errand.account.mark_failed(failure)
