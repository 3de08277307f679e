"""All that is read of a partition before anything is decided for it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from airflow_provider_rayllm.checkpoint.answer_store import AnswerStore
from airflow_provider_rayllm.checkpoint.layout import STAGED, Layout
from airflow_provider_rayllm.checkpoint.output_state import (
    OutputState,
    published_plan,
    read_output_state,
    take_inventory,
)
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.io.sources.contract import InputPartition
from airflow_provider_rayllm.io.storage.paths import join, normalize
from airflow_provider_rayllm.io.storage.store import FileInfo, Store
from airflow_provider_rayllm.spec.job import Job


@dataclass(frozen=True)
class Survey:
    partition: InputPartition
    found: OutputState
    published: Plan | None = None
    """That of the files which an unfinished plan is to replace."""
    has_answers: bool = False
    contents: dict[str, str] = field(default_factory=dict)
    """The fingerprints of the input files that were touched since they were planned, by their names."""
    done: Collection[str] = ()
    """The keys of the published shards, if ``missing_input`` may keep them."""


def survey(
    storage: Store, job: Job, partition: InputPartition, fingerprint: Callable[[FileInfo], str]
) -> Survey:
    layout = Layout(join(normalize(job.sink.output_path), partition.name))
    found = read_output_state(storage, layout)
    published, present = published_plan(storage, found), {file.name: file.info for file in partition.files}
    plans = [plan for plan in (found.plan, published) if plan]
    files = [file for plan in plans for file in plan.files]
    touched = {one.name for one in files if one.name in present and present[one.name].version != one.version}
    done = set()
    if job.source.missing_input == "keep" and any(file.name not in present for file in files):
        done = {
            marker.key for plan in plans for marker in take_inventory(storage, layout, plan).done.values()
        }
    contents = {name: fingerprint(present[name]) for name in touched}
    return Survey(partition, found, published, _has_answers(storage, found), contents, done)


def _has_answers(storage: Store, found: OutputState) -> bool:
    if found.plan is None:
        return found.has_parts or bool(found.fingerprint and storage.list_tree(found.layout.chunks(None)))
    if found.plan.empty_part and found.claims_to_be_complete:
        return False
    return bool(
        found.has_parts
        or AnswerStore(storage, found.layout, found.plan).chunks.paths()
        or storage.list_folder(join(found.layout.folder, STAGED.rstrip("/"))).files
    )
