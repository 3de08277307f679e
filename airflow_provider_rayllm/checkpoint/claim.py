"""One attempt's hold on a partition, from the claim to ``_SUCCESS``."""

import io
import logging
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import pyarrow.parquet as pq

from airflow_provider_rayllm.checkpoint.answer_store import AnswerStore
from airflow_provider_rayllm.checkpoint.chunks import key_of
from airflow_provider_rayllm.checkpoint.documents import Failure, Marker, Progress, State, Success
from airflow_provider_rayllm.checkpoint.fence import (
    TRIES,
    CompletedMeanwhileError,
    Fence,
    SupersededError,
    keeps_changing,
)
from airflow_provider_rayllm.checkpoint.layout import shard_name
from airflow_provider_rayllm.checkpoint.output_state import Inventory, OutputState, take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, Shard
from airflow_provider_rayllm.checkpoint.replacement import (
    delete_staged_files,
    delete_stale_files,
    replace_files,
)
from airflow_provider_rayllm.checkpoint.review import Review
from airflow_provider_rayllm.errors import Cause
from airflow_provider_rayllm.io.storage.local import TEMPORARY_PREFIX
from airflow_provider_rayllm.io.storage.paths import join, name_of
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import ABSENT, Store, WriteConflictError

log = logging.getLogger(__name__)

_TRIAL_ENDED = "This is a finished trial. Run the job without limit and sample to answer the other rows."


class Claim:
    def __init__(self, storage: Store, found: OutputState, plan: Plan, replaces: bool) -> None:
        self.plan, self.store, self.layout = plan, AnswerStore(storage, found.layout, plan), found.layout
        self.fence = Fence(storage, found.layout, uuid.uuid4().hex)
        self._storage, self._found, self._lock = storage, found, threading.Lock()
        # A run that drops its checks stages too, so that it leaves the published files as they are.
        self.is_gated = plan.spec.is_gated or bool(found.plan and found.plan.spec.is_gated)
        self.earlier_review = found.state.review or found.state.earlier_review if found.state else None
        self._state = State(
            epoch=1,
            attempt=self.fence.attempt,
            status="running",
            plan=self.fence.attempt,
            fingerprint=plan.fingerprint,
            progress=plan.progress_at_the_start(),
            is_gated=self.is_gated,
            earlier_review=self.earlier_review if self.is_gated else None,
            stale_files=replaces
            or self.is_gated
            or (found.has_parts and not (found.state and found.plan and found.plan.rows)),
        )

    @property
    def has_a_rival(self) -> bool:
        return self._state.interrupted

    @property
    def is_staging(self) -> bool:
        return self._state.stale_files

    def amend(self) -> None:
        """Give a complete partition this plan, which has the same shards. It keeps ``_SUCCESS`` meanwhile."""
        assert self._found.state
        self._state.stale_files = False
        self._state.review, self._state.earlier_review = self._found.state.review, None
        self._storage.write(self.layout.plan(self.fence.attempt), self.plan.sealed())
        self._swap_in_the_state()
        self._storage.delete(self.layout.plan(self._found.state.plan))
        self.complete(self._found.state.progress, keep_chunks=True)

    def take(self) -> Inventory:
        """Take the partition from any earlier attempt, and make it ready for this plan."""
        self._storage.write(self.layout.plan(self.fence.attempt), self.plan.sealed())
        was_free = self._swap_in_the_state() == ABSENT
        # Nobody publishes without a claim, so a folder that was empty and never claimed is empty still.
        return Inventory() if was_free and self._found.is_untouched else self._prepare()

    def take_to_publish(self, review: Review) -> None:
        """The claim itself holds the review and its reasons, so that they outlive a kill."""
        assert self._found.state
        self._state.progress = self._found.state.progress
        self._state.review, self._state.earlier_review = review, None
        self.take()

    def _swap_in_the_state(self) -> str:
        """The version that it replaced."""
        found = self._found
        for _ in range(TRIES):
            before, version = self._read_state()
            if before and before.attempt != (found.state and found.state.attempt):
                self._storage.delete(self.layout.plan(self.fence.attempt))
                raise SupersededError(self.layout.folder)  # our plan was made from an outdated survey
            if before and found.state and before.status == "complete" != found.state.status:
                self._storage.delete(self.layout.plan(self.fence.attempt))
                raise CompletedMeanwhileError(self.layout.folder)
            if before:
                self._state.epoch = before.epoch + 1
                self._state.stale_files |= before.stale_files
                if self._state.stale_files:
                    self._state.published = before.published if before.stale_files else before.plan
                self._state.interrupted = before.interrupted or before.status == "running"
            self._state.updated_at = time.time()
            with suppress(WriteConflictError):
                self._storage.write(self.layout.state, self._state.sealed(), version)
                return version
        raise keeps_changing(self.layout.state)

    def _read_state(self) -> tuple[State | None, str]:
        data, version = self._storage.read(self.layout.state) or (b"", ABSENT)
        return State.unsealed(data, self.layout.state), version

    def update(self, **changes: Any) -> None:
        with self._lock:
            for _ in range(TRIES):
                stored, version = self._read_state()
                if stored and stored.attempt != self.fence.attempt:
                    raise SupersededError(self.layout.folder)
                if stored is None:
                    self.fence.check()
                state = self._state.model_copy(update={**changes, "updated_at": time.time()})
                with suppress(WriteConflictError):
                    self._storage.write(self.layout.state, state.sealed(), version)
                    self._state = state
                    return
            raise keeps_changing(self.layout.state)

    def _prepare(self) -> Inventory:
        """Leave replaced files as they are, with their ``_SUCCESS``, unless none is worth keeping."""
        inventory = take_inventory(self._storage, self.layout, self.plan)
        stages = self.is_gated or (self._state.stale_files and self._has_files_to_keep(inventory))
        staged_markers = (self.layout.marker(shard.number, is_staged=True) for shard in inventory.damaged)
        if not stages or any(path not in inventory.marker_files for path in staged_markers):
            self._withdraw_success()
        for shard in inventory.damaged:
            log.warning("%s is missing or damaged, and is redone.", self._describe(shard))
        if not stages:
            self.fence.delete(inventory.parts.get(self.plan.part_name(shard)) for shard in inventory.damaged)
        if self._state.stale_files and not stages:
            delete_stale_files(self.fence, inventory)
            delete_staged_files(self.fence, inventory)
            self._drop_the_published_plan(stale_files=False)
        if self._found.state and self._found.state.plan != self._state.published:
            self._storage.delete(self.layout.plan(self._found.state.plan))
        return inventory

    def _drop_the_published_plan(self, **changes: Any) -> None:
        name = self._state.published
        self.update(published=None, **changes)
        if name:
            self._storage.delete(self.layout.plan(name))

    def _has_files_to_keep(self, inventory: Inventory) -> bool:
        old, state = self._found.plan, self._found.state
        # A trial's are not, or the full run could publish nothing until its end.
        holds_answers = (
            old is None or (old.rows and not old.selection.is_a_trial) or (state and state.stale_files)
        )
        is_half_staged = any(marker.is_staged for marker in inventory.done.values())
        return bool(holds_answers and inventory.stale_parts) or is_half_staged

    def swap_in_staged_files(self) -> dict[int, Marker]:
        """Once every shard has its file. Returns the markers, if any changed."""
        if not self.is_staging:
            return {}
        if self.is_gated:
            self._date_the_replaced_answers()
        self._drop_the_published_plan()
        done = replace_files(self.fence, self.plan, heartbeat=self.update)
        self.update(stale_files=False)
        return done

    def _date_the_replaced_answers(self) -> None:
        """They were set aside when the new files were planned, and those may have waited for weeks."""
        name = self.plan.set_aside and self._state.published
        if old := name and Plan.load(self._storage, self.layout.plan(name)):
            for one in self.plan.set_aside:
                if old.has_the_settings_of(one) and one not in old.set_aside:
                    one.replaced_at = time.time()
            self.fence.write(self.layout.plan(self.fence.attempt), self.plan.sealed())

    def _describe(self, shard: Shard) -> str:
        return join(self.layout.folder, shard_name("", shard.number))

    def _withdraw_success(self) -> None:
        self.fence.delete([self._storage.stat(self.layout.success)])

    def note_interruption(self) -> None:
        """A worker was lost while it published, so it may yet write."""
        if not self._state.interrupted:
            self.update(interrupted=True)

    def record_failure(self, shard: Shard, cause: Cause, quarantined: Sequence[int] = ()) -> None:
        failure = Failure(
            key=shard.key,
            cause=cause.text,
            error_code=cause.code,
            failed_at=time.time(),
            suspects=list(quarantined),
        )
        self.fence.write(self.layout.failure(shard.number), failure.sealed())

    def release(self) -> None:
        with suppress(SupersededError):
            self.update(status="stopped")

    def give_up(self, status: Literal["failed", "stopped"], progress: Progress, cause: Cause) -> None:
        # Workers may have been cut off in the middle of a write.
        cut_off = self._state.interrupted or bool(progress.running_shards)
        progress = progress.model_copy(update={"running_shards": []})
        self.update(
            status=status, progress=progress, error=cause.text, error_code=cause.code, interrupted=cut_off
        )
        if not self.is_staging:
            self._withdraw_success()

    def hold(self, progress: Progress) -> None:
        """The files stay staged, until someone publishes them."""
        self.update(status="held", progress=progress)

    def complete(self, progress: Progress, keep_chunks: bool) -> None:
        self.swap_in_staged_files()
        self._clear_leftovers(keep_chunks)
        if progress.is_a_trial:
            return self.update(status="stopped", progress=progress, error=_TRIAL_ENDED)
        self.update(status="complete", progress=progress)
        success = Success(attempt=self.fence.attempt, fingerprint=self.plan.fingerprint, rows=self.plan.rows)
        try:  # it was withdrawn, and the update has just checked the owner
            version = self._storage.write(self.layout.success, success.sealed(), ABSENT)
        except WriteConflictError:
            version = self.fence.write(self.layout.success, success.sealed())
        try:
            self.fence.check()
        except SupersededError:
            with suppress(WriteConflictError):
                self._storage.delete(self.layout.success, version)
            raise

    def _clear_leftovers(self, keep_chunks: bool) -> None:
        wanted = {
            *(self.plan.step_keys() if keep_chunks else ()),
            self.plan.spare if self._state.progress.is_a_trial else None,
        }
        chunks = [path for path in self.store.chunks.paths() if key_of(path) not in wanted]
        is_first_writer = self._found.is_untouched and not self._state.interrupted
        files = [] if is_first_writer else self._storage.list_folder(self.layout.folder).files
        leftovers = [file.path for file in files if name_of(file.path).startswith(TEMPORARY_PREFIX)]
        if not self._found.is_untouched:
            leftovers += self.store.unused_keys_files() + self._unused_bundles()
        expired = [] if self._found.is_untouched else self._expired(self.store.replaced.paths())
        if chunks or leftovers or expired:
            self.fence.check()
        self.store.chunks.drop(chunks)
        self.store.replaced.drop(expired)
        map_calls(self._storage.delete, leftovers)
        if self._state.interrupted and self.plan.retired:
            self._block_retired_names()

    def _unused_bundles(self) -> list[str]:
        plans = filter(None, (self.plan, self._found.plan))
        if self.plan.files and not any(file.is_a_bundle for plan in plans for file in plan.files):
            return []
        used = {file.name for file in self.plan.files}
        paths = (file.path for file in self._storage.list_folder(self.layout.bundles).files)
        return [path for path in paths if name_of(path) not in used]

    def _expired(self, paths: list[str]) -> list[str]:
        days = self.plan.spec.keep_replaced_days
        is_a_trial = self._state.progress.is_a_trial  # the full run may ask for them
        kept = (one for one in self.plan.set_aside if not one.lent_to)  # all claims are made by now
        wanted = {one.key for one in kept if is_a_trial or not one.has_expired(days)}
        return [path for path in paths if key_of(path) not in wanted]

    def _block_retired_names(self) -> None:
        # An attempt that wakes up may still create a file whose name is free. An empty file takes the name.
        example = next((name for name in self.plan.part_names() if name.endswith(".parquet")), None)
        empty = io.BytesIO()
        if example:
            with self._storage.open(join(self.layout.folder, example)) as file:
                pq.write_table(pq.read_schema(file).empty_table(), empty)
        extensions = {".parquet"} if example else {".jsonl"}
        for name in self.plan.retired:
            path = join(self.layout.folder, name)
            if name[name.rindex(".") :] in extensions:
                self.fence.write(path, empty.getvalue())
            else:  # a file of another format would break readers of the folder
                self.fence.delete([self._storage.stat(path)])
