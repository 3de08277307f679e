"""The outputs that ``reuse_from`` names."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import published_plan, read_output_state
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import ConfigError, StaleOutputError
from airflow_provider_rayllm.io.storage.paths import join, normalize
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.sink import SinkSettings
from airflow_provider_rayllm.status.partitions import checkpointed_folders

log = logging.getLogger(__name__)


class Output(NamedTuple):
    layout: Layout
    plan: Plan
    unfinished: Plan | None
    """A replacement with the same settings, which may have answered more rows."""


def earlier_outputs(
    storage: Store, sink: SinkSettings, own: set[Layout], changes: Callable[[Plan], list[str]]
) -> tuple[list[Output], str]:
    """The partitions under ``reuse_from`` that have this job's settings, and a mark for how far they are."""
    usable: dict[Layout, Plan] = {}
    unfinished: dict[Layout, Plan] = {}
    complete = set[Layout]()
    for path in map(normalize, sink.reuse_paths):
        layouts = [Layout(join(path, name)) for name in checkpointed_folders(storage, path)]
        if not layouts and (storage.stat(path) or storage.list_folder(path).files):
            raise ConfigError(
                f"reuse_from: no job has written {path}. Give the output_path of an earlier job."
            )
        states = map_calls(
            lambda one: read_output_state(storage, one), [one for one in layouts if one not in own]
        )
        plans = {state.layout: state.plan for state in states if state.plan}
        for state in states:  # a replacement that has failed leaves the answers as they were
            if state.plan and state.state and state.state.review and not changes(state.plan):
                complete.add(state.layout)  # all of it is answered, even if it is held back
            elif (published := published_plan(storage, state)) and not changes(published):
                plans[state.layout] = published
                if state.plan and not changes(state.plan):
                    unfinished[state.layout] = state.plan
        other = {layout: found for layout, plan in plans.items() if (found := changes(plan))}
        if not plans:
            log.info("reuse_from: there is no earlier output at %s yet.", path)
        for layout, found in list(other.items())[:1]:
            text = (
                f"reuse_from: the answers in {layout.folder} have other settings, and do not count. "
                "What differs:\n" + "".join(f"  {change}\n" for change in found)
            )
            if len(other) == len(plans) and not sink.overwrite:
                raise StaleOutputError(f"{text}To pay for new answers, set overwrite=True or drop that path.")
            log.warning("%sThat holds for %d of its %d partition(s).", text, len(other), len(plans))
        usable |= {layout: plan for layout, plan in plans.items() if layout not in other}
        complete |= {state.layout for state in states if state.claims_to_be_complete}
    outputs = [Output(layout, plan, unfinished.get(layout)) for layout, plan in usable.items()]
    return outputs, digest(sorted((one.folder, one in complete) for one in usable))
