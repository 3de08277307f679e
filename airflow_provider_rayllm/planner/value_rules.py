"""Which stored files were planned when a filter took other rows, or a placeholder gave other text."""

from contextlib import suppress

from airflow_provider_rayllm.checkpoint.plan import VALUE_RULES, Plan, PlannedFile, decode_schema
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.columns import with_partition_columns
from airflow_provider_rayllm.io.sources.filters import Filters
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.placeholders import Placeholders


def mended_rule(plan: Plan, step: Step) -> str | None:
    """It goes by the columns' types, so no row need be affected. The rows' keys decide what is paid for."""
    own = decode_schema(plan.input_schema)
    known = with_partition_columns(own, plan.partition_values, "")
    folders = {key: value for key, value in plan.partition_values.items() if key not in own.names}
    with suppress(ConfigError):  # an input without rows may lack the columns
        if name := Filters(plan.selection.filters or [], known).compared_anew(folders):
            return f"the filter on {name}"
        if name := Placeholders(step, known.names).written_anew(known):
            return f"the text of {{{name}}}"
    return None


def why_outdated(file: PlannedFile, plan: Plan, step: Step) -> str | None:
    """The first release's answers stay as they are, since none could be reused."""
    if file.value_rules < VALUE_RULES and file.is_reusable and (rule := mended_rule(plan, step)):
        return f"{file.path} was planned by an earlier release, which could get {rule} wrong"
    return None
