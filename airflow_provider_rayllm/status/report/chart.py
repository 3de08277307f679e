"""Throughput over time, as shares of a plot's width and height."""

import math
from dataclasses import dataclass
from itertools import pairwise

from airflow_provider_rayllm.status.runs import Run

_MAX_STEPS = 60


@dataclass(frozen=True)
class Chart:
    points: str
    """For an SVG polyline in a box of 100 by 100."""
    top: float
    seconds: float


def throughput_chart(run: Run) -> Chart | None:
    """Rows a second. Long runs are averaged over wider steps, which also hides the beat of checkpoints."""
    rows_at = {seconds: rows for seconds, rows, _ in run.timeline if seconds > 0}  # times are rounded
    timeline = [(0.0, 0), *rows_at.items()]
    stride = math.ceil(len(timeline) / _MAX_STEPS)
    timeline = [*timeline[:-1:stride], timeline[-1]]
    steps = [
        (start, end, max(rows - rows_before, 0) / (end - start))
        for (start, rows_before), (end, rows) in pairwise(timeline)
        if end > start
    ]
    peak = max((rate for _, _, rate in steps), default=0)
    if not peak:
        return None
    top, seconds = _round_up(peak), steps[-1][1]
    corners = ((at / seconds, rate / top) for start, end, rate in steps for at in (start, end))
    return Chart(" ".join(f"{100 * x:.2f},{100 - 100 * y:.2f}" for x, y in corners), top, seconds)


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * power >= value)
