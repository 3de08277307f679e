"""The partitions and their shards by state, cut down to what a page can show."""

import math
from collections import Counter
from dataclasses import dataclass

from airflow_provider_rayllm.checkpoint.layout import shard_name
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.answers.files import PlannedOutput
from airflow_provider_rayllm.status.metrics import PartitionMetrics
from airflow_provider_rayllm.status.overview import Overview
from airflow_provider_rayllm.status.partitions import PartitionStatus
from airflow_provider_rayllm.status.plans import load_plan

_MAX_ROWS = 16
_MAX_QUIET_ROWS = 3
_MAX_CELLS = 480
_MAX_CELLS_IN_ALL_ROWS = 1600
_STATES_BY_URGENCY = (
    "failed",
    "running",
    "silent",
    "stopped",
    "held",
    "missing",
    "waiting",
    "unpublished",
    "complete",
)


@dataclass(frozen=True)
class Cell:
    state: str
    label: str


@dataclass(frozen=True)
class Strip:
    cells: list[Cell]
    items_per_cell: int


@dataclass(frozen=True)
class Row:
    state: str
    metrics: PartitionMetrics
    rows_written: int
    shards: Strip


@dataclass(frozen=True)
class Grid:
    rows: list[Row]
    all_partitions: Strip | None
    """One cell for each partition, when there are too many to give each a row."""
    partitions_by_state: dict[str, int]


def read_grid(storage: Store, overview: Overview) -> Grid:
    partitions, metrics = overview.partitions, overview.metrics
    states = [_shown_state(*pair) for pair in zip(partitions, metrics, strict=True)]
    has_too_many = len(partitions) > _MAX_ROWS
    shown = _most_urgent(states, metrics) if has_too_many else range(len(partitions))
    limit = min(_MAX_CELLS, _MAX_CELLS_IN_ALL_ROWS // len(shown))

    def read_row(index: int) -> Row:
        shards = _shard_cells(storage, partitions[index], overview)
        return Row(
            states[index], metrics[index], partitions[index].progress.rows_published, _strip(shards, limit)
        )

    cells = [
        Cell("failed" if one["shards_failed"] else state, one["partition"])
        for state, one in zip(states, metrics, strict=True)
    ]
    counts = Counter(states)
    return Grid(
        map_calls(read_row, shown),
        _strip(cells, 2 * _MAX_CELLS) if has_too_many else None,
        {state: counts[state] for state in _STATES_BY_URGENCY if counts[state]},
    )


def _shown_state(partition: PartitionStatus, metrics: PartitionMetrics) -> str:
    """A backfill holds all its partitions from the start, but works on a few at a time."""
    has_begun = partition.progress.running_shards or metrics["rows_done"] or metrics["shards_failed"]
    return "waiting" if metrics["state"] == "running" and not has_begun else metrics["state"]


def _most_urgent(states: list[str], metrics: list[PartitionMetrics]) -> list[int]:
    """All that need attention, as far as they fit, then the next to start and the last to finish."""

    def urgency(index: int) -> tuple[bool, int, float]:
        state, one = states[index], metrics[index]
        latest_first = -(one["updated_at"] or 0) if state == "complete" else 0
        return not one["shards_failed"], _STATES_BY_URGENCY.index(state), latest_first

    chosen, seen = [], Counter[str]()
    for index in sorted(range(len(states)), key=urgency):
        seen[states[index]] += 1
        if states[index] not in ("waiting", "complete") or seen[states[index]] <= _MAX_QUIET_ROWS:
            chosen.append(index)
    return chosen[:_MAX_ROWS]


def _shard_cells(storage: Store, partition: PartitionStatus, overview: Overview) -> list[Cell]:
    plan = load_plan(storage, partition)
    is_complete = partition.status == "complete"
    running = set(partition.progress.running_shards if partition.has_a_live_job(overview.read_at) else ())
    markers = set() if is_complete else set(partition.marker_paths(storage))
    if plan and partition.state and partition.state.stale_files:  # some are of the files that it replaces
        written = PlannedOutput(storage, partition.layout, plan).written()
        markers = {partition.layout.marker(file.shard.number) for file, _ in written}

    def state_of(number: int) -> str:
        if is_complete:
            return "complete"
        if shard_name(partition.name, number) in overview.failures:
            return "failed"
        if partition.layout.marker(number) in markers:
            return "unpublished" if partition.status in ("failed", "held") else "complete"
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
    state = min(counts, key=_STATES_BY_URGENCY.index)
    if len(group) == 1:
        return Cell(state, f"{group[0].label}: {state}")
    told = ", ".join(f"{count} {name}" for name, count in counts.items())
    return Cell(state, f"{group[0].label} to {group[-1].label}: {told}")
