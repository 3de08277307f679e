"""A job's figures, for Airflow's StatsD or OpenTelemetry metrics."""

import re

from airflow.providers.common.compat.sdk import Stats

from airflow_provider_rayllm.status.summary import Summary

_GAUGES = ("rows_per_second", "tokens_per_second", "rows_done", "rows_total", "rows_failed")


def emit_progress(summary: Summary, dag_id: str, task_id: str) -> None:
    # Plain StatsD has no tags, so the name tells the tasks apart, as in Airflow's own metrics.
    for name in _GAUGES:
        value = getattr(summary, name)
        Stats.gauge(f"rayllm.{name}.{dag_id}.{task_id}", value)
        Stats.gauge(f"rayllm.{name}", value, tags={"dag_id": dag_id, "task_id": task_id})


def emit_totals(summary: Summary, dag_id: str, task_id: str) -> None:
    """Once for each try. The counters hold what that try spent, so they can be summed."""
    emit_progress(summary, dag_id, task_id)
    tags = {"dag_id": dag_id, "task_id": task_id}
    Stats.incr("rayllm.rows_generated", summary.rows_generated, tags=tags)
    Stats.incr("rayllm.gpu_seconds", round(summary.gpu_seconds), tags=tags)
    for check in summary.checks:
        name = re.sub(r"[^\w-]", "_", check.name, flags=re.ASCII)  # Airflow drops a metric with other signs
        for kind, value in (("check_value", check.value), ("check_passed", check.passed)):
            if value is not None:
                Stats.gauge(f"rayllm.{kind}.{dag_id}.{task_id}.{name}", float(value))
                Stats.gauge(f"rayllm.{kind}", float(value), tags=tags | {"check": name})
