"""A Delta table's live files and deletion vectors, from deltalake."""

import functools
import json
import re
import threading
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from airflow_provider_rayllm.errors import InputError, MissingInputError
from airflow_provider_rayllm.io.storage.paths import is_remote, join, normalize, path_of, split_bucket
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.io.tables.delta import open_delta
from airflow_provider_rayllm.io.tables.reading.listing import LiveFile, TableListing, partition_text
from airflow_provider_rayllm.io.tables.reading.projection import known_as
from airflow_provider_rayllm.io.tables.types import with_children
from airflow_provider_rayllm.spec.inputs import InputOptions
from airflow_provider_rayllm.spec.tables import Snapshot

# A later deltalake may open a table whose files need more than `projection` does.
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
}


def list_table(storage: Store, path: str, options: InputOptions) -> TableListing:
    path = normalize(path)
    table = _open(storage, path, options.version)
    metadata, vectors = table.metadata(), _DeletionVectors(table)
    actions = pa.table(table.get_add_actions())
    used = [
        name
        for name in ("path", "size_bytes", "partition", "deletion_vector")
        if name in actions.schema.names
    ]

    def live_file(action: dict[str, Any]) -> LiveFile:
        name, values = action["path"], action.get("partition") or {}
        vector = action.get("deletion_vector")
        return LiveFile(
            _located(name, path),
            action["size_bytes"],
            {key: partition_text(values[key]) for key in metadata.partition_columns},
            values,
            [json.dumps(vector, sort_keys=True)] if vector else [],
            functools.partial(vectors.deleted_rows, name, vector["cardinality"]) if vector else tuple,
        )

    mode = metadata.configuration.get("delta.columnMapping.mode", "none")
    return TableListing(
        Snapshot(table=path, table_id=metadata.id, path=path, version=table.version(), order=table.version()),
        pa.schema(_as_stored(field, mode) for field in pa.schema(table.schema().to_arrow())),
        metadata.partition_columns,
        list(map(live_file, actions.select(used).to_pylist())),
    )


def _located(uri: str, root: str) -> str:
    """A clone's log names files outside its folder. A scheme that we lack, such as dbfs:/, is refused."""
    if scheme := re.match("([A-Za-z][A-Za-z0-9+.-]*):/", uri):
        return path_of(re.sub(f"^{re.escape(scheme[0])}(?!/)", f"{scheme[1]}:///", unquote(uri)))
    if uri.startswith("/"):
        return (split_bucket(root)[0] if is_remote(root) else "") + unquote(uri)
    return join(root, unquote(uri))


def _open(storage: Store, path: str, version: int | None) -> DeltaTable:
    which = "" if version is None else f" in version {version}"
    try:
        table = open_delta(storage, path, version)
    except DeltaError as error:  # a store that fails raises OSError
        raise InputError(f"deltalake cannot read the Delta table {path}{which}: {error}") from None
    if table is None:
        raise MissingInputError(f"There is no Delta table at {path}{which}.")
    if unknown := set(table.protocol().reader_features or ()) - _READER_FEATURES:
        raise InputError(
            f"The Delta table {path} has the feature {', '.join(sorted(unknown))}, which cannot be read. "
            "Drop the feature, or copy the rows to a table without it."
        )
    return table


def _as_stored(field: pa.Field, mode: str) -> pa.Field:
    notes = field.metadata if field.metadata and mode != "none" else {}
    return known_as(
        field.with_type(with_children(field.type, lambda child: _as_stored(child, mode))),
        notes.get(b"delta.columnMapping.id") if mode == "id" else None,
        [notes.get(b"delta.columnMapping.physicalName", field.name.encode()).decode()],
    )


class _DeletionVectors:
    """deltalake reads them all at once, so that waits until a file that has one is scanned."""

    def __init__(self, table: DeltaTable) -> None:
        self._table, self._lock = table, threading.Lock()
        self._root = path_of(unquote(table.table_uri))

    @functools.cached_property
    def _masks(self) -> dict[str, pa.Scalar]:
        found = pa.table(self._table.deletion_vectors())
        names = [_located(uri, self._root) for uri in found["filepath"].to_pylist()]
        return dict(zip(names, found["selection_vector"], strict=True))

    def deleted_rows(self, name: str, count: int) -> list[int]:
        with self._lock:
            mask = self._masks.get(_located(name, self._root))
        rows: list[int] = [] if mask is None else pc.indices_nonzero(pc.invert(mask.values)).to_pylist()
        if len(rows) != count:
            raise InputError(f"The log deletes {count} rows of {name}, but deltalake finds {len(rows)}.")
        return rows
