"""Parquet, JSON and CSV files as a source."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.errors import ConfigError, InputError
from airflow_provider_rayllm.io.columns import fold
from airflow_provider_rayllm.io.sources.contract import InputPartition, Records, Scan, Source
from airflow_provider_rayllm.io.sources.documents.kinds import MAY_BE_DOCUMENTS
from airflow_provider_rayllm.io.sources.files.arrow import read_arrow, scan_arrow
from airflow_provider_rayllm.io.sources.files.detect import is_parquet
from airflow_provider_rayllm.io.sources.files.discovery import data_files, discover
from airflow_provider_rayllm.io.sources.files.names import MAY_BE_PROMPTS, format_by_name, is_text
from airflow_provider_rayllm.io.sources.files.pandas_index import index_values, with_the_index
from airflow_provider_rayllm.io.sources.files.parquet import read_parquet, scan_parquet
from airflow_provider_rayllm.io.sources.files.records import ArrowCells, TextCells, records_of
from airflow_provider_rayllm.io.sources.files.scan import Columns, Dialect
from airflow_provider_rayllm.io.sources.files.schema import check_fits, unify_schemas
from airflow_provider_rayllm.io.sources.files.text import read_text, scan_text
from airflow_provider_rayllm.io.storage.store import FileInfo
from airflow_provider_rayllm.spec.inputs import DateRange, InputOptions

_FORMAT_NAMES = {
    "parquet": "Parquet",
    "jsonl": "JSON Lines",
    "json": "JSON",
    "csv": "CSV",
    "text": "text",
    "arrow": "Arrow",
}
_COLUMNAR = ("parquet", "arrow")


class FileSource(Source[Columns]):
    def partitions(
        self,
        paths: list[str],
        options: InputOptions,
        chosen: list[str] | DateRange | None,
        exclude: Sequence[str],
    ) -> list[InputPartition]:
        if options.version is not None:
            raise ConfigError(f"input_options has a version, but {paths[0]} is not a Delta or Iceberg table.")
        return discover(paths, self.storage, partial(data_files, self.storage, options), chosen, exclude)

    def scan(self, file: FileInfo, options: InputOptions, rows: int, wanted: Sequence[str]) -> Scan[Columns]:
        return self._scan(file, options, rows, wanted, peek=False)

    def _scan(
        self, file: FileInfo, options: InputOptions, rows: int, wanted: Sequence[str], peek: bool
    ) -> Scan[Columns]:
        if (options.format or format_by_name(file.path)) == "arrow":
            return with_the_index(scan_arrow(file.path, self.storage, rows, peek), peek)
        scan = None
        if not is_parquet(file.path, b"", options):
            try:
                scan = scan_text(file.path, options, self.storage, rows, wanted, peek)
            except InputError as error:
                if options.format or not is_text(file.path):
                    raise
                raise InputError(f"{error}\n{MAY_BE_DOCUMENTS} {MAY_BE_PROMPTS}") from None
        return scan or with_the_index(scan_parquet(file.path, self.storage, rows, peek), peek)

    def schema(self, scans: Mapping[str, Scan[Columns]], base: pa.Schema | None = None) -> pa.Schema:
        return unify_schemas(scans, base)

    def read(
        self,
        path: str,
        dialect: Mapping[str, Any],
        split: Mapping[str, Any],
        schema: pa.Schema,
        columns: Sequence[str],
        partition_values: Mapping[str, str | None],
    ) -> Records:
        how = Dialect(**dialect)
        cells: ArrowCells | TextCells
        if how.format in _COLUMNAR:
            used = set(map(fold, [*schema.names, *columns, *partition_values]))
            names = [name for name in how.columns if fold(name) in used]
            only = names if 0 < len(names) < len(how.columns) else None
            read = read_parquet if how.format == "parquet" else read_arrow
            table = read(path, how, split["first_row"], split["rows"], self.storage, only)
            if how.index:
                name, start, step = how.index
                table = table.append_column(name, index_values(start, step, split["first_row"], len(table)))
                how.columns = [name, *how.columns]
            cells = ArrowCells(path, table, split["first_row"])
        else:
            cells = TextCells(path, read_text(path, how, split, self.storage))
        return records_of(path, cells, how.columns, split, schema, columns, partition_values)

    def peek_columns(self, file: FileInfo, options: InputOptions, wanted: Sequence[str]) -> list[str]:
        return list(self._scan(file, options, 2**62, wanted, peek=True).columns.schema.names)

    def check_fits(self, path: str, scan: Scan[Columns], schema: pa.Schema) -> None:
        check_fits(path, scan, schema)

    def describe(self, dialect: Mapping[str, Any]) -> str:
        how = Dialect(**dialect)
        parts = ["OpenAI batch" if how.openai_batch else _FORMAT_NAMES[how.format], how.compression]
        if how.format not in _COLUMNAR:
            parts.append(how.encoding)
        if how.format == "csv":
            parts.append(f"delimiter {how.delimiter!r}" if how.delimiter else "one column")
            parts += [None if how.quoted else "no quoting", how.escape and f"escapes with {how.escape}"]
            parts.append(f"header on line {how.header_line}" if how.header_line else "no header")
        return ", ".join(filter(None, parts))
