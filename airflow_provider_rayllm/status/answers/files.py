"""The files that hold answers, in any format and any state, as tables of the columns that are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answer_store import KEY, KEY_BYTES, AnswerStore
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.layout import Layout, staged_name
from airflow_provider_rayllm.checkpoint.output_state import markers_of
from airflow_provider_rayllm.checkpoint.plan import Plan, PlannedFile, Shard, decode_schema
from airflow_provider_rayllm.errors import StorageError, describe
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.partitions import trailing_values
from airflow_provider_rayllm.io.storage.paths import join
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
        inputs, self._stored_as = plan.written_columns(layout), dict[str, str]()
        if plan.spec.output_format == "openai":
            # A result keeps one input column, as its custom_id.
            if "id" in inputs.names and "custom_id" not in inputs.names:
                self._stored_as["id"] = "custom_id"
            inputs = pa.schema(dict.fromkeys([*self._stored_as, "custom_id"], pa.string()))
        folders = trailing_values(layout.folder) | plan.partition_values
        self._constants = {key: value for key, value in folders.items() if key not in inputs.names}
        keys = pa.schema(dict.fromkeys(self._constants, pa.string()))
        self.columns = pa.schema([*inputs, *keys, *decode_schema(plan.answer_schema)])

    def with_the_answer_of(self, other: "PlannedOutput") -> "PlannedOutput | None":
        """Among ``output_columns``, only the name tells which answers belong together."""
        if self.answer == other.answer or not (self.plan.columns or other.plan.columns):
            return self
        is_there = other.answer in self.plan.columns
        return PlannedOutput(self.storage, self.layout, self.plan, other.answer) if is_there else None

    def files(self) -> list["ShardFile"]:
        """Those that may be written, in the order of the input. No marker is read."""
        listed = {one.path: one.version for one in self.storage.list_folder(self.layout.markers).files}
        files, first = [], 0
        for source, shard in self.plan.shards():
            paths = (self.layout.marker(shard.number, is_staged) for is_staged in (False, True))
            if versions := {path: listed[path] for path in paths if path in listed}:
                files.append(ShardFile(self, source, shard, first, versions))
            first += shard.rows
        return files

    def written(self) -> Iterator[tuple["ShardFile", Marker]]:
        for some in in_batches(self.files(), lambda _: 1, _MARKERS_AT_ONCE):
            markers = map_calls(ShardFile.marker, some)
            yield from ((file, marker) for file, marker in zip(some, markers, strict=True) if marker)

    def tables(self, shard: Shard, marker: Marker, names: Sequence[str]) -> Iterator[pa.Table]:
        """As `AnswerFile.tables`."""
        path, answer, start = join(self.layout.folder, marker.file), self.answer, 0
        real = {name: find_column(name, self.columns.names) or name for name in names}
        real = {name: self._stored_as.get(one, one) for name, one in real.items()}
        # The error's column gives the number of rows, whatever else is asked for.
        wanted = {*real.values(), f"{answer}_error"} - self._constants.keys()
        stored = pa.schema([field for field in self.columns if field.name in wanted])
        keys = None
        if KEY in names:
            keys = _halves(self.store.of(shard).joined_keys(self.step) or bytes(KEY_BYTES * shard.rows))
        try:
            with self.storage.open(path) as file:
                for table in self.plan.sink.tables(file, answer, stored):
                    cells, rows = dict(zip(table.column_names, table.columns, strict=True)), len(table)
                    for name in self._constants.keys() & real.values():
                        cells[name] = pa.repeat(pa.scalar(self._constants[name], pa.string()), rows)
                    if keys is not None:
                        cells[KEY] = pa.array(keys[start : start + rows])
                    if (start := start + rows) > shard.rows:
                        break
                    yield pa.table({name: cells.get(one, pa.nulls(rows)) for name, one in real.items()})
            if start != shard.rows:
                raise ValueError(f"it should have {shard.rows:,} rows")
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            raise StorageError(
                f"{path} cannot be read ({describe(error)}). If no job is replacing it, run the job again."
            ) from None


@dataclass(frozen=True)
class ShardFile(AnswerFile):
    """An output file, whether it is published or waits for that."""

    output: PlannedOutput
    source: PlannedFile
    shard: Shard
    first: int
    """Of its rows, among the partition's."""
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
            yield from self.output.tables(self.shard, marker, names)


@dataclass(frozen=True)
class SetAsideFile(AnswerFile):
    """Answers that a run has replaced. They have their requests' keys, and no input."""

    output: PlannedOutput
    path: str

    @property
    def identity(self) -> str:
        return self.path

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        if (table := self.output.store.replaced.read_one(self.path)) is None:
            raise StorageError(f"{self.path} is damaged or has expired, so its answers cannot be compared.")
        # They are known by the present names, also after a change of output_column.
        old, new = table.column_names[0], self.output.answer
        cells = {new + name.removeprefix(old): table[name] for name in table.column_names}
        if KEY in names:
            cells[KEY] = pa.array(_halves(b"".join(table[KEY].to_pylist())))
        yield pa.table({name: cells.get(name, pa.nulls(len(table))) for name in names})


def _halves(joined_keys: bytes) -> np.ndarray:
    return np.frombuffer(joined_keys, np.int64)[:: KEY_BYTES // 8].copy()
