"""Collects finished rows, and saves them every few seconds while the engine goes on."""

import asyncio
from collections.abc import Awaitable, Callable

from airflow_provider_rayllm.runtime.work import Finished, Saved, ShardRef
from airflow_provider_rayllm.spec.checkpoint import CheckpointConfig
from airflow_provider_rayllm.tasks.answers import Outcome
from airflow_provider_rayllm.waiting import wait_at_most


class Saver:
    def __init__(
        self,
        config: CheckpointConfig,
        write: Callable[[list[Finished]], Awaitable[list[Saved]]],
        on_saved: Callable[[list[Saved], list[int]], None],
    ) -> None:
        self._config, self._write, self._on_saved = config, write, on_saved
        self._unsaved: dict[str, Finished] = {}
        self._leases: list[int] = []
        self._due, self._is_urgent, self._one_at_a_time = asyncio.Event(), False, asyncio.Lock()
        self.rows = 0
        """Finished, and not yet durable."""

    def add(self, shard: ShardRef, row: int, outcome: Outcome) -> None:
        if shard.key not in self._unsaved:
            self._unsaved[shard.key] = Finished(shard)
        self._unsaved[shard.key].outcomes.append((row, outcome))
        self.rows += 1
        if self.rows >= self._config.checkpoint_frequency:
            self._due.set()

    def settle(self, lease: int, at_once: bool) -> None:
        """The lease is reported once the rows added so far are saved."""
        self._leases.append(lease)
        if at_once:
            self._is_urgent = True
            self._due.set()

    async def run(self) -> None:
        while True:
            await wait_at_most(self._due, self._config.checkpoint_interval)
            await self.save()

    async def save(self) -> None:
        async with self._one_at_a_time:
            finished, leases = list(self._unsaved.values()), self._leases
            self._unsaved, self._leases, self._is_urgent = {}, [], False
            saved = await self._write(finished) if finished else []
            self.rows -= sum(len(one.outcomes) for one in finished)
            if self.rows < self._config.checkpoint_frequency and not self._is_urgent:
                self._due.clear()
            self._on_saved(saved, leases)
