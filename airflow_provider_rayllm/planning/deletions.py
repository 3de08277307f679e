"""Says which paid answers are about to leave the output, and refuses to delete those that the user keeps."""

import logging

from airflow_provider_rayllm.checkpoint.answers import totals_of
from airflow_provider_rayllm.checkpoint.output_state import take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import StaleOutputError
from airflow_provider_rayllm.planning.diff import PlanDiff, listed
from airflow_provider_rayllm.planning.shard_job import jobs_of
from airflow_provider_rayllm.planning.stored_answers import saved_answers
from airflow_provider_rayllm.planning.work import chunks_of
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.storage.paths import name_of
from airflow_provider_rayllm.storage.store import Store

log = logging.getLogger(__name__)


def protect_kept_answers(storage: Store, diff: PlanDiff) -> None:
    """For ``missing_input="keep"``. Without its input, a file's rows cannot be written again."""
    folder, old = diff.found.layout.folder, diff.found.plan
    if diff.new and (gone := [file for file in diff.kept if file.shards and file.path in diff.gone]):
        log.warning(
            "%s keeps the answers to %d file(s) that are gone, and gets new ones. If those hold the same "
            "rows, as after a compaction, the rows are in the output twice.",
            folder,
            len(gone),
        )
    if diff.kept or old is None or old.selection.is_a_trial:
        return
    present = {file.name for file in diff.partition.files}
    missing = [file for file in old.files if file.name not in present]
    if diff.answers_still_hold:  # the others have moved
        missing = [file for file in missing if file.path in diff.gone]
    done = take_inventory(storage, diff.found.layout, old).done if missing else {}
    if lost := [file.path for file in missing if any(shard.number in done for shard in file.shards)]:
        raise StaleOutputError(
            f"{folder} would have to be written anew, but {lost[0]} is gone and missing_input='keep' "
            f"protects its answers. What differs:\n{listed(diff.reasons)}",
            code="kept_answers_at_risk",
        )


def protect_files_without_a_plan(storage: Store, spec: JobSpec, diff: PlanDiff, plan: Plan) -> None:
    """Nothing tells which requests they answer, so their answers cannot be set aside."""
    layout = diff.found.layout
    if diff.found.plan or not diff.found.has_parts:
        return
    inventory = take_inventory(storage, layout, plan)
    ours = {plan.empty_part, *map(plan.part_name, inventory.damaged)}
    if not (unknown := [file for file in inventory.stale_parts if name_of(file.path) not in ours]):
        return
    text = f"{len(unknown)} output file(s) in {layout.folder} have lost their plan"
    is_allowed = spec.overwrite or not spec.checkpoint_config.resume_from_checkpoint
    if spec.missing_input == "keep" or not is_allowed:
        raise StaleOutputError(
            f"{text}, and may hold answers that this run would not give again. Restore "
            f"{layout.checkpoints}, or choose another output_path. To replace them, set overwrite=True, "
            "without missing_input='keep'."
        )
    log.warning("%s. They are deleted once their replacement is complete.", text)


def announce_deletions(storage: Store, diff: PlanDiff, reused: int) -> None:
    layout, old = diff.found.layout, diff.found.plan
    if not (diff.replaces and old):
        return
    done = take_inventory(storage, layout, old).done
    totals = [
        done[job.shard.number].totals
        if job.shard.number in done
        else totals_of(saved_answers(storage, job, "", None))
        for job in jobs_of(old, layout, diff.replaced_files())
    ]
    spare = sum(map(len, chunks_of(storage, diff.found, old).each(old.spare))) if old.spare else 0
    if going := sum(one.rows - one.failed for one in totals) + spare - reused:
        log.warning(
            "%s: %d stored answer(s) leave the output, and %d are reused, because:\n%s",
            layout.folder,
            going,
            reused,
            listed(diff.reasons).rstrip(),
        )
