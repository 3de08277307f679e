"""The files that hold answers, in any format and any state, as tables of the columns that are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answer_store import KEY, KEY_BYTES, AnswerStore
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.explosion import are_first
from airflow_provider_rayllm.checkpoint.layout import Layout, staged_name
from airflow_provider_rayllm.checkpoint.output_rows import OutputRows
from airflow_provider_rayllm.checkpoint.output_state import markers_of
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, Shard
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.router import in_batches, map_calls
from airflow_provider_rayllm.io.storage.store import Store

FILES_AT_ONCE = 4
_MARKERS_AT_ONCE = 32


class AnswerFile(ABC):
    @property
    @abstractmethod
    def identity(self) -> str:
        """It changes with the content."""

    @abstractmethod
    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """A column that the file lacks is null. `KEY` gives half of each request's key, or 0 for none."""


class PlannedOutput:
    """What the files of one plan have in common."""

    def __init__(self, storage: Store, layout: Layout, plan: Plan, column: str = "") -> None:
        """Of ``output_columns``, the answer is the one that ``column`` belongs to."""
        self.storage, self.layout, self.plan = storage, layout, plan
        self.step = plan.step_of(column)
        self.answer = plan.answer_names[self.step]
        self.store = AnswerStore(storage, layout, plan)
        self.rows = OutputRows(layout, plan, self.step)

    def with_the_answer_of(self, other: "PlannedOutput") -> "PlannedOutput | None":
        """Among ``output_columns``, only the name tells which answers belong together."""
        if self.answer == other.answer or not (self.plan.columns or other.plan.columns):
            return self
        is_there = other.answer in self.plan.columns
        return PlannedOutput(self.storage, self.layout, self.plan, other.answer) if is_there else None

    def files(self) -> list["ShardFile"]:
        """Those that may be written, in the order of the input. Only ``explode`` has their markers read."""
        listed = {one.path: one.version for one in self.storage.list_folder(self.layout.markers).files}
        files, first = list[ShardFile](), 0
        for source, shard in self.plan.shards():
            paths = (self.layout.marker(shard.number, is_staged) for is_staged in (False, True))
            if versions := {path: listed[path] for path in paths if path in listed}:
                files.append(ShardFile(self, source, shard, first, shard.rows, versions))
            first += shard.rows
        if self.plan.explosion:
            sizes = [marker.rows_written if marker else 0 for marker in map_calls(ShardFile.marker, files)]
            places = zip(files, accumulate([0, *sizes]), sizes, strict=False)
            return [replace(file, first=first, rows=rows) for file, first, rows in places]
        return files

    def written(self) -> Iterator[tuple["ShardFile", Marker]]:
        for some in in_batches(self.files(), lambda _: 1, _MARKERS_AT_ONCE):
            markers = map_calls(ShardFile.marker, some)
            yield from ((file, marker) for file, marker in zip(some, markers, strict=True) if marker)


@dataclass(frozen=True)
class ShardFile(AnswerFile):
    """An output file, whether it is published or waits for that."""

    output: PlannedOutput
    source: PlannedFile
    shard: Shard
    first: int
    """Of its rows, among the partition's."""
    rows: int
    marker_versions: dict[str, str]

    @property
    def identity(self) -> str:
        return f"{self.shard.key} {self.marker_versions}"

    def marker(self) -> Marker | None:
        """``None`` if the file under this shard's name is another plan's."""
        output, shard = self.output, self.shard
        markers = markers_of(output.storage, output.layout, shard, self.marker_versions)
        names = output.plan.part_name(shard), staged_name(shard.key)
        return markers[0] if markers and markers[0].file in names else None

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        if marker := self.marker():
            yield from self.tables_by(marker, names)

    def tables_by(self, marker: Marker, names: Sequence[str]) -> Iterator[pa.Table]:
        """For a caller that has read the marker already."""
        output, shard, start = self.output, self.shard, 0
        if KEY not in names:
            yield from output.rows.tables(output.storage, marker, names)
            return
        index = output.plan.explosion.index if output.plan.explosion else None
        keys = _halves(output.store.of(shard).joined_keys(output.step) or bytes(KEY_BYTES * shard.rows))
        for table in output.rows.tables(output.storage, marker, [*names, *filter(None, [index])]):
            asked = start + np.cumsum(are_first(table[index]) if index else np.ones(len(table), int))
            start = asked.max(initial=start)
            yield table.set_column(table.column_names.index(KEY), KEY, pa.array(keys[asked - 1]))


@dataclass(frozen=True)
class SetAsideFile(AnswerFile):
    """Answers that a run has replaced. They have their requests' keys, and no input."""

    output: PlannedOutput
    path: str
    explode: Callable[[pa.Table], pa.Table] = lambda answers: answers

    @property
    def identity(self) -> str:
        return self.path

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        if (table := self.output.store.replaced.read_one(self.path)) is None:
            raise StorageError(f"{self.path} is damaged or has expired, so its answers cannot be compared.")
        # They are known by the present names, also after a change of output_column.
        old, new = table.column_names[0], self.output.answer
        table = self.explode(table)
        cells = {new + name.removeprefix(old): table[name] for name in table.column_names}
        if KEY in names:
            cells[KEY] = pa.array(_halves(b"".join(table[KEY].to_pylist())))
        yield pa.table({name: cells.get(name, pa.nulls(len(table))) for name in names})


def _halves(joined_keys: bytes) -> np.ndarray:
    return np.frombuffer(joined_keys, np.int64)[:: KEY_BYTES // 8].copy()
