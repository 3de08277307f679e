"""The driver's account of each shard and partition of the file job."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Literal

from airflow_provider_rayllm.checkpoint.answers import count_cut_off_unasked
from airflow_provider_rayllm.checkpoint.documents import Marker, Progress, Totals
from airflow_provider_rayllm.checkpoint.fence import SupersededError
from airflow_provider_rayllm.checkpoint.files import PartitionFiles
from airflow_provider_rayllm.checkpoint.layout import shard_name
from airflow_provider_rayllm.checkpoint.plan import allowed_failures
from airflow_provider_rayllm.errors import Cause, RayLLMError
from airflow_provider_rayllm.planner.file_shard import FileShard, shards_of
from airflow_provider_rayllm.planner.work import PartitionWork
from airflow_provider_rayllm.runtime.messages import ShardFailure

log = logging.getLogger(__name__)

_LISTED_CHARACTERS = 1700  # an error is cut at 2,000


class TooManyFailedRowsError(RayLLMError):
    retryable = False
    code = "too_many_failed_rows"


class ShardAccount:
    def __init__(self, partition: PartitionAccount, shard: FileShard) -> None:
        self.partition, self.shard, self._number = partition, shard, shard.planned.number
        self.name, self.rows = shard_name(partition.work.name, self._number), shard.planned.rows
        self.totals = partition.work.saved.get(self._number, Totals())
        """What its chunks hold."""
        self.quarantined = partition.work.quarantined.get(self._number, [])
        self.is_taken_over = bool(partition.work.claim and partition.work.claim.has_a_rival)

    def mark_running(self) -> None:
        self.partition.running.add(self._number)

    def mark_interrupted(self) -> None:
        self.partition.lost_a_worker = True

    def note_saved(self, columns: Mapping[str, Totals]) -> None:
        """What the chunks of these columns now hold."""
        totals = self.shard.plan.totals(
            {name: self.totals.of(name) for name in self.shard.plan.columns} | dict(columns)
        )
        self.partition.totals = self.partition.totals - self.totals + totals
        self.totals = totals

    def note_still_saved(self, columns: Mapping[str, Totals]) -> None:
        """Answers that were made from others than the present ones no longer count as resumed."""
        before = self.totals
        self.note_saved(columns)
        self.partition.resumed = self.partition.resumed - before + self.totals

    def mark_published(self, result: Marker) -> None:
        partition = self.partition
        partition.totals = partition.totals - self.totals + result.totals
        partition.work.done[self._number] = result
        partition.rows_published += result.totals.rows
        for cause, count in result.not_redone.items():
            log.warning(
                "%d row(s) of %s stay cut off, since redoing them failed: %s", count, self.name, cause
            )
        partition.remove(self._number)

    def mark_failed(self, failure: ShardFailure) -> None:
        if failure.kind == "superseded":
            return self.partition.mark_superseded()
        log.error("Shard %s failed: %s", self.name, failure.cause)
        self.partition.failures[self._number] = Cause(failure.cause, failure.code)
        self.partition.unrecorded_failures.append(self)
        self.partition.remove(self._number)


class PartitionAccount:
    def __init__(self, work: PartitionWork, on_change: Callable[[PartitionAccount], None]) -> None:
        """``on_change`` is called once no shard is to be worked on any more."""
        self.work, self._on_change, plan = work, on_change, work.plan
        self.planned = plan.progress_at_the_start()
        self.rows, self.shards = self.planned.rows_total, self.planned.shards_total
        self.rows_published = sum(marker.totals.rows for marker in work.done.values())
        self.totals = Totals.sum([*(marker.totals for marker in work.done.values()), *work.saved.values()])
        self.resumed, self.reused_later = self.totals, Counter[str]()
        self.failures = {number: cause for number, cause in work.left_out.items() if cause}
        self.unrecorded_failures: list[ShardAccount] = []
        self.pending: dict[int, ShardAccount] = {}
        self.running: set[int] = set()
        self.lost_a_worker = False
        self.unpublished: PartitionFiles | None = None
        """Its files, if a check or ``publish=False`` holds them back."""
        self.error: RayLLMError | None = None
        self.ended: Literal["complete", "tried", "held", "failed", "stopped", "superseded"] | None = None
        if work.claim is None:
            self.ended = "complete"
            return
        for shard in shards_of(
            plan, work.claim.layout, plan.files, work.claim.fence.attempt, work.claim.is_staging
        ):
            if shard.planned.number not in work.done and shard.planned.number not in work.left_out:
                self.pending[shard.planned.number] = ShardAccount(self, shard)

    def remove(self, number: int) -> None:
        del self.pending[number]
        self.running.discard(number)
        if not self.pending:
            self._on_change(self)

    def mark_superseded(self) -> None:
        assert self.work.claim
        self.ended, self.error = "superseded", SupersededError(self.work.claim.layout.folder)
        self._on_change(self)

    def progress(self) -> Progress:
        return self.planned.model_copy(
            update={
                "rows_published": self.rows_published,
                "shards_done": len(self.work.done),
                "shards_failed": len(self.failures),
                "totals": self.totals,
                "running_shards": sorted(self.running),
                "proxy_checks": dict(self.work.proxy_checks),
            }
        )

    def verdict(self) -> RayLLMError | None:
        """Why the partition gets no ``_SUCCESS``, once none of its shards is pending."""
        where = f" in {self.work.name}" if self.work.name else ""
        if unfinished := self.shards - len(self.work.done):
            causes = Counter(self.failures.values()).most_common(1)
            cause = causes[0][0] if causes else Cause("")
            text = f"{unfinished} of {self.shards} shards failed{where}. {cause.text}"
            return RayLLMError(text, code=cause.code or "shards_failed")
        plan = self.work.plan
        allowed = max(allowed_failures(plan.spec.max_failed_rows, self.rows), plan.accepted_failures)
        if self.totals.failed > allowed:
            return TooManyFailedRowsError(
                f"{self.totals.failed} of {self.rows} rows{where} failed, and max_failed_rows allows "
                f"{allowed}:{self.totals.list_errors(_LISTED_CHARACTERS)}",
                code="answers_cut_off"
                if self.totals.failed - count_cut_off_unasked(self.totals) <= allowed
                else None,
            )
        return None
