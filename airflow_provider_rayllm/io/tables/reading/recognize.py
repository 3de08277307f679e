"""Tells a table from a folder of files, without its library. A table's folder also holds deleted rows."""

import re
from collections.abc import Iterable
from contextlib import suppress

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.partitions import is_partition_folder
from airflow_provider_rayllm.io.storage.paths import join, name_of, parent_of
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import RefusedError, Store

METADATA_FILE = re.compile(r"(v\d+|\d{5,}-[0-9a-f-]{36})(\.gz)?\.metadata\.json")
_FORMAT_OF_FOLDER = {"_delta_log": "delta", ".hoodie": "hudi", "metadata": "iceberg"}
_SIGN = re.compile(
    r"(.*?)/(?:(?P<delta>_delta_log)(?:/|$)|(?P<hudi>\.hoodie)(?:/|$|_partition_metadata)"
    rf"|(?P<iceberg>metadata)/{METADATA_FILE.pattern}$)"
)


def format_at(storage: Store, folder: str) -> str | None:
    """Of the table whose root is ``folder``."""
    for name, table_format in _FORMAT_OF_FOLDER.items():
        with suppress(RefusedError):  # the job may have rights to its own files only
            if any(_SIGN.match(file.path) for file in storage.list_folder(join(folder, name)).files):
                return table_format
    return None


def refuse_tables_among(paths: Iterable[str]) -> None:
    """For the files and folders that a walk comes by."""
    for found in filter(None, map(_SIGN.match, paths)):
        raise not_as_files(found[1], next(name for name, text in found.groupdict().items() if text))


def refuse_tables_above(storage: Store, folders: Iterable[str]) -> None:
    """For an input that names a table's partition or file."""
    roots = set()
    for folder in folders:
        roots.add(folder)
        while _may_be_inside(name_of(folder)) and not parent_of(folder).endswith(":/"):
            roots.add(folder := parent_of(folder))

    def check(root: str) -> None:
        if table_format := format_at(storage, root):
            raise not_as_files(root, table_format)

    map_calls(check, sorted(roots))


def _may_be_inside(name: str) -> bool:
    """Where it does not use partition folders, Delta spreads its files over folders of two letters."""
    return is_partition_folder(name) or name in ("data", "metadata", "_change_data") or len(name) == 2


def not_as_files(root: str, table_format: str) -> InputError:
    if table_format == "hudi":
        return InputError(
            f"{root} belongs to a Hudi table, which cannot be read. Export its rows to Parquet, or convert "
            "it to Delta or Iceberg."
        )
    return InputError(
        f"{root} is a table in the {table_format.title()} format, whose files also hold deleted and replaced "
        "rows. Give the table itself as the one input_path, and choose its rows with partitions or filters."
    )
