"""Reads Delta and Iceberg tables, and writes those and Postgres. Their libraries are extras."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider_rayllm.errors import ConfigError, RayLLMError, StorageError, describe
from airflow_provider_rayllm.io.storage.store import WriteConflictError
from airflow_provider_rayllm.spec.tables import without_passwords


@contextmanager
def explained(action: str, table_format: str, table: str) -> Iterator[None]:
    """Round every use of a table's library, its import included."""
    failure = f"Cannot {action} the {table_format.title()} table {table}"
    try:
        yield
    except (RayLLMError, WriteConflictError):
        raise
    except ImportError as error:
        raise ConfigError(
            f"{failure}: {error}. Run `pip install 'airflow-provider-rayllm[{table_format}]'` where the "
            "job's driver runs, which on a cluster is the head node."
        ) from None
    except Exception as error:  # each catalog and each store has exceptions of its own
        raise StorageError(
            f"{failure}: {without_passwords(describe(error))}", code="storage_failed"
        ) from None
