"""From the cells of one split to its rows, in the schema that all files share."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.errors import InputError, describe
from airflow_provider_rayllm.io.columns import align, find_column
from airflow_provider_rayllm.io.partitions import spells
from airflow_provider_rayllm.io.sources.contract import Records
from airflow_provider_rayllm.io.sources.files.convert import from_arrow, from_python
from airflow_provider_rayllm.io.sources.files.scan import TextRecord
from airflow_provider_rayllm.io.storage.values import python_values


class TextCells:
    def __init__(self, path: str, records: list[TextRecord]) -> None:
        self._fields = [record.fields or {} for record in records]
        self.rows, self.lines = len(records), [record.line for record in records]
        self.errors = {
            index: f"{path}, line {record.line}: {record.error}"
            for index, record in enumerate(records)
            if record.error
        }

    def values(self, name: str) -> list[Any]:
        return [fields.get(name) for fields in self._fields]

    def array(self, name: str, target: pa.DataType) -> pa.Array:
        return from_python(self.values(name), target)


class ArrowCells:
    def __init__(self, path: str, table: pa.Table, first_row: int) -> None:
        self._table = table
        self.rows, self.lines = self._table.num_rows, ()
        self.errors: dict[int, str] = {}
        # Arrow does not check the strings that it reads, and other readers would refuse our output.
        for name, column in zip(self._table.column_names, self._table.columns, strict=True):
            if not _is_valid(column):
                for index in range(self.rows):
                    if not _is_valid(column.take([index])):
                        where = f"{path}, row {first_row + index + 1}"
                        self.errors[index] = (
                            f"{where}: the column {name!r} holds invalid data, such as bad UTF-8."
                        )
        if self.errors:
            self._table = self._table.take(
                [None if index in self.errors else index for index in range(self.rows)]
            )

    def values(self, name: str) -> list[Any]:
        try:
            return python_values(self._table[name])
        except (OverflowError, ValueError):  # times that Python's own types cannot hold
            return python_values(self._table[name], times_as_text=True)

    def array(self, name: str, target: pa.DataType) -> pa.ChunkedArray:
        return from_arrow(self._table[name], target)


def records_of(
    path: str,
    cells: TextCells | ArrowCells,
    names: list[str],
    split: Mapping[str, Any],
    schema: pa.Schema,
    columns: Sequence[str],
    partition_values: Mapping[str, str | None],
) -> Records:
    """``names`` are the file's own columns. The other arguments are those of `Source.read`."""
    if cells.rows != split["rows"]:
        raise InputError(f"{path} has changed since the job was planned.", code="input_changed")
    own_names = {shared: own for own, shared in align(names, schema.names).items()}
    folder_values = {
        name: partition_values[key] for key, name in align(list(partition_values), schema.names).items()
    }

    arrays = []
    for field in schema:
        try:
            if field.name in own_names:
                arrays.append(cells.array(own_names[field.name], field.type))
            elif folder_values.get(field.name) is not None:
                arrays.append(from_arrow(pa.repeat(folder_values[field.name], cells.rows), field.type))
            else:
                arrays.append(pa.nulls(cells.rows, field.type))
        except (pa.ArrowException, OverflowError, KeyError) as error:
            raise InputError(
                f"{path}: the column {field.name!r} cannot be stored as {field.type}, its type in "
                f"the output. Give it one type in all files. {describe(error)}"
            ) from None
    for key, own in align(list(partition_values), names).items():
        if own not in own_names.values():
            _check_the_dropped_copy(path, own, cells.values(own), partition_values[key])

    def values(name: str) -> list[Any]:
        if own_name := find_column(name, names):
            return cells.values(own_name)
        return [partition_values.get(find_column(name, list(partition_values)) or name)] * cells.rows

    wanted = {name: values(name) for name in columns}
    rows = [{name: column[index] for name, column in wanted.items()} for index in range(cells.rows)]
    # A table without columns has no length of its own.
    table = (
        pa.Table.from_arrays(arrays, schema=schema)
        if arrays
        else pa.table({"": pa.nulls(cells.rows)}).select([])
    )
    return Records(table, rows, cells.errors, is_from_arrow=isinstance(cells, ArrowCells), lines=cells.lines)


def _is_valid(column: pa.ChunkedArray) -> bool:
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _check_the_dropped_copy(path: str, name: str, values: list[Any], folder_value: str | None) -> None:
    agreed = None
    for value in values:
        if value not in (None, "", agreed):
            if not spells(folder_value, value):
                raise InputError(
                    f"{path} has {value!r:.100} in the column {name!r}, but its folder says "
                    f"{folder_value!r}. The output has room for one: rename the column, or move the row."
                )
            agreed = value
