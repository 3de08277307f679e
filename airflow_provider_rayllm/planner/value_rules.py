"""Which stored files were planned when a filter took other rows, or a placeholder gave other text."""

from contextlib import suppress

from airflow_provider_rayllm.checkpoint.plan import VALUE_RULES, Plan, PlannedFile, decode_schema
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.sources.filters import Filters
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.placeholders import Placeholders


def mended_rule(plan: Plan, step: Step) -> str | None:
    """It goes by the columns' types, so no row need be affected. The rows' keys decide what is paid for."""
    own = decode_schema(plan.input_schema)
    folders = {key: value for key, value in plan.partition_values.items() if key not in own.names}
    with suppress(ConfigError):  # an input without rows may lack the columns
        if name := Filters(plan.selection.filters or [], plan.known_columns).compared_anew(folders):
            return f"the filter on {name}"
    return (name := mended_placeholder(plan, step)) and f"the text of {{{name}}}"


def mended_placeholder(plan: Plan, step: Step) -> str | None:
    known = plan.known_columns
    with suppress(ConfigError):
        return Placeholders(step, known.names).written_anew(known)
    return None


def why_outdated(file: PlannedFile, plan: Plan, step: Step) -> str | None:
    """The first release's answers stay as they are, since none could be reused."""
    if file.value_rules < VALUE_RULES and file.is_reusable and (rule := mended_rule(plan, step)):
        return f"{file.path} was planned by an earlier release, which could get {rule} wrong"
    return None
