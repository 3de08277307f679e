"""A job's summary for a terminal."""

from airflow_provider_rayllm.status.summary import Summary


def format_summary(summary: Summary) -> str:
    """One line for each field that has something to say."""
    apart = {"error", "first_request_at", "seconds_by_phase", "failed_shards", "warnings", "accelerations"}
    fields = summary.model_dump(exclude={*apart, "checks", "columns", "token_cost"})
    fields["cost"] = summary.cost and f"{summary.cost:,.4f}"  # a trial's is a fraction of a cent
    shown = {name: value for name, value in fields.items() if value or name.startswith("rows_")}
    lines = [f"{name:<22}{_format_value(value)}" for name, value in shown.items()]
    lines += [f"{name:<22}{state}" for name, state in summary.accelerations.items()]
    for check in summary.checks:
        outcome = {True: "passed", False: "failed", None: "was skipped"}[check.passed]
        lines.append(
            f"check: {check.name} {outcome}" + ("" if check.value is None else f", at {check.value:g}")
        )
    for name, column in summary.columns.items():
        counts = (f"{key} {_format_value(value)}" for key, value in column.model_dump().items() if value)
        lines.append(f"column {name}: {', '.join(counts)}")
    lines += [f"warning: {text}" for text in summary.warnings]
    return "\n".join([*lines, *(f"failed: {name}: {cause}" for name, cause in summary.failed_shards.items())])


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
