"""The record of one attempt, which the report draws."""

from pydantic import Field

from airflow_provider_rayllm.checkpoint.envelope import Document
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.io.storage.paths import join, normalize
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.partitions import PartitionStatus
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


def read_runs(storage: Store, output_path: str, partitions: list[PartitionStatus]) -> list[Run]:
    """The attempts that were aimed at ``output_path`` or at a folder below it, oldest first."""
    root = normalize(output_path)
    steps = [partition.name.split("/") for partition in partitions]
    folders = {join(root, *names[:depth]) for names in steps for depth in range(len(names) + 1)}
    listings = map_calls(lambda folder: _run_paths(storage, folder), folders)
    paths = [path for listing in listings for path in listing]
    runs = filter(None, map_calls(lambda path: Run.load(storage, path), paths))
    return sorted(runs, key=lambda run: run.started_at)


def read_latest_run(storage: Store, folder: str, job_name: str = "") -> Run | None:
    """Of the attempts that were aimed at this very folder. Their names sort by start time."""
    paths = [path for path in _run_paths(storage, normalize(folder)) if path.endswith(f"{job_name}.run")]
    return Run.load(storage, paths[-1]) if paths else None


def read_own_runs(storage: Store, folder: str) -> list[Run]:
    """The attempts that were aimed at this very folder, oldest first."""
    runs = map_calls(lambda path: Run.load(storage, path), _run_paths(storage, normalize(folder)))
    return list(filter(None, runs))


def _run_paths(storage: Store, folder: str) -> list[str]:
    files = storage.list_folder(Layout(folder).runs).files
    return [file.path for file in files if file.path.endswith(".run")]


def cost_of(runs: list[Run], gpu_hour_price: float | None = None) -> float:
    """An attempt on GPUs that had no price takes the latest one."""
    prices = [gpu_hour_price or run.gpu_hour_price for run in runs]
    latest = next(filter(None, reversed(prices)), 0)
    hours = [run.summary.gpu_seconds / 3600 for run in runs]
    return sum(
        spent * (price or latest) if spent else run.summary.cost or 0
        for spent, price, run in zip(hours, prices, runs, strict=True)
    )
