"""Reads an output's rows back, in any format, for checks, the report and comparisons."""

from collections.abc import Iterator, Sequence
from io import BytesIO

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.commit import read_vouched
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import StorageError, describe
from airflow_provider_rayllm.io.columns import align, find_column
from airflow_provider_rayllm.io.partitions import trailing_values
from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.store import Store


class OutputRows:
    def __init__(self, layout: Layout, plan: Plan, step: int = 0) -> None:
        """The length of that step's answers decides how many rows are read at once."""
        self._folder, self._sink, self._answer = layout.folder, plan.sink, plan.answer_names[step]
        inputs, self._stored_as = plan.written_columns(layout), dict[str, str]()
        if plan.spec.output_format == "openai":
            # A result keeps one input column, as its custom_id.
            if "id" in inputs.names and "custom_id" not in inputs.names:
                self._stored_as["id"] = "custom_id"
            inputs = pa.schema(dict.fromkeys([*self._stored_as, "custom_id"], pa.string()))
        answers = plan.written_answers
        folders = trailing_values(layout.folder) | plan.partition_values
        in_the_files = align(list(folders), [*inputs.names, *answers.names])
        self._constants = {key: value for key, value in folders.items() if key not in in_the_files}
        keys = pa.schema(dict.fromkeys(self._constants, pa.string()))
        self.schema = pa.schema([*inputs, *keys, *answers])
        """With the keys that only the path holds."""

    def tables(
        self, storage: Store, marker: Marker, names: Sequence[str], verify: bool = False
    ) -> Iterator[pa.Table]:
        """A column that the output lacks is null. To ``verify`` its checksum, the file is read whole."""
        path, start = join(self._folder, marker.file), 0
        real = {name: find_column(name, self.schema.names) or name for name in names}
        real = {name: self._stored_as.get(one, one) for name, one in real.items()}
        # The error's column gives the number of rows, whatever else is asked for.
        wanted = {*real.values(), f"{self._answer}_error"} - self._constants.keys()
        stored = pa.schema([field for field in self.schema if field.name in wanted])
        try:
            with BytesIO(read_vouched(storage, path, marker)) if verify else storage.open(path) as file:
                for table in self._sink.tables(file, self._answer, stored):
                    cells, rows = dict(zip(table.column_names, table.columns, strict=True)), len(table)
                    for name in self._constants.keys() & real.values():
                        cells[name] = pa.repeat(pa.scalar(self._constants[name], pa.string()), rows)
                    if (start := start + rows) > marker.rows_written:
                        break
                    yield pa.table({name: cells.get(one, pa.nulls(rows)) for name, one in real.items()})
            if start != marker.rows_written:
                raise ValueError(f"it should have {marker.rows_written:,} rows")
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            raise StorageError(
                f"{path} cannot be read ({describe(error)}). If no job is replacing it, run the job again."
            ) from None
