"""Says which paid answers are about to leave the output, and refuses to delete those that the user keeps."""

import logging

from airflow_provider_rayllm.checkpoint.answer_store import AnswerStore
from airflow_provider_rayllm.checkpoint.answers import totals_of
from airflow_provider_rayllm.checkpoint.documents import Totals
from airflow_provider_rayllm.checkpoint.output_state import take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import StaleOutputError
from airflow_provider_rayllm.io.storage.paths import name_of
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.decide import Decision, listed
from airflow_provider_rayllm.spec.job import Job

log = logging.getLogger(__name__)


def protect_kept_answers(decision: Decision) -> None:
    """For ``missing_input="keep"``. Without its input, a file's rows cannot be written again."""
    folder, old = decision.layout.folder, decision.found.plan
    if decision.new and (
        gone := [file for file in decision.kept if file.shards and file.path in decision.gone]
    ):
        log.warning(
            "%s keeps the answers to %d file(s) that are gone, and gets new ones. If those hold the same "
            "rows, as after a compaction, the rows are in the output twice.",
            folder,
            len(gone),
        )
    if decision.kept or old is None or old.selection.is_a_trial:
        return
    present = {*(file.name for file in decision.partition.files), *decision.partition.replaced}
    missing = [file for file in old.files if file.name not in present]
    if decision.answers_still_hold:  # the others have moved
        missing = [file for file in missing if file.path in decision.gone]
    done = decision.survey.done
    if lost := [file.path for file in missing if any(shard.key in done for shard in file.shards)]:
        raise StaleOutputError(
            f"{folder} would have to be written anew, but {lost[0]} is gone and missing_input='keep' "
            f"protects its answers. What differs:\n{listed(decision.reasons)}",
            code="kept_answers_at_risk",
        )


def protect_files_without_a_plan(storage: Store, job: Job, decision: Decision, plan: Plan) -> None:
    """Nothing tells which requests they answer, so their answers cannot be set aside."""
    layout = decision.layout
    if decision.found.plan or not decision.found.has_parts:
        return
    inventory = take_inventory(storage, layout, plan)
    ours = {plan.empty_part, *map(plan.part_name, inventory.damaged)}
    if not (unknown := [file for file in inventory.stale_parts if name_of(file.path) not in ours]):
        return
    text = f"{len(unknown)} output file(s) in {layout.folder} have lost their plan"
    is_allowed = job.sink.overwrite or not job.sink.checkpoint_config.resume_from_checkpoint
    if job.source.missing_input == "keep" or not is_allowed:
        raise StaleOutputError(
            f"{text}, and may hold answers that this run would not give again. Restore "
            f"{layout.checkpoints}, or choose another output_path. To replace them, set overwrite=True, "
            "without missing_input='keep'."
        )
    log.warning("%s. They are deleted once their replacement is complete.", text)


def announce_deletions(storage: Store, decision: Decision, reused: int) -> None:
    layout, old = decision.layout, decision.found.plan
    if not (decision.replaces and old):
        return
    done, store = take_inventory(storage, layout, old).done, AnswerStore(storage, layout, old)
    totals = list[Totals]()
    for shard in (shard for file in decision.replaced_files() for shard in file.shards):
        marker, stored = done.get(shard.number), store.of(shard)
        for number, step in enumerate(store.steps):
            totals.append(marker.totals.of(step.name) if marker else totals_of(stored.answers(number)))
    spare = sum(map(len, store.chunks.each(old.spare))) if old.spare else 0
    paid = sum(one.rows - one.failed - one.skipped - one.by_proxy for one in totals)
    if (going := paid + spare - reused) > 0:
        log.warning(
            "%s: %d stored answer(s) leave the output, and %d are reused, because:\n%s",
            layout.folder,
            going,
            reused,
            listed(decision.reasons).rstrip(),
        )
