"""From paths, globs and a choice of partitions to the files that are read."""

import logging
import os
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from itertools import compress

from airflow_provider_rayllm.errors import ConfigError, MissingInputError, did_you_mean
from airflow_provider_rayllm.io.partitions import (
    Values,
    folder_values,
    is_partition_folder,
    natural_order,
    selection,
    trailing_values,
)
from airflow_provider_rayllm.io.sources.contract import InputFile, InputPartition
from airflow_provider_rayllm.io.sources.documents import kinds
from airflow_provider_rayllm.io.sources.files import names
from airflow_provider_rayllm.io.sources.files.descriptions import is_a_description, may_be_a_description
from airflow_provider_rayllm.io.sources.locations import Location, common_folder, locate
from airflow_provider_rayllm.io.storage.paths import (
    is_remote,
    is_within,
    join,
    name_of,
    normalize,
    parent_of,
    relative_to,
)
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import FileInfo, Store, UnavailableNameError
from airflow_provider_rayllm.io.tables.reading.recognize import refuse_tables_above, refuse_tables_among
from airflow_provider_rayllm.spec.inputs import DateRange, InputOptions

logger = logging.getLogger(__name__)


class _Search:
    """Lists a folder's files only once its partition is known to be wanted."""

    def __init__(
        self,
        root: str,
        storage: Store,
        partitions: list[str] | DateRange | None,
        exclude: Sequence[str],
        is_hidden: Callable[[str], bool],
    ) -> None:
        self._root, self._storage, self._is_hidden = root, storage, is_hidden
        self._root_values = trailing_values(root)
        self._exclude = [normalize(path) for path in exclude]
        self.selection = selection(partitions, self._root_values)
        self.passed_over: list[str] = []

    def values(self, folder: str) -> Values:
        return self._root_values | folder_values(relative_to(folder, self._root).split("/"))

    def files(self, source: Location) -> list[FileInfo]:
        if source.file:
            found = [source.file] if self.selection.takes(self.values(source.folder)) else []
        else:
            found = self._walk(source.folder, source.pattern)
        return [file for file in found if not self._is_excluded(file.path)]

    def _is_excluded(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self._exclude)

    def _walk(self, folder: str, pattern: tuple[str, ...], above: tuple[str, ...] = ()) -> list[FileInfo]:
        real = folder if is_remote(folder) else os.path.realpath(folder)
        if real in above or self._is_excluded(folder):  # links can form a loop
            return []
        verdict = self.selection.takes(self.values(folder))
        if verdict is False:
            self.passed_over.append(relative_to(folder, self._root) or name_of(folder))
            return []
        if verdict and not pattern and is_remote(folder):
            return self._whole_tree(folder)
        listing = self._storage.list_folder(folder)
        refuse_tables_among([*listing.folders, *(file.path for file in listing.files)])
        if pattern and join(folder, "metadata") in listing.folders:  # a glob may pass Iceberg's by
            refuse_tables_above(self._storage, [folder])
        if verdict is None and not listing.folders:
            self.passed_over.append(relative_to(folder, self._root))
        files = [file for file in listing.files if verdict and () in self._rests(pattern, name_of(file.path))]
        children = [
            (child, rest) for child in listing.folders for rest in self._rests(pattern, name_of(child))
        ]
        for found in map_calls(lambda child: self._walk(*child, (*above, real)), children):
            files += found
        return files

    def _whole_tree(self, folder: str) -> list[FileInfo]:
        files = [file for file in self._storage.list_tree(folder) if not self._is_excluded(file.path)]
        steps = {file: relative_to(file.path, folder).split("/") for file in files}
        refuse_tables_among(file.path for file in files if not any(map(names.is_hidden, steps[file][:-2])))
        return [file for file in files if not any(map(self._is_hidden, steps[file]))]

    def _rests(self, pattern: tuple[str, ...], name: str) -> list[tuple[str, ...]]:
        """What is left of a glob after ``name``, for each way in which it matches."""
        if self._is_hidden(name) and not (pattern and pattern[0][:1] == name[0]):
            return []
        if pattern in ((), ("**",)):
            return [()]
        if pattern[0] == "**":
            return [pattern, *self._rests(pattern[1:], name)]
        return [pattern[1:]] if name == pattern[0] or fnmatchcase(name, pattern[0]) else []


def discover(
    input_paths: list[str],
    storage: Store,
    choose: Callable[[Location, list[FileInfo]], list[FileInfo]],
    partitions: list[str] | DateRange | None,
    exclude: Sequence[str],
    is_hidden: Callable[[str], bool] = names.is_hidden,
    may_be_empty: bool = False,
) -> list[InputPartition]:
    """``choose`` tells which of the files that a path has are read."""
    sources = locate(input_paths, storage)
    refuse_tables_above(storage, (source.folder for source in sources))
    root = common_folder([source.folder for source in sources])
    search = _Search(root, storage, partitions, exclude, is_hidden)
    grouped: dict[str, dict[str, FileInfo]] = {}
    for source in sources:
        found = search.files(source)
        files = choose(source, found)
        is_deselected = partitions is not None and bool(found or search.passed_over or source.file)
        is_one_empty_of_many = len(sources) > 1 and bool(found) and not any(file.size for file in found)
        if not (files or is_deselected or is_one_empty_of_many or may_be_empty):
            raise _nothing_at(source, found, storage)
        for file in files:
            *folders, _ = relative_to(file.path, root).split("/")
            grouped.setdefault("/".join(filter(is_partition_folder, folders)), {})[file.path] = file
    result = [
        InputPartition(name, search.values(f"{root}/{name}"), _named(list(grouped[name].values()), root))
        for name in sorted(grouped, key=natural_order)
    ]
    if may_be_empty:
        return result
    if missing := search.selection.missing([partition.values for partition in result]):
        existing = sorted(filter(None, {*search.passed_over, *grouped}), key=natural_order, reverse=True)
        raise MissingInputError(
            f"{root or 'The input'} has no files for {missing}. {did_you_mean('', existing)}"
        )
    if not result:
        raise MissingInputError(f"The input has only empty files: {', '.join(input_paths[:10])}.")
    return result


def _partition_of(file: FileInfo) -> tuple[str, ...]:
    return tuple(filter(is_partition_folder, file.path.split("/")[:-1]))


def _without_descriptions(storage: Store, files: list[FileInfo]) -> list[FileInfo]:
    candidates = [file for file in files if may_be_a_description(file)]
    has_neighbours = len(candidates) < len(files)
    verdicts = map_calls(lambda file: is_a_description(storage, file, has_neighbours), candidates)
    if descriptions := set(compress(candidates, verdicts)):
        example = min(file.path for file in descriptions)
        logger.info("Skipping %d files that describe the data, such as %s", len(descriptions), example)
    return [file for file in files if file not in descriptions]


def data_files(
    storage: Store, options: InputOptions, source: Location, found: list[FileInfo]
) -> list[FileInfo]:
    files = [file for file in found if file.size]
    if source.file:
        _refuse_whole_files(files, options, are_named=True)
        return files
    files = _without_descriptions(storage, [file for file in files if not names.is_never_data(file.path)])
    suffix = source.pattern[-1].rpartition(".")[2] if source.names_its_files else None

    def is_sure(file: FileInfo) -> bool:
        is_asked_for = options.format == "text" and names.is_text(file.path)
        return is_asked_for or names.is_data(file.path) or file.path.endswith(f".{suffix}")

    # The choice is made for each partition, so that a daily run and a backfill read the same files.
    with_data = {_partition_of(file) for file in files if is_sure(file)}
    kept: list[FileInfo] = []
    skipped: list[FileInfo] = []
    for file in files:
        is_a_fallback = _partition_of(file) not in with_data and names.may_be_data(
            file.path, bool(options.format)
        )
        (kept if is_sure(file) or is_a_fallback else skipped).append(file)
    if kept and skipped:
        logger.warning(
            "Skipping %d files that are not named like data, such as %s%s",
            len(skipped),
            skipped[0].path,
            f". {kinds.MAY_BE_DOCUMENTS}" if kinds.format_for(skipped[0].path) == "documents" else "",
        )
    not_empty = set(map(_partition_of, files))
    kept += (
        file for file in found if _partition_of(file) not in not_empty and names.stands_for_no_rows(file.path)
    )
    _refuse_whole_files(kept or skipped, options, are_named=bool(kept))
    return kept


def _refuse_whole_files(files: list[FileInfo], options: InputOptions, are_named: bool) -> None:
    """A text file may be a table, which only its columns tell."""
    for path in (file.path for file in files if not options.format):
        if (wanted := kinds.format_for(path)) and kinds.extension_of(path) not in kinds.PLAIN:
            # The table that names a folder's images may be yet to arrive.
            raise (ConfigError if are_named or wanted == "documents" else MissingInputError)(
                f"{path} is no table. To make a row of each {'page' if wanted == 'pages' else 'file'}, set "
                f'input_options={{"format": "{wanted}"}}. If it does hold a table, set that format.'
            )


def _named(files: list[FileInfo], root: str) -> list[InputFile]:
    named: dict[str, FileInfo] = {}
    for file in sorted(files, key=lambda file: file.path):
        *folders, own = relative_to(file.path, root).split("/")
        name = "/".join([*(folder for folder in folders if not is_partition_folder(folder)), own])
        named[relative_to(file.path, root) if name in named else name] = file
    return [InputFile(named[name], name) for name in sorted(named, key=natural_order)]


def _nothing_at(source: Location, found: list[FileInfo], storage: Store) -> MissingInputError:
    if source.file and found:
        return MissingInputError(f"{source.path} is empty.")
    if found:
        shown = ", ".join(name_of(file.path) for file in found[:10])
        return MissingInputError(
            f"{source.path} has no data: its files are empty, describe data, or are not named like it "
            f"({shown}). To read other names, set format in input_options."
        )
    folder, name = source.folder, source.pattern[0] if source.pattern else ""
    while True:
        try:
            listing = storage.list_folder(folder)
        except UnavailableNameError:  # the role may be limited to the input's prefix
            return MissingInputError(f"There is no input at {source.path}.")
        children = [
            *(f"{name_of(child)}/" for child in listing.folders),
            *(name_of(file.path) for file in listing.files),
        ]
        if children or folder == "/" or parent_of(folder).endswith(":/"):
            break
        folder, name = parent_of(folder), name_of(folder)
    return MissingInputError(
        f"There is no input at {source.path}. Looked in {folder}. {did_you_mean(name, children)}"
    )
