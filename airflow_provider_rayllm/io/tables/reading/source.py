"""A table as a source. Its library says which rows are live, and the plan keeps what that takes.

So a worker needs neither the library nor the catalog, and reads any split without those before it.
"""

import base64
import importlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from airflow_provider_rayllm.errors import ConfigError, InputError, MissingInputError, describe, did_you_mean
from airflow_provider_rayllm.io.columns import fold
from airflow_provider_rayllm.io.keys import short_hash
from airflow_provider_rayllm.io.partitions import NULL_FOLDER, natural_order, selection
from airflow_provider_rayllm.io.sources.contract import InputFile, InputPartition, Records, Scan, Source
from airflow_provider_rayllm.io.sources.files.names import format_by_name
from airflow_provider_rayllm.io.sources.files.parquet import read_parquet, scan_parquet
from airflow_provider_rayllm.io.sources.files.records import ArrowCells, records_of
from airflow_provider_rayllm.io.sources.files.scan import Dialect
from airflow_provider_rayllm.io.storage.paths import is_within, name_of, normalize, relative_to
from airflow_provider_rayllm.io.storage.store import FileInfo
from airflow_provider_rayllm.io.tables import explained
from airflow_provider_rayllm.io.tables.reading.listing import LiveFile, TableFile, TableListing
from airflow_provider_rayllm.io.tables.reading.projection import is_stored_as, project
from airflow_provider_rayllm.io.tables.reading.recognize import METADATA_FILE, format_at, not_as_files
from airflow_provider_rayllm.io.tables.types import plain
from airflow_provider_rayllm.spec.inputs import DateRange, InputOptions


class TableSource(Source[pa.Schema]):
    files_can_change = False

    def recognizes(self, path: str, options: InputOptions) -> bool:
        return self._format_of(path, options) is not None

    def _format_of(self, path: str, options: InputOptions) -> str | None:
        if options.format in ("delta", "iceberg"):
            return options.format
        if options.reads_whole_files:
            return None
        if options.catalog or METADATA_FILE.fullmatch(name_of(path)):
            return "iceberg"
        # A long list of files must not cost a look for each.
        return None if format_by_name(path) or "*" in path else format_at(self.storage, path)

    def listing(self, paths: list[str], options: InputOptions) -> TableListing:
        path, *others = paths
        if others:
            raise ConfigError("input_path names several tables. Run a job for each.")
        table_format = self._format_of(normalize(path), options)
        if table_format is None:
            raise MissingInputError(f"There is no table at {path}.")
        if table_format == "hudi":
            raise not_as_files(path, table_format)
        with explained("read", table_format, path):
            module = importlib.import_module(f"{__package__}.{table_format}")
            found: TableListing = module.list_table(self.storage, path, options)
        return found

    def partitions(
        self,
        paths: list[str],
        options: InputOptions,
        chosen: list[str] | DateRange | None,
        exclude: Sequence[str],
    ) -> list[InputPartition]:
        listing = self.listing(paths, options)
        if found := partitions_of(listing, chosen):
            return found
        raise has_no_partition(listing)

    def fingerprint(self, file: FileInfo) -> str:
        return file.version

    def peek_columns(self, file: FileInfo, options: InputOptions, wanted: Sequence[str]) -> list[str]:
        assert isinstance(file, TableFile)
        return list(file.columns.names)

    def scan(
        self, file: FileInfo, options: InputOptions, rows: int, wanted: Sequence[str]
    ) -> Scan[pa.Schema]:
        assert isinstance(file, TableFile)
        schema = pa.schema(map(plain, file.columns))
        if file.live is None:
            return Scan({}, [], schema)
        stored = scan_parquet(file.path, self.storage, rows, peek=False)
        own = scan_parquet(file.path, self.storage, rows, peek=True).columns.schema  # with its field ids
        names = {
            column.name: field.name for column in file.columns for field in own if is_stored_as(column, field)
        }
        # One row, with the value for each column that the file lacks.
        template = pa.Table.from_pylist([file.live.constants], file.columns)
        dialect = {"int96_unit": stored.dialect["int96_unit"], "names": names, "template": _packed(template)}
        return Scan(dialect, _without_deleted_rows(stored.splits, file.live), schema)

    def schema(self, scans: Mapping[str, Scan[pa.Schema]], base: pa.Schema | None = None) -> pa.Schema:
        return next((scan.columns for scan in scans.values()), pa.schema([]))

    def describe(self, dialect: Mapping[str, Any]) -> str:
        return "a table's live rows"

    def read(
        self,
        path: str,
        dialect: Mapping[str, Any],
        split: Mapping[str, Any],
        schema: pa.Schema,
        columns: Sequence[str],
        partition_values: Mapping[str, str | None],
    ) -> Records:
        template = pa.ipc.open_stream(_unpack(dialect["template"])).read_all()
        used, names = set(map(fold, [*schema.names, *columns])), dialect["names"]
        fields = [field for field in template.schema if fold(field.name) in used]
        is_live = _unpack(split["live"]) if "live" in split else None
        stored = read_parquet(
            path,
            Dialect(format="parquet", int96_unit=dialect["int96_unit"]),
            split["first_row"],
            len(is_live) if is_live else split["rows"],
            self.storage,
            [names[field.name] for field in fields if field.name in names] or None,
        )
        if is_live:
            stored = stored.filter(pa.array(map(bool, is_live)))
        same_row, arrays = pa.repeat(0, stored.num_rows), {}
        for field in fields:
            name = field.name
            try:
                column = stored[names[name]] if name in names else template[name].take(same_row)
                arrays[name] = project(column, field) if name in names else column.cast(plain(field).type)
            except pa.ArrowException as error:
                raise InputError(
                    f"{path} does not fit the table's column {name!r}. {describe(error)}"
                ) from None
        cells = ArrowCells(path, pa.table(arrays or {"": same_row}), split["first_row"])
        return records_of(path, cells, list(arrays), split, schema, columns, partition_values)


def partitions_of(listing: TableListing, chosen: list[str] | DateRange | None) -> list[InputPartition]:
    """None at all for a partitioned table that is empty."""
    snapshot, wanted = listing.snapshot, selection(chosen, {})
    columns = short_hash(listing.columns.serialize().to_pybytes()).hex()
    found: dict[str, InputPartition] = {}
    for live in sorted(listing.files, key=lambda file: natural_order(file.path)):
        name = "/".join(
            f"{quote(key, safe='')}={NULL_FOLDER if value is None else quote(value, safe='')}"
            for key, value in live.partition.items()
        )
        own = relative_to(live.path, snapshot.table) if is_within(live.path, snapshot.table) else live.path
        version = short_hash(repr((own, live.size, live.deletes, live.constants, columns)).encode()).hex()
        file = InputFile(TableFile(live.path, live.size, version, listing.columns, live), own)
        found.setdefault(name, InputPartition(name, live.partition, [], snapshot)).files.append(file)
    if not (listing.files or listing.partition_keys):
        empty = InputFile(TableFile(snapshot.path, 0, columns, listing.columns, None), "no rows")
        found[""] = InputPartition("", {}, [empty], snapshot)
    names = sorted(found, key=natural_order)
    taken = [found[name] for name in names if wanted.takes(found[name].values)]
    if missing := wanted.missing([partition.values for partition in taken]):
        existing = did_you_mean("", filter(None, reversed(names)))
        raise MissingInputError(f"The table {snapshot.table} has no rows for {missing}. {existing}")
    return taken


def has_no_partition(listing: TableListing) -> MissingInputError:
    return MissingInputError(f"The table {listing.snapshot.table} has no partition yet.")


def _without_deleted_rows(splits: list[dict[str, Any]], file: LiveFile) -> list[dict[str, Any]]:
    """``first_row`` stays the place in the file, and ``rows`` counts the live ones."""
    if not file.deletes:
        return splits
    is_live = bytearray([1]) * sum(split["rows"] for split in splits)
    for row in file.deleted_rows():
        is_live[row] = 0
    masks = {one["first_row"]: is_live[one["first_row"] : one["first_row"] + one["rows"]] for one in splits}
    return [
        {"first_row": first, "rows": mask.count(1), "live": _pack(mask)}
        for first, mask in masks.items()
        if any(mask)
    ]


def _packed(table: pa.Table) -> str:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return _pack(sink.getvalue())


def _pack(data: Any) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
