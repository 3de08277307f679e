"""One step's proxy in one attempt: it has the rows embedded and the samples answered, and keeps the rules."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from airflow_provider_rayllm.checkpoint.calibrations import Calibration, path_of, shard_marks
from airflow_provider_rayllm.checkpoint.documents import Totals
from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.fence import SupersededError
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.file_shard import FileShard, a_few_at_a_time
from airflow_provider_rayllm.planner.free_answers import Settled
from airflow_provider_rayllm.planner.passes import EngineGroup, Pass
from airflow_provider_rayllm.planner.wanted import request_settings
from airflow_provider_rayllm.runtime.accounts import PartitionAccount, ShardAccount
from airflow_provider_rayllm.runtime.proxy.cohort import Cohort
from airflow_provider_rayllm.runtime.proxy.errands import Errand, RowsToEmbed, SampledRows, run_errands
from airflow_provider_rayllm.runtime.proxy.rows import ProxyRows
from airflow_provider_rayllm.runtime.router import Router
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.tasks.proxy.rule import Rule

Result = TypeVar("Result")


class ProxyStage:
    def __init__(self, job: Job, model_pass: Pass, number: int, router: Router, storage: Store) -> None:
        model = model_pass.group.models[number]
        encoder = model.encoder_of_the_proxy
        assert encoder
        self.model_pass, self._number, self._name = model_pass, number, model.step.output_column
        self.encoders = EngineGroup(job.pool.for_engine(encoder.step), {number: encoder})
        self._sink, self._router, self._storage = job.sink, router, storage
        made_with = digest(request_settings(model.settings), encoder.settings)
        self._rows = ProxyRows(storage, job.steps, number, made_with)
        self._marks: dict[ShardAccount, str] = {}
        self._rules: dict[str, Rule | None] = {}
        """By the key of each shard that is calibrated."""

    async def prepare(self) -> None:
        """The shards that no stored calibration covers get a new one together, whatever their partitions."""
        accounts = await self._router.all_waiting_for(self.model_pass)
        await self._think(self._take_up_what_is_stored, accounts)
        untouched = [one for one in accounts if not one.totals.of(self._name).by_proxy]
        known = [one for one in untouched if self._rules.get(one.shard.planned.key) and self._is_open(one)]
        new = [one for one in untouched if one.shard.planned.key not in self._rules]
        cohort = Cohort(self._rows, [one.shard for one in new])
        gains = any(map(self._is_open, new)) and await self._think(
            cohort.draw, self._sink, new[0].partition.work.name
        )
        # Every row first, so that each model starts once, even on one GPU.
        await self._embed(known + new if gains else known)
        if gains and await self._think(cohort.read_the_vectors):
            await self._ask({new[at]: rows for at, rows in cohort.rows_to_ask().items()})
            if left := {at: one for at, one in enumerate(new) if one in self._router}:
                calibration = await self._think(
                    cohort.calibrate, left, [self._marks[one] for one in left.values()]
                )
                await self._think(self._adopt, calibration, list(left.values()))

    def answer(self, shard: FileShard, settled: Settled) -> None:
        """After the stored answers, which go first."""
        totals, rule = settled.after.get(self._name), self._rules.get(shard.planned.key)
        if rule and totals and totals.rows < shard.planned.rows and not totals.by_proxy:
            settled.after[self._name] += self._rows.answer(shard, rule)

    def _is_open(self, account: ShardAccount) -> bool:
        return account.totals.of(self._name).rows < account.rows

    async def _think(self, work: Callable[..., Result], *arguments: Any) -> Result:
        with self._router.about_to_lend():
            return await asyncio.to_thread(work, *arguments)

    def _take_up_what_is_stored(self, accounts: list[ShardAccount]) -> None:
        stored = dict[str, Calibration | None]()
        for partition, own in _by_partition(accounts).items():
            shards = [(one.shard.file, one.shard.planned) for one in own]
            self._marks |= zip(own, shard_marks(partition.work.plan, shards), strict=True)
            for name in sorted(partition.work.proxy_checks.keys() - stored.keys()):
                stored[name] = Calibration.load(self._storage, path_of(own[0].shard.layout, name))
        for found in stored.values():
            if found and (found.made_with, found.check.column) == (self._rows.made_with, self._name):
                covered = set(found.shards)
                self._adopt(found, [one for one in accounts if self._marks[one] in covered])

    def _adopt(self, calibration: Calibration, accounts: Sequence[ShardAccount]) -> None:
        """Every partition has it before any row is answered by it."""

        def store(partition: PartitionAccount) -> None:
            if (work := partition.work).claim and calibration.id not in work.proxy_checks:
                with suppress(SupersededError):  # the tracker finds that out too
                    calibration.store(work.claim.fence)
                work.proxy_checks[calibration.id] = calibration.check

        map_calls(store, _by_partition(accounts))
        rule = Rule.from_bytes(calibration.rule) if calibration.rule else None
        self._rules |= {one.shard.planned.key: rule for one in accounts}

    async def _embed(self, accounts: list[ShardAccount]) -> None:
        def count_saved() -> list[int]:
            batches = a_few_at_a_time(one.shard for one in accounts)
            return [n for some in batches for n in map_calls(self._rows.count_vectors, some)]

        own: dict[str, Any] = {"steps": (self._number,), "made_with": self._rows.made_with}
        errands = [
            Errand(one, RowsToEmbed(**vars(one.shard) | own), one.rows, saved)
            for one, saved in zip(accounts, await self._think(count_saved), strict=True)
            if saved < one.rows
        ]
        await run_errands(self._router, self.encoders, errands)

    async def _ask(self, sampled: dict[ShardAccount, tuple[int, ...]]) -> None:
        def note(account: ShardAccount, totals: Totals) -> None:
            account.note_saved({self._name: account.totals.of(self._name) + totals})

        own: dict[str, Any] = {"steps": (self._number,), "is_the_last_pass": False}
        errands = [
            Errand(one, SampledRows(**vars(one.shard) | own, rows=rows), len(rows), 0, partial(note, one))
            for one, rows in sampled.items()
        ]
        await run_errands(self._router, self.model_pass.group, errands)


def _by_partition(accounts: Sequence[ShardAccount]) -> dict[PartitionAccount, list[ShardAccount]]:
    found: dict[PartitionAccount, list[ShardAccount]] = {}
    for one in accounts:
        found.setdefault(one.partition, []).append(one)
    return found
