"""Files that describe the data beside them. It takes both the name and the content to tell one."""

import json
import re

from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.storage.paths import name_of
from airflow_provider_rayllm.io.storage.store import FileInfo, Store

# Redshift puts the export's prefix before "manifest".
_OF_A_LIST = re.compile(r".*manifest(\.json|\.csv|\.txt)?|(.*[._-])?schema\.json")
_OF_AN_OBJECT = re.compile(
    r"(dataset_infos?|dataset_dict|state|(.*[._-])?metadata|datapackage|croissant)\.json"
)
_ADDRESS = re.compile(rb"\w+://\S+")


def may_be_a_description(file: FileInfo) -> bool:
    name = name_of(file.path).lower()
    return file.size <= limits.MAX_RECORD_BYTES and bool(
        _OF_A_LIST.fullmatch(name) or _OF_AN_OBJECT.fullmatch(name)
    )


def is_a_description(storage: Store, file: FileInfo, has_neighbours: bool) -> bool:
    """A list in a file on its own may be the rows, as in a manifest of images."""
    may_be_a_list = has_neighbours and bool(_OF_A_LIST.fullmatch(name_of(file.path).lower()))
    data, _ = storage.read(file.path) or (b"", "")
    try:
        return isinstance(json.loads(data), dict) or may_be_a_list
    except (ValueError, RecursionError):  # Athena's is a path on each line
        return may_be_a_list and all(map(_ADDRESS.fullmatch, data.splitlines()))
