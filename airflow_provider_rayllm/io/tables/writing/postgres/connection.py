"""Reaches the server, waits out its outages, and explains its refusals."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import psycopg
from psycopg import IsolationLevel, errors, pq
from psycopg.conninfo import make_conninfo

from airflow_provider_rayllm.errors import ConfigError, RayLLMError, StorageError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.storage.store import RefusedError

Result = TypeVar("Result")
Connection = psycopg.Connection[tuple[Any, ...]]

_NAME_A_SERVER = ("PGHOST", "PGHOSTADDR", "PGSERVICE", "PGDATABASE")
_DEFAULTS = {
    "fallback_application_name": "rayllm",
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
}
# A lost connection, a rival's transaction, a lock and a restart.
_PASSING_STATES = ("08", "40", "55P03", "57P")
# Readers queue behind a change of columns that waits for its lock, and a dead machine must let its locks go.
_IN_A_TRANSACTION = """
    SET LOCAL lock_timeout = '5s';
    SET LOCAL idle_in_transaction_session_timeout = 0;
    SET LOCAL tcp_keepalives_idle = 30;
    SET LOCAL tcp_keepalives_interval = 10
"""


class Server:
    def __init__(self, storage: Storage, table: str) -> None:
        self._storage, self._failure = storage, f"Cannot write the Postgres table {table}"
        login = storage.access.secrets.postgres
        if not login and not any(map(os.environ.get, _NAME_A_SERVER)):
            raise ConfigError(
                f"{self._failure}: no server is named. Give the operator postgres_conn_id, or set libpq's "
                "variables, such as PGHOST, where the job's driver runs."
            )
        try:
            self._address = make_conninfo("", **(_DEFAULTS | login | {"client_encoding": "UTF8"}))
        except psycopg.Error as error:
            raise ConfigError(f"{self._failure}: {self._text(error)}. Mend the connection's extra.") from None

    def run(self, work: Callable[[Connection], Result]) -> Result:
        """On a connection of its own, and again from the start after a failure that may pass."""

        def once() -> Result:
            try:
                with self._storage.with_retries(self._connect) as connection:
                    return work(connection)
            except StorageError as error:  # it has had its tries
                raise RefusedError(str(error), code=error.code) from None
            except psycopg.Error as error:
                raise self._explained(error) from None

        return self._storage.with_retries(once)

    def _connect(self, was_up: bool = False) -> Connection:
        try:
            # With $1 for values, a % in a name means nothing. Poolers lose prepared statements.
            return psycopg.connect(
                self._address, autocommit=True, cursor_factory=psycopg.RawCursor, prepare_threshold=None
            )
        except psycopg.Error as error:
            text = f"{self._failure}: {self._text(error)}. Check the server and the login."
        # A failed login has no code. If the server was up before and after it, waiting will not help.
        if pq.PGconn.ping(self._address.encode()) in (pq.Ping.REJECT, pq.Ping.NO_RESPONSE):
            raise StorageError(text)
        if was_up:
            raise RefusedError(text)
        return self._connect(was_up=True)

    def _explained(self, error: psycopg.Error) -> RayLLMError:
        text = f"{self._failure}: {self._text(error)}."
        if isinstance(error, errors.InsufficientPrivilege):
            return ConfigError(
                f"{text} The job's role must select, insert and delete rows. It must own the table to add a "
                "column, and needs CREATE on the schema in its first run."
            )
        if isinstance(error, psycopg.OperationalError):
            may_pass = error.sqlstate is None or error.sqlstate.startswith(_PASSING_STATES)
            return (StorageError if may_pass else RefusedError)(text)
        return ConfigError(f"{text} Change that in the database or the input, or choose another table.")

    def _text(self, error: psycopg.Error) -> str:
        parts = error.diag.message_primary or str(error), error.diag.message_detail, error.diag.message_hint
        text = ". ".join(" ".join(part.split()).rstrip(".") for part in parts if part)
        return self._storage.access.secrets.redact(text)[:1000]


@contextmanager
def transaction(connection: Connection, sees_one_state: bool = True) -> Iterator[None]:
    connection.isolation_level = (
        IsolationLevel.REPEATABLE_READ if sees_one_state else IsolationLevel.READ_COMMITTED
    )
    with connection.transaction():
        connection.execute(_IN_A_TRANSACTION)
        yield
