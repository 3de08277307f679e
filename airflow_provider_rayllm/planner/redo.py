"""What a retry adds to a partition's planning: which shards it takes, and which of their rows it redoes."""

import logging
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.answer_store import AnswerStore
from airflow_provider_rayllm.checkpoint.answers import are_cut_off, worth_keeping
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.output_state import take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, Shard, allowed_failures
from airflow_provider_rayllm.checkpoint.table.commits import TableCommits
from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.baselines import BaselineReader
from airflow_provider_rayllm.planner.inputs import require_unchanged
from airflow_provider_rayllm.planner.shard_keys import pass_on_keys
from airflow_provider_rayllm.planner.work import NextPlan, PartitionWork
from airflow_provider_rayllm.spec.request import RetrySpec
from airflow_provider_rayllm.spec.stored import StoredJob
from airflow_provider_rayllm.spec.tables import OutputTable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Retry:
    spec: RetrySpec
    stored: StoredJob
    """The partition's settings, with the retry's overrides."""
    only: Collection[int] | None
    """The shards that it names. If the input has changed, they have other numbers, and all are taken."""
    follows_the_input: bool
    refuse_other_answers: Callable[[], None]
    open_table: Callable[[Store, OutputTable], TableCommits]
    baselines: BaselineReader

    def has_rows_to_redo(self, marker: Marker) -> bool:
        spec, totals = self.spec, marker.totals
        return bool((spec.retry_failed_rows and totals.failed) or (spec.truncated_rows and totals.truncated))

    def applied_to(self, storage: Store, draft: NextPlan | PartitionWork) -> NextPlan | PartitionWork:
        if isinstance(draft, PartitionWork) or draft.stays_complete:
            return draft
        plan = draft.plan.model_copy(deep=True)
        if "max_failed_rows" in self.spec.overrides:
            plan.accepted_failures = allowed_failures(plan.spec.max_failed_rows, plan.rows)
        draft = replace(draft, plan=plan)
        redoes = (self.spec.retry_failed_rows or self.spec.truncated_rows) and self._reopen(storage, draft)
        return replace(draft, replaces=draft.replaces or redoes)

    def _reopen(self, storage: Store, draft: NextPlan) -> bool:
        """Give each shard with rows to redo a new key, and save its other rows as a chunk under that key."""
        plan, layout, wanted, redone = draft.plan, draft.found.layout, self.spec.max_tokens or 0, 0
        store, done = AnswerStore(storage, layout, plan), take_inventory(storage, layout, plan).done
        for file, shard in plan.shards():
            marker = done.get(shard.number)
            is_named = draft.only is None or shard.number in draft.only
            if not is_named or (marker and not self.has_rows_to_redo(marker)):
                continue
            old, limit = store.of(shard.model_copy(), marker), shard.max_tokens or 0
            is_limit_in_doubt = bool(limit and (marker is None or marker.not_redone))
            saved = [old.answers(step) for step in range(len(store.steps))]
            parts = [self._sorted_out(one, limit, is_limit_in_doubt, bool(plan.columns)) for one in saved]
            going = sum(map(len, saved)) - sum(len(staying) for staying, _ in parts)
            if going and _can_be_written_again(storage, plan, file, shard):
                shard.key, shard.is_mostly_reused, redone = uuid.uuid4().hex, False, redone + going
                shard.max_tokens = max(wanted, 0 if is_limit_in_doubt else limit) or None
                for step, (staying, cut_off) in enumerate(parts):
                    pass_on_keys(old, step, shard, pa.concat_tables([staying, cut_off]))
                    old.write(step, staying, key=shard.key_of(step))
                    if cut_off.num_rows:
                        old.write(step, cut_off, key=shard.cut_off_key(step))
        if redone:
            log.info("%s: %d row(s) are answered again, in place of what they have.", layout.folder, redone)
        return bool(redone)

    def _sorted_out(
        self, saved: pa.Table, limit: int, is_limit_in_doubt: bool, has_own_limit: bool
    ) -> tuple[pa.Table, pa.Table]:
        """The answers that stay, and the cut-off ones that are redone. ``limit`` is an earlier retry's."""
        # The same limit would cut those off again that `worth_keeping` keeps.
        staying = worth_keeping(saved) if self.spec.retry_failed_rows else saved
        wanted = self.spec.max_tokens or 0
        if not (wanted and (wanted > limit or is_limit_in_doubt)):
            return staying, staying[:0]
        is_cut = are_cut_off(staying)
        if wanted <= limit or has_own_limit:  # as much may have been allowed already
            tokens = staying[f"{saved.column_names[0]}_generated_tokens"]
            is_cut = pc.and_(is_cut, pc.less(tokens, wanted).fill_null(True))
        return staying.filter(pc.invert(is_cut)), worth_keeping(staying.filter(is_cut))


def _can_be_written_again(storage: Store, plan: Plan, file: PlannedFile, shard: Shard) -> bool:
    try:
        require_unchanged(storage, file)
    except InputError:
        if plan.spec.missing_input != "keep" or storage.stat(file.path):
            raise
        log.warning("%s stays as it is, since its input %s is gone.", plan.part_name(shard), file.path)
        return False
    return True
