"""Splits the user's paths into a folder and a glob below it."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile

from airflow_provider_rayllm.io.storage.paths import normalize, parent_of
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import FileInfo, Store

_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Location:
    """One of the user's paths."""

    path: str
    folder: str
    pattern: tuple[str, ...] = ()
    file: FileInfo | None = None

    @property
    def names_its_files(self) -> bool:
        return self.file is not None or (bool(self.pattern) and not self.pattern[-1].endswith("*"))


def _locate(given: str, storage: Store) -> Location:
    path = normalize(given)
    if file := storage.stat(path):
        return Location(path, parent_of(path), file=file)
    parts = path.split("/")
    fixed = len(list(takewhile(lambda part: not _WILDCARD.search(part), parts)))
    while fixed < len(parts) and "*" not in parts[fixed]:
        # A real folder may have brackets or a question mark in its name.
        listing = storage.list_folder("/".join(parts[: fixed + 1]))
        if _WILDCARD.search(parts[fixed]) and not (listing.files or listing.folders):
            break
        fixed += 1
    return Location(path, "/".join(parts[:fixed]) or "/", tuple(parts[fixed:]))


def locate(input_paths: list[str], storage: Store) -> list[Location]:
    return map_calls(lambda path: _locate(path, storage), input_paths)


def common_folder(folders: list[str]) -> str:
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def input_folders(input_paths: list[str], storage: Store) -> list[str]:
    return list(dict.fromkeys(place.folder for place in locate(input_paths, storage)))


def without_globs(input_path: str | list[str]) -> set[str]:
    paths = [input_path] if isinstance(input_path, str) else input_path
    steps = (normalize(path).split("/") for path in paths)
    return {"/".join(takewhile(lambda step: not _WILDCARD.search(step), one)) for one in steps}


def folder_above(file: str, inputs: Collection[str]) -> str:
    """Which of `input_folders` holds the file, by the names alone. ``inputs`` are `without_globs`."""
    steps = file.split("/")[:-1]
    above = ("/".join(steps[:depth]) for depth in range(len(steps), 1, -1))
    return next((folder for folder in above if folder in inputs), "/".join(steps))
