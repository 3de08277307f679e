"""The record of one attempt, which the report draws."""

from pydantic import Field

from airflow_provider_rayllm.checkpoint.envelope import Document
from airflow_provider_rayllm.status.summary import Summary


class Run(Document):
    """One attempt that had work to do. It lies under the attempt's ``output_path``."""

    started_at: float
    summary: Summary
    model: str
    gpu_hour_price: float | None = None
    task_run: str | None = None
    job_name: str | None = None
    partitions: list[str] | None = None
    """All that it has planned, those that it left as they were too. Release 7d99990 did not list them."""
    phase: str = ""
    timeline: list[tuple[float, int, int]] = Field(default_factory=list)
    """Seconds since the start, with the rows and the generated tokens of this attempt so far."""


def cost_of(runs: list[Run], gpu_hour_price: float | None = None) -> float:
    """An attempt on GPUs that had no price takes the latest one."""
    prices = [gpu_hour_price or run.gpu_hour_price for run in runs]
    latest = next(filter(None, reversed(prices)), 0)
    hours = [run.summary.gpu_seconds / 3600 for run in runs]
    return sum(
        spent * (price or latest) if spent else run.summary.cost or 0
        for spent, price, run in zip(hours, prices, runs, strict=True)
    )
