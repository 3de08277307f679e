"""``output_columns`` as an argument: Airflow renders of each column what it renders of the job."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from airflow_provider_rayllm.operators._arguments import AsWritten, templatable, with_templatable_numbers
from airflow_provider_rayllm.spec.engine import with_the_engine_unpacked
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.spec.step import Step

_RENDERED = ("model", "template_vars", "sampling_params", "lora_config", "proxy", "when")
# The schema that typed_output needs is among sampling_params.
_CHECKED_LATER = (*_RENDERED, "endpoint", "runtime_env", "typed_output")


def are_written_out(columns: Any) -> bool:
    """And not, say, another task's result."""
    return isinstance(columns, Mapping) and all(isinstance(own, Mapping) for own in columns.values())


def check_columns(settings: Mapping[str, Any]) -> None:
    """When the DAG is imported, so without the values that are yet to be rendered."""

    def known_now(own: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
        known = {name: own[name] for name in names if name not in _CHECKED_LATER}
        if isinstance(function := known.get("row_function"), str):  # it is looked for when the task runs
            known["row_function"] = {"name": function, "digests": {}}
        if isinstance(variables := own.get("template_vars"), Mapping):
            known["template_vars"] = dict.fromkeys(variables, "")
        return known | (
            {"when": _without_values(own["when"])} if isinstance(own.get("when"), list | tuple) else {}
        )

    columns = {name: known_now(own, own) for name, own in settings["output_columns"].items()}
    InferenceSpec.parse(known_now(settings, Step.model_fields) | {"model": "any", "output_columns": columns})


def _without_values(when: Any) -> Any:
    match when:
        case [str(name), str(operator), _]:
            return [name, operator, [] if operator.endswith("in") else 0]
        case [*parts]:
            return list(map(_without_values, parts))
    return when


def templatable_columns(columns: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    def setting(name: str, value: Any) -> Any:
        if name == "sampling_params":
            return with_templatable_numbers(value)
        return templatable(value) if name in _RENDERED else AsWritten(value)

    return {
        column: {name: setting(name, value) for name, value in with_the_engine_unpacked(dict(own)).items()}
        for column, own in columns.items()
    }


def rendered_columns(
    columns: Mapping[str, Mapping[str, Any]], after_rendering: Callable[[str, Any], Any]
) -> dict[str, dict[str, Any]]:
    def setting(name: str, value: Any) -> Any:
        if isinstance(value, AsWritten):
            return value.value
        return after_rendering(name, value) if name in _RENDERED else value

    return {
        column: {name: setting(name, value) for name, value in own.items()} for column, own in columns.items()
    }
