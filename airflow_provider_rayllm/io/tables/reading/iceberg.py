"""An Iceberg table's live files and position deletes, from pyiceberg."""

import functools
import uuid
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.partitioning import PartitionField
from pyiceberg.schema import Schema
from pyiceberg.table import FileScanTask, StaticTable, Table
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform, VoidTransform

from airflow_provider_rayllm.errors import InputError, MissingInputError
from airflow_provider_rayllm.io.partitions import natural_order
from airflow_provider_rayllm.io.storage.paths import join, name_of, normalize, path_of
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.io.tables.iceberg import io_properties, open_catalog
from airflow_provider_rayllm.io.tables.reading.listing import LiveFile, TableListing, partition_text
from airflow_provider_rayllm.io.tables.reading.projection import FIELD_ID, known_as
from airflow_provider_rayllm.io.tables.reading.recognize import METADATA_FILE
from airflow_provider_rayllm.io.tables.types import with_children
from airflow_provider_rayllm.spec.inputs import InputOptions
from airflow_provider_rayllm.spec.tables import Snapshot


def list_table(storage: Store, path: str, options: InputOptions) -> TableListing:
    table = _open(storage, path, options)
    scan = table.scan(snapshot_id=options.version)
    try:
        schema, tasks = scan.projection(), list(scan.plan_files())
    except (ValueError, NotImplementedError) as error:  # such as equality deletes, or an expired snapshot
        raise InputError(f"pyiceberg cannot read the Iceberg table {path}: {error}") from None
    snapshot, files = scan.snapshot(), _Files(table, schema, tasks)
    return TableListing(
        # The metadata file pins the column names too, which change without a new snapshot.
        Snapshot(
            table=path_of(table.location()),
            table_id=str(table.metadata.table_uuid),
            path=path_of(table.metadata_location),
            version=options.version,
            order=snapshot.timestamp_ms if snapshot else 0,
        ),
        files.columns,
        list(files.keys.values()),
        list(map(files.live_file, tasks)),
    )


def _open(storage: Store, path: str, options: InputOptions) -> Table:
    if options.catalog:
        try:
            return open_catalog(storage, options.catalog).load_table(path)
        except (NoSuchTableError, NoSuchNamespaceError):
            raise MissingInputError(
                f"The catalog has no Iceberg table {path}. Give its name as namespace.table."
            ) from None
    path = normalize(path)
    if not (storage.stat(path) or storage.stat(join(path, "metadata/version-hint.text"))):
        files = [file.path for file in storage.list_folder(join(path, "metadata")).files]
        newest = max(
            (one for one in files if METADATA_FILE.match(name_of(one))), key=natural_order, default=""
        )
        if not newest:
            raise MissingInputError(
                f"There is no Iceberg table at {path}. For a table's name, set catalog in input_options."
            )
        raise InputError(
            f"{path} is an Iceberg table, and only its catalog knows which metadata file is committed. Give "
            f"the table's name with catalog in input_options, or a metadata file. The newest is {newest}."
        )
    return StaticTable.from_metadata(path, io_properties(storage))


class _Files:
    def __init__(self, table: Table, schema: Schema, tasks: list[FileScanTask]) -> None:
        self._table, self._schema, self._specs = table, schema, table.specs()
        self._names = dict(_mapped_names(mapping.root)) if (mapping := table.name_mapping()) else {}
        self.columns = pa.schema(map(self._as_stored, schema_to_pyarrow(schema)))
        self._defaults = {
            one.name: one.initial_default for one in schema.fields if one.initial_default is not None
        }
        self._positions = functools.lru_cache(maxsize=16)(self._read_positions)
        # After a change of the partitioning only the keys that all files have count, so that folders match.
        in_use = {task.file.spec_id for task in tasks} or {table.spec().spec_id}
        fields = [{one.field_id: one for one in self._usable_fields(spec)} for spec in sorted(in_use)]
        self.keys = {
            number: self._key_of(one)
            for number, one in fields[-1].items()
            if all(number in of for of in fields)
        }

    def _usable_fields(self, spec_id: int) -> Iterator[PartitionField]:
        for one in self._specs[spec_id].fields:
            if not isinstance(one.transform, VoidTransform) and self._schema.find_column_name(one.source_id):
                yield one

    def _key_of(self, one: PartitionField) -> str:
        column = self._schema.find_column_name(one.source_id)
        is_the_column = isinstance(one.transform, IdentityTransform) and column in self.columns.names
        return str(column) if is_the_column else one.name

    def _as_stored(self, field: pa.Field) -> pa.Field:
        number = field.metadata[FIELD_ID]
        names = self._names.get(int(number), [] if self._names else [field.name])
        return known_as(field.with_type(with_children(field.type, self._as_stored)), number, names)

    def live_file(self, task: FileScanTask) -> LiveFile:
        file, constants, texts = task.file, dict(self._defaults), {}
        for stored in (file, *task.delete_files):
            if stored.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
                raise InputError(
                    f"The Iceberg table has {stored.file_format.name} files, such as {stored.file_path}. "
                    "Only Parquet is read. Rewrite them with write.format.default set to parquet."
                )
        for index, one in enumerate(self._specs[file.spec_id].fields):
            if one not in self._usable_fields(file.spec_id):
                continue
            key, value = self._key_of(one), file.partition[index]
            if key in self.columns.names and isinstance(one.transform, IdentityTransform):
                constants[key] = _typed(value, self.columns.field(key).type)
                texts[one.field_id] = partition_text(constants[key])
            elif value is not None:
                kind = one.transform.result_type(self._schema.find_type(one.source_id))
                texts[one.field_id] = one.transform.to_human_string(kind, value)
        return LiveFile(
            path_of(file.file_path),
            file.file_size_in_bytes,
            {key: texts.get(number) for number, key in self.keys.items()},
            constants,
            sorted(name_of(one.file_path) for one in task.delete_files),
            functools.partial(self._deleted_rows, task),
        )

    def _deleted_rows(self, task: FileScanTask) -> Iterator[int]:
        for positions in map(self._positions, task.delete_files):
            yield from positions.filter(pc.field("file_path") == task.file.file_path)["pos"].to_pylist()

    def _read_positions(self, deletes: DataFile) -> pa.Table:
        with self._table.io.new_input(deletes.file_path).open() as file:
            data = file.read(-1)
        if deletes.file_format == FileFormat.PARQUET:
            return pq.ParquetFile(pa.BufferReader(data)).read(["file_path", "pos"])
        vectors = {
            one.referenced_data_file: one.to_vector()
            for one in deletion_vectors_from_puffin_file(PuffinFile(data))
        }
        return pa.concat_tables(
            pa.table({"file_path": pa.repeat(path, len(rows)), "pos": rows}) for path, rows in vectors.items()
        )


def _mapped_names(fields: list[MappedField]) -> Iterator[tuple[int | None, list[str]]]:
    for field in fields:
        yield field.field_id, field.names
        yield from _mapped_names(field.fields)


def _typed(value: Any, kind: pa.DataType) -> Any:
    """A manifest holds a date as its number of days, and so on."""
    return pa.array([value.bytes if isinstance(value, uuid.UUID) else value], kind)[0].as_py()
