"""How the settings of a run differ from those of stored answers: in the requests, or only in the layout."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.plan import COLUMNS, Plan, SetAside
from airflow_provider_rayllm.planner.fingerprint import (
    changed_adapters,
    differences,
    layout_settings,
    settings_to_store,
)
from airflow_provider_rayllm.planner.model import ResolvedModel
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.spec.template import Template, root_of

# What input_options does to a request is in the row's cells, and so in its key.
# A proxy changes no request, and its own labels are never reused.
_LAYOUT = {
    "input_options",
    "output_column",
    "output_format",
    "output_schema",
    "typed_output",
    "when",
    "proxy",
}


@dataclass(frozen=True)
class Wanted:
    settings: dict[str, Any]
    """A job with ``output_columns`` has a list under that name, with the settings of each."""
    adapters: dict[str, str]
    """The fingerprints of what ``lora_config.root`` holds, each after its column's name if it has one."""
    vector_sizes: dict[str, int] = field(default_factory=dict)
    """For an output table: of each embedding whose model tells it."""

    @classmethod
    def of(cls, job: Job, models: Sequence[ResolvedModel]) -> Self:
        asked = models if job.sink.output_table else ()
        sizes = {one.step.output_column: size for one in asked if (size := one.vector_size())}
        if not job.has_columns:
            return cls(models[0].settings | layout_settings(job), models[0].adapters_under_root, sizes)
        adapters = {
            f"{model.step.output_column}/{name}": content
            for model in models
            for name, content in model.adapters_under_root.items()
        }
        return cls({COLUMNS: [model.settings for model in models]} | layout_settings(job), adapters, sizes)

    @property
    def fingerprint(self) -> str:
        return digest(self.settings)

    @property
    def name(self) -> str:
        """Of a step."""
        return str(self.settings.get("output_column", "response"))

    @property
    def column_names(self) -> list[str] | None:
        return [step.name for step in steps_of(self)] if COLUMNS in self.settings else None

    def steps_that_hold(self, stored: Stored) -> dict[int, int]:
        """For each stored step whose answers hold, the step that asks the same, and best one of its name."""
        pairs = itertools.product(enumerate(steps_of(stored)), enumerate(steps_of(self)))
        found: dict[int, int] = {}
        for (old, theirs), (new, ours) in sorted(pairs, key=lambda pair: pair[0][1].name != pair[1][1].name):
            if old not in found and new not in found.values() and not ours._changes_from(theirs):
                found[old] = new
        return found

    def other_requests(self, stored: Stored) -> list[str]:
        """The changes that put other requests in the place of stored ones, unlike a column more or less."""
        holding = self.steps_that_hold(stored)
        lost = {one.name: one for at, one in enumerate(steps_of(stored)) if at not in holding}
        new = {one.name: one for at, one in enumerate(steps_of(self)) if at not in holding.values()}
        if not (lost and new):
            return []
        if COLUMNS not in self.settings and COLUMNS not in stored.settings:
            return self._changes_from(stored)
        changed = [name for name in new if name in lost]
        return [
            *(f"{name}: {change}" for name in changed for change in new[name]._changes_from(lost[name])),
            *(f"the column {name} is no longer asked for" for name in lost if name not in new),
            *(f"the column {name} is new" for name in new if name not in lost),
        ]

    def why_no_answer_holds(self, stored: Stored) -> list[str]:
        return [] if self.steps_that_hold(stored) else self.other_requests(stored)

    def _changes_from(self, stored: Stored) -> list[str]:
        changes = differences(_part(stored.settings, is_layout=False), _part(self.settings, is_layout=False))
        return changes + changed_adapters(stored.adapters, self.adapters)

    def former_column(self, stored: Stored, step: Step) -> str | None:
        """Of a step: the ``input_column`` of ``stored``, if only that differs and no prompt depends on it."""
        former = stored.settings.get("input_column")
        named = {root_of(name) for name in Template(step.prompt_template).names} - {"input"}
        named.update(step.model_copy(update={"input_column": ""}).needed_columns, ["input", "url"])
        if not former or step.row_function or named & {former, step.input_column}:
            return None
        as_before = Wanted(self.settings | {"input_column": former}, self.adapters)
        return None if as_before._changes_from(stored) else str(former)

    def other_layout(self, stored: Stored) -> list[str]:
        """The changes for which the files are written again, with the answers that hold."""
        changes = differences(_part(stored.settings, is_layout=True), _part(self.settings, is_layout=True))
        before, now = Wanted(stored.settings, stored.adapters).column_names, self.column_names
        if before != now:
            return [*changes, f"{COLUMNS}: was {before or 'the default'}, is now {now or 'the default'}"]
        for theirs, ours in zip(steps_of(stored), steps_of(self), strict=True) if now else ():
            changes += (
                f"{ours.name}: {one}" for one in ours.other_layout(theirs) + ours._changes_from(theirs)
            )
        return changes

    def settings_to_store(self, stored: Stored | None) -> dict[str, Any]:
        """They keep the fingerprint of ``stored`` exactly if they give the same output."""
        if COLUMNS not in self.settings:
            return settings_to_store(stored.settings if stored else None, self.settings)
        before = {step.name: step.settings for step in steps_of(stored)} if stored else {}
        steps = [settings_to_store(before.get(step.name), step.settings) for step in steps_of(self)]
        return self.settings | {COLUMNS: steps}


Stored = Plan | SetAside | Wanted


def steps_of(whole: Stored) -> list[Wanted]:
    """Each with the settings that it would have as a job of its own."""
    if COLUMNS not in whole.settings:
        return [Wanted(whole.settings, whole.adapters)]
    steps = [Wanted(settings, {}) for settings in whole.settings[COLUMNS]]
    for place, content in whole.adapters.items():
        column, _, adapter = place.partition("/")
        for step in (step for step in steps if step.name == column):
            step.adapters[adapter] = content
    return steps


def request_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return _part(settings, is_layout=False)


def _part(settings: Mapping[str, Any], is_layout: bool) -> dict[str, Any]:
    return {name: one for name, one in settings.items() if (name.partition(".")[0] in _LAYOUT) == is_layout}
