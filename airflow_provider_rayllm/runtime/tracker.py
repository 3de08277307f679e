"""Keeps each partition's state in storage current, from its claim to its ``_SUCCESS``."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from airflow_provider_rayllm.checkpoint.completion import Completion
from airflow_provider_rayllm.checkpoint.documents import Progress
from airflow_provider_rayllm.checkpoint.fence import SupersededError
from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.review import refusal_of
from airflow_provider_rayllm.errors import Cause, RayLLMError, StorageError
from airflow_provider_rayllm.planner.work import PartitionWork
from airflow_provider_rayllm.runtime.accounts import PartitionAccount
from airflow_provider_rayllm.runtime.gate import needs_an_approval, review_files, warn_of_results
from airflow_provider_rayllm.runtime.router import Router
from airflow_provider_rayllm.waiting import wait_at_most

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 2
_HEARTBEAT_SECONDS = 30
# Partitions end in their stated order, but one slow row must not hold back those after it for long.
_KEEP_ORDER_SECONDS = 30
# When more than this are ready, they are completed side by side.
_MOST_IN_TURN = 4
_CALLS_AT_ONCE = 32


class PartitionTracker:
    def __init__(self, partitions: list[PartitionWork], router: Router) -> None:
        self.partitions = [PartitionAccount(work, self._on_change) for work in partitions]
        self.router, self._changed = router, asyncio.Event()
        now = time.monotonic()
        # Its claim has stored a partition's progress, but for the rows that were there before.
        self._stored = {one: (now, None if one.resumed.rows else one.progress()) for one in self.partitions}
        self._ready_since = {one: now for one in self.partitions if not (one.pending or one.ended)}
        self._busy: set[PartitionAccount] = set()
        self._completion = Completion()
        self._by_folder = {one.work.claim.layout.folder: one for one in self.partitions if one.work.claim}
        # Two pools, so that a round of heartbeats holds back no _SUCCESS.
        self._refreshing, self._finishing = (ThreadPoolExecutor(_CALLS_AT_ONCE) for _ in range(2))
        for shard in (shard for partition in self.partitions for shard in partition.pending.values()):
            router.add(shard)
        for work in partitions:
            if work.review:  # it is complete
                warn_of_results(work.review, work.name or "the output")

    def _on_change(self, partition: PartitionAccount) -> None:
        while partition.pending:  # another run has it now
            self.router.drop(partition.pending.popitem()[1])
        if not partition.ended:
            self._ready_since[partition] = time.monotonic()
        self._changed.set()

    async def run(self) -> None:
        """Returns once every partition has ended."""
        refreshed_at, still_open = 0.0, self.partitions
        try:
            async with asyncio.TaskGroup() as calls:
                while still_open := [one for one in still_open if not one.ended]:
                    self._changed.clear()
                    for partition in self._next_to_finish(still_open):
                        self._busy.add(partition)
                        calls.create_task(self._store(partition, self._finish, self._finishing))
                    if time.monotonic() - refreshed_at > 1:
                        refreshed_at = time.monotonic()
                        for partition in filter(self._is_due, still_open):
                            self._busy.add(partition)
                            calls.create_task(self._store(partition, self._refresh, self._refreshing))
                    await wait_at_most(self._changed, 1)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _next_to_finish(self, still_open: list[PartitionAccount]) -> list[PartitionAccount]:
        ready, is_in_order, now = [], True, time.monotonic()
        for partition in still_open:
            is_in_order &= not partition.pending
            if (
                not partition.pending
                and all(one.ended for one in self._heirs_of(partition))
                and (is_in_order or now - self._ready_since[partition] > _KEEP_ORDER_SECONDS)
            ):
                ready.append(partition)
        return [one for one in (ready if len(ready) > _MOST_IN_TURN else ready[:1]) if one not in self._busy]

    def _heirs_of(self, partition: PartitionAccount) -> list[PartitionAccount]:
        """Those that its rows move to."""
        return [self._by_folder[one] for one in partition.work.plan.moved_to if one in self._by_folder]

    def _is_due(self, partition: PartitionAccount) -> bool:
        stored_at, stored = self._stored[partition]
        age = time.monotonic() - stored_at
        if partition in self._busy or age < _REFRESH_SECONDS:
            return False
        return age > _HEARTBEAT_SECONDS or stored != partition.progress()

    async def abandon(self, status: Literal["failed", "stopped"], cause: Cause) -> None:
        """The job is ending early: say so in every partition that is still open."""
        quarantined = self.router.quarantined() if status == "failed" else {}

        def give_up(partition: PartitionAccount, progress: Progress) -> None:
            assert partition.work.claim
            self._record_failures(partition)
            for one in partition.pending.values():
                if one in quarantined:
                    partition.work.claim.record_failure(one.shard.planned, cause, quarantined[one])
            partition.work.claim.give_up(status, progress, cause)
            partition.ended = status

        self._refreshing.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(
            self._finishing.shutdown, cancel_futures=True
        )  # what is nearly complete stays so
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
            await asyncio.gather(
                *(self._store(one, give_up, pool) for one in self.partitions if not one.ended)
            )

    async def _store(
        self,
        partition: PartitionAccount,
        action: Callable[[PartitionAccount, Progress], None],
        threads: ThreadPoolExecutor,
    ) -> None:
        progress, stored = partition.progress(), None
        try:
            await asyncio.wrap_future(threads.submit(action, partition, progress))
            stored = progress
        except SupersededError as error:
            log.warning("%s", error)
            partition.mark_superseded()
        except StorageError as error:
            log.warning("%s", error)
            if action == self._finish:
                partition.ended, partition.error = "failed", error
        self._stored[partition] = time.monotonic(), stored
        self._busy.discard(partition)
        if not partition.pending:
            self._changed.set()

    def _record_failures(self, partition: PartitionAccount) -> None:
        assert partition.work.claim
        while partition.unrecorded_failures:
            shard = partition.unrecorded_failures[0].shard.planned
            partition.work.claim.record_failure(shard, partition.failures[shard.number])
            partition.unrecorded_failures.pop(0)
        if partition.lost_a_worker:
            partition.work.claim.note_interruption()

    def _refresh(self, partition: PartitionAccount, progress: Progress) -> None:
        assert partition.work.claim
        self._record_failures(partition)
        partition.work.claim.update(progress=progress)

    def _finish(self, partition: PartitionAccount, progress: Progress) -> None:
        work, claim = partition.work, partition.work.claim
        assert claim
        self._record_failures(partition)
        error = partition.verdict()
        awaited = [one for one in self._heirs_of(partition) if one.ended != "complete"]
        if not all(one.unpublished and claim.plan.spec.is_gated for one in awaited):
            error = RayLLMError(
                f"{claim.layout.folder} keeps its rows until their new partition is complete."
            )
        if not error and claim.plan.spec.is_gated:
            files, where = (
                PartitionFiles(claim.layout, claim.plan, work.done),
                work.name or claim.layout.folder,
            )
            work.review = review = review_files(claim, files, work.baselines)
            claim.update(review=review, earlier_review=None)
            warn_of_results(review, where)
            if error := refusal_of(review, where):
                partition.unpublished = files
            elif awaited or needs_an_approval(claim, files):
                claim.hold(progress)
                partition.ended, partition.unpublished = "held", files
                return log.info("%s is held back, with the id %s: %d rows.", where, review.id, partition.rows)
        if not error:
            error = self._completion.prepare(claim, claim.swap_in_staged_files() or partition.work.done)
        if error:
            claim.give_up("failed", progress, Cause(str(error), error.code))
            # A retry of named shards has done its part if those succeeded.
            left_out = partition.work.left_out
            is_ours = not left_out or any(number not in left_out for number in partition.failures)
            partition.ended, partition.error = "failed", error if is_ours else None
            return
        keep_chunks = not claim.plan.spec.checkpoint_config.cleanup_checkpoint
        claim.complete(progress, keep_chunks)
        partition.ended = "tried" if progress.is_a_trial else "complete"
        log.info(
            "%s is %s: %d rows.", partition.work.name or claim.layout.folder, partition.ended, partition.rows
        )
