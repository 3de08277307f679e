"""What this attempt has added to the output, for its summary."""

import math
from collections import Counter

from airflow_provider_rayllm.runtime.accounts import PartitionAccount
from airflow_provider_rayllm.runtime.pool.meter import Meter
from airflow_provider_rayllm.status.summary import ColumnSummary, RowCounts, Summary


def fill_in_this_attempt(summary: Summary, partitions: list[PartitionAccount], meter: Meter) -> None:
    """After the meter's figures. Of ``output_columns``, a partition counts by the one with the most."""
    whole, rows_gained = Counter[str](), 0
    for partition in partitions:
        most, plan, fresh = Counter[str](), partition.work.plan, partition.totals - partition.resumed
        for name in plan.answer_names:
            own, carried, later = fresh.of(name), partition.work.reused[name], partition.reused_later[name]
            counts = Counter(
                rows_reused=carried + later,
                rows_resumed=partition.resumed.of(name).rows - carried,
                rows_deduplicated=own.deduplicated,
                rows_generated=own.rows - own.failed - own.skipped - own.deduplicated - own.by_proxy - later,
            )
            most |= counts
            if plan.columns:
                _add(summary.columns.setdefault(name, ColumnSummary()), +counts)
        whole, rows_gained = whole + most, rows_gained + fresh.rows
    _add(summary, whole)
    has_a_proxy = any(partition.work.plan.spec.has_a_proxy for partition in partitions)
    # A proxy's embeddings are among the meter's rows, and answer none.
    unsaved = 0 if has_a_proxy else meter.unsaved_rows // (len(summary.columns) or 1)
    summary.rows_done = min(summary.rows_total, summary.rows_done + unsaved)
    if (summary.columns or has_a_proxy) and meter.rows:
        # The meter counts requests, and would take one model's start for the other's work.
        seconds = min(meter.generating_seconds, summary.seconds_by_phase.get("generating") or math.inf)
        summary.rows_per_second = round((rows_gained + unsaved) / seconds, 2)
        summary.engine_start_seconds = summary.seconds_by_phase.get("starting the engine", 0)


def _add(summary: RowCounts, counts: Counter[str]) -> None:
    for name, count in counts.items():
        setattr(summary, name, getattr(summary, name) + count)
