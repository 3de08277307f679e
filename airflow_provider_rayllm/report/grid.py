"""The partitions and their shards by state, cut down to what a page can show."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from airflow_provider_rayllm.checkpoint.layout import shard_name
from airflow_provider_rayllm.checkpoint.metrics import STATES_BY_URGENCY, PartitionMetrics
from airflow_provider_rayllm.checkpoint.overview import Overview
from airflow_provider_rayllm.checkpoint.status import PartitionStatus
from airflow_provider_rayllm.report.advice import load_plan
from airflow_provider_rayllm.storage.router import map_calls
from airflow_provider_rayllm.storage.store import Store

_MAX_ROWS = 16
_MAX_CELLS = 480
_MAX_CELLS_IN_ALL_ROWS = 1600
_CELL_STATES_BY_URGENCY = ("failed", "running", "silent", "stopped", "missing", "waiting", "complete")


@dataclass(frozen=True)
class Cell:
    state: str
    label: str


@dataclass(frozen=True)
class Strip:
    cells: list[Cell]
    items_per_cell: int


@dataclass(frozen=True)
class Grid:
    rows: list[tuple[PartitionMetrics, Strip]]
    all_partitions: Strip | None
    """One cell for each partition, when there are too many to give each a row."""
    partitions_by_state: dict[str, int]


def read_grid(storage: Store, overview: Overview) -> Grid:
    metrics = overview.metrics
    pairs = list(zip(overview.partitions, metrics, strict=True))
    has_too_many = len(pairs) > _MAX_ROWS
    if has_too_many:
        pairs = sorted(pairs, key=lambda pair: _urgency(pair[0], pair[1]))[:_MAX_ROWS]
    limit = min(_MAX_CELLS, _MAX_CELLS_IN_ALL_ROWS // len(pairs))
    strips = map_calls(
        lambda pair: _strip(_shard_cells(storage, pair[0], overview), limit),
        pairs,
        overview.summary.output_path,
    )
    by_state = Counter(one["state"] for one in metrics)
    return Grid(
        [(one, strip) for (_, one), strip in zip(pairs, strips, strict=True)],
        _strip(
            [
                Cell(_cell_state(*pair), pair[1]["partition"])
                for pair in zip(overview.partitions, metrics, strict=True)
            ],
            2 * _MAX_CELLS,
        )
        if has_too_many
        else None,
        {state: by_state[state] for state in STATES_BY_URGENCY if by_state[state]},
    )


def _cell_state(partition: PartitionStatus, metrics: PartitionMetrics) -> str:
    if metrics["shards_failed"]:
        return "failed"
    is_queued = metrics["state"] == "running" and not (
        partition.progress.running_shards or metrics["rows_done"]
    )
    return "waiting" if is_queued else metrics["state"]


def _urgency(partition: PartitionStatus, metrics: PartitionMetrics) -> tuple[int, float]:
    latest_first = -(metrics["updated_at"] or 0) if metrics["state"] == "complete" else 0
    return _CELL_STATES_BY_URGENCY.index(_cell_state(partition, metrics)), latest_first


def _shard_cells(storage: Store, partition: PartitionStatus, overview: Overview) -> list[Cell]:
    plan = load_plan(storage, partition)
    is_complete = partition.status == "complete"
    running = set(partition.progress.running_shards if partition.has_a_live_job(overview.read_at) else ())
    markers = (
        set() if is_complete else {file.path for file in storage.list_folder(partition.layout.markers).files}
    )

    def state_of(number: int) -> str:
        if is_complete:
            return "complete"
        if shard_name(partition.name, number) in overview.failures:
            return "failed"
        if partition.layout.marker(number) in markers:
            return "complete"
        return "running" if number in running else "waiting"

    numbers = sorted(shard.number for _, shard in plan.shards()) if plan else []
    return [Cell(state_of(number), shard_name("", number)) for number in numbers]


def _strip(cells: list[Cell], limit: int) -> Strip:
    """Where one cell stands for several, it shows the most urgent, so no failure is hidden."""
    size = max(math.ceil(len(cells) / limit), 1)
    groups = (cells[start : start + size] for start in range(0, len(cells), size))
    return Strip([_merged(group) for group in groups], size)


def _merged(group: list[Cell]) -> Cell:
    counts = Counter(cell.state for cell in group)
    state = min(counts, key=_CELL_STATES_BY_URGENCY.index)
    if len(group) == 1:
        return Cell(state, f"{group[0].label}: {state}")
    told = ", ".join(f"{count} {name}" for name, count in counts.items())
    return Cell(state, f"{group[0].label} to {group[-1].label}: {told}")
