"""The formats ``documents``, ``pages`` and ``files`` as a source.

It lists the documents, and scans and reads the bundles that `planner.documents.bundling` puts in their place.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.errors import InputError, MissingInputError
from airflow_provider_rayllm.io.media.expected import ListedFile
from airflow_provider_rayllm.io.sources.contract import InputPartition, Records, Scan, Source
from airflow_provider_rayllm.io.sources.documents import kinds
from airflow_provider_rayllm.io.sources.documents.bundle import (
    SCHEMA,
    format_of,
    is_a_bundle,
    members_of,
    opened,
    read_rows,
)
from airflow_provider_rayllm.io.sources.files.discovery import discover
from airflow_provider_rayllm.io.sources.files.encoding import named_encoding
from airflow_provider_rayllm.io.sources.files.limits import SLICE_BYTES
from airflow_provider_rayllm.io.sources.files.names import is_unfinished
from airflow_provider_rayllm.io.sources.files.records import ArrowCells, records_of
from airflow_provider_rayllm.io.sources.locations import Location, common_folder
from airflow_provider_rayllm.io.storage.paths import name_of
from airflow_provider_rayllm.io.storage.store import FileInfo
from airflow_provider_rayllm.spec.inputs import DateRange, InputOptions

log = logging.getLogger(__name__)

_COLUMNS = {"documents": ["path", "text"], "pages": ["path", "page", "text", "image"], "files": ["path"]}


class DocumentSource(Source[pa.Schema]):
    files_can_change = False

    def recognizes(self, path: str, options: InputOptions) -> bool:
        return options.reads_whole_files

    def partitions(
        self,
        paths: list[str],
        options: InputOptions,
        chosen: list[str] | DateRange | None,
        exclude: Sequence[str],
        may_be_empty: bool = False,
    ) -> list[InputPartition]:
        if options.encoding:
            named_encoding(options.encoding)
        folders, skipped = set[str](), list[FileInfo]()

        def choose(place: Location, found: list[FileInfo]) -> list[FileInfo]:
            folders.add(place.folder)
            taken, others = _sorted_out(place, found, options)
            if others and not (taken or may_be_empty):
                raise MissingInputError(f"{place.path} has only {_of_other_kinds(others, options)}")
            skipped.extend(others)
            return taken

        partitions = discover(paths, self.storage, choose, chosen, exclude, kinds.is_hidden, may_be_empty)
        if skipped:
            log.warning("Skipping %s", _of_other_kinds(skipped, options))
        # An image or a recording is looked for in each of the input's folders, and two may have the name.
        root = "" if options.format == "files" and len(folders) > 1 else common_folder(list(folders))
        return [replace(partition, root=root) for partition in partitions]

    def peek_columns(self, file: FileInfo, options: InputOptions, wanted: Sequence[str]) -> list[str]:
        return _COLUMNS[str(options.format)]

    def scan(
        self, file: FileInfo, options: InputOptions, rows: int, wanted: Sequence[str]
    ) -> Scan[pa.Schema]:
        with opened(self.storage, file.path) as bundle:
            total, groups = (
                bundle.metadata.num_rows,
                map(bundle.metadata.row_group, range(bundle.num_row_groups)),
            )
            step = min(rows, SLICE_BYTES * total // sum(group.total_byte_size for group in groups) or 1)
        return Scan(
            {"bundle_of": format_of(file.path)},
            [{"first_row": first, "rows": min(step, total - first)} for first in range(0, total, step)],
            pa.schema(map(SCHEMA.field, _COLUMNS[format_of(file.path)])),
        )

    def schema(self, scans: Mapping[str, Scan[pa.Schema]], base: pa.Schema | None = None) -> pa.Schema:
        return next((scan.columns for scan in scans.values()), pa.schema([]))

    def read(
        self,
        path: str,
        dialect: Mapping[str, Any],
        split: Mapping[str, Any],
        schema: pa.Schema,
        columns: Sequence[str],
        partition_values: Mapping[str, str | None],
    ) -> Records:
        names, first_row = _COLUMNS[dialect["bundle_of"]], split["first_row"]
        of_files = ListedFile._fields if dialect["bundle_of"] == "files" else ()
        table = read_rows(self.storage, path, list({*names, "error", *of_files}), first_row, split["rows"])
        cells = ArrowCells(path, table.select(names), first_row)
        cells.errors = {row: error for row, error in enumerate(table["error"].to_pylist()) if error}
        records = records_of(path, cells, names, split, schema, columns, partition_values)
        if of_files:
            records.files = list(map(ListedFile, *(table[name].to_pylist() for name in of_files)))
        return records

    def describe(self, dialect: Mapping[str, Any]) -> str:
        return str(dialect["bundle_of"])

    def fingerprint(self, file: FileInfo) -> str:
        return name_of(file.path) if is_a_bundle(file.path) else super().fingerprint(file)

    def originals(self, path: str) -> Iterator[FileInfo | None]:
        try:
            return (self.stat(member.location) for member in members_of(self.storage, path))
        except InputError:
            return iter([None])


def _sorted_out(
    place: Location, found: list[FileInfo], options: InputOptions
) -> tuple[list[FileInfo], list[FileInfo]]:
    """The files that are taken, and those that are of other kinds."""
    if place.names_its_files:
        return found, []
    taken, others, known = list[FileInfo](), list[FileInfo](), kinds.TAKEN.get(str(options.format))
    for file in found:
        is_taken = kinds.extension_of(file.path) in known if known else not is_unfinished(file.path)
        (taken if is_taken else others).append(file)
    return taken, others


def _of_other_kinds(files: list[FileInfo], options: InputOptions) -> str:
    counts = Counter(kinds.extension_of(file.path) for file in files).most_common(10)
    shown = ", ".join(f"{count} {f'.{kind}' if kind else 'with no extension'}" for kind, count in counts)
    return (
        f"{len(files)} file(s) that the format {options.format!r} does not read ({shown}), such as "
        f"{files[0].path}. Save them as PDF, or name text files with a glob such as **/*.log. For images and "
        "audio, the format is 'files'."
    )
