"""A Delta table, opened with the job's own credentials."""

from deltalake import DeltaTable
from deltalake.exceptions import TableNotFoundError

from airflow_provider_rayllm.io.storage.store import Store


def open_delta(storage: Store, path: str, version: int | None = None) -> DeltaTable | None:
    try:
        return DeltaTable(path, version, storage_options=storage.options_for(path))
    except TableNotFoundError:
        return None
