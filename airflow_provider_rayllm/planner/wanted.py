"""How the settings of a run differ from those of stored answers: in the requests, or only in the layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.plan import Plan, SetAside
from airflow_provider_rayllm.planner.fingerprint import changed_adapters, differences, layout_settings
from airflow_provider_rayllm.planner.model import ResolvedModel
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.spec.template import Template, root_of

# What input_options does to a request is in the row's cells, and so in its key.
_LAYOUT = {"input_options", "output_column", "output_format", "output_schema", "typed_output"}


@dataclass(frozen=True)
class Wanted:
    settings: dict[str, Any]
    adapters: dict[str, str]
    """The fingerprints of what ``lora_config.root`` holds."""

    @classmethod
    def of(cls, job: Job, model: ResolvedModel) -> Self:
        return cls(model.settings | layout_settings(job), model.adapters_under_root)

    @property
    def fingerprint(self) -> str:
        return digest(self.settings)

    def other_requests(self, stored: Plan | SetAside) -> list[str]:
        """The changes under which no answer holds."""
        changes = differences(_part(stored.settings, is_layout=False), _part(self.settings, is_layout=False))
        return changes + changed_adapters(stored.adapters, self.adapters)

    def former_column(self, stored: SetAside, step: Step) -> str | None:
        """The ``input_column`` of ``stored``, if only that name differs and no prompt depends on it."""
        former = stored.settings.get("input_column")
        named = {root_of(name) for name in Template(step.prompt_template).names} - {"input"}
        named.update(step.model_copy(update={"input_column": ""}).needed_columns, ["input", "url"])
        if not former or step.row_function or named & {former, step.input_column}:
            return None
        as_before = Wanted(self.settings | {"input_column": former}, self.adapters)
        return None if as_before.other_requests(stored) else str(former)

    def other_layout(self, stored: Plan) -> list[str]:
        """The changes for which the files are written again, with the same answers."""
        return differences(_part(stored.settings, is_layout=True), _part(self.settings, is_layout=True))


def _part(settings: Mapping[str, Any], is_layout: bool) -> dict[str, Any]:
    return {name: one for name, one in settings.items() if (name.partition(".")[0] in _LAYOUT) == is_layout}
