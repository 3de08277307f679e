"""deltalake cannot send an ACL, tags or a storage class. So the job's `Store` writes its files again."""

import json
import re
from contextlib import suppress
from urllib.parse import unquote

from airflow_provider_rayllm.io.storage.paths import join, name_of
from airflow_provider_rayllm.io.storage.store import LACKS_HEADERS, Store, WriteConflictError

CREATED = ("rayllm.created", 0)
"""The mark of a first commit that a job has made."""


def add_headers(storage: Store, table: str, mark: tuple[str, int]) -> None:
    """To the files of the commit that has this mark, and of the table's creation just before it."""
    if LACKS_HEADERS not in storage.options_for(table):
        return
    log = [file.path for file in storage.list_folder(join(table, "_delta_log")).files]
    for commit in reversed([path for path in log if re.fullmatch(r"\d+\.json", name_of(path))]):
        data, _ = storage.read(commit) or (b"", "")
        actions = [pair for line in data.splitlines() if line for pair in json.loads(line).items()]
        if mark not in [(one["appId"], one["version"]) for kind, one in actions if kind == "txn"]:
            continue
        files = [join(table, unquote(one["path"])) for kind, one in actions if kind in ("add", "cdc")]
        files += (of_its_version := [path for path in log if path.startswith(commit.removesuffix("json"))])
        if any(".checkpoint." in name_of(path) for path in of_its_version):
            files.append(join(table, "_delta_log/_last_checkpoint"))
        for path in files:
            with suppress(WriteConflictError):  # another writer has replaced or removed it since
                if found := storage.read(path):
                    storage.write(path, *found)
        if name_of(commit) == f"{1:020}.json":
            add_headers(storage, table, CREATED)
        return
