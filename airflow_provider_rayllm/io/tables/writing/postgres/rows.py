"""A partition's rows in a table, and its line in the ledger, which says what was last committed there."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from psycopg import sql
from psycopg.types.json import Jsonb

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.tables.writing.postgres.encoding import Encoder, hash_on_the_server
from airflow_provider_rayllm.io.tables.writing.postgres.table import Table
from airflow_provider_rayllm.io.tables.writing.row_set import RowSet

_BATCH_BYTES = 2 * 2**20
_BATCHES_AHEAD = 16  # they keep the server busy while the next file is read
_ROWS_DELETED_AT_ONCE = 50_000
_MOST_FORMER_BYTES = 8 * 4_000_000
_PLACED_HASH = np.dtype([("hash", "V8"), ("table", ">u4"), ("block", ">u4"), ("line", ">u2")])


@dataclass(frozen=True)
class Commit:
    folder: str
    files: int
    """The mark of the output's files."""
    columns: list[str]
    rows: RowSet
    former: RowSet
    """Those that earlier commits had, the latest first. A restore of the table alone brings them back."""


@dataclass(frozen=True)
class Present:
    rows: RowSet
    places: Any
    """Where each lies, which holds for as long as the transaction."""


class PartitionRows:
    def __init__(self, table: Table, values: Mapping[str, Any]) -> None:
        """``values`` are by the table's names."""
        self._table, self._values, self._keys = table, values, sorted(values)
        self._id = Jsonb({key: None if value is None else str(value) for key, value in values.items()})

    def _on_the_ledger(self, statement: str, *values: Any) -> Any:
        query = sql.SQL(statement).format(self._table.ledger)
        return self._table.connection.execute(query, values, binary=True)

    def last_commit(self) -> Commit | None:
        query = "SELECT folder, files, columns, hashes, former FROM {} WHERE partition = $1"
        found = self._table.has_a_ledger and self._on_the_ledger(query, self._id).fetchone()
        if not (found and found[0]):
            return None
        return Commit(found[0], found[1], found[2], *map(RowSet.from_bytes, found[3:]))

    def other_keys(self) -> list[str] | None:
        """By which the rows that it has were committed, if not by ours."""
        query = "SELECT keys FROM {} WHERE keys <> $1::text[] LIMIT 1"
        found = self._table.has_a_ledger and self._on_the_ledger(query, self._keys).fetchone()
        has_rows = found and self._table.value(sql.SQL("SELECT true FROM {} LIMIT 1").format(self._table.sql))
        return found[0] if has_rows else None

    def lock(self) -> None:
        """Fails the transaction if a rival has committed the partition since that began."""
        self._on_the_ledger(
            "INSERT INTO {} (partition, keys) VALUES ($1, $2::text[]) "
            "ON CONFLICT (partition) DO UPDATE SET keys = excluded.keys",
            self._id,
            self._keys,
        )

    def record(self, commit: Commit) -> None:
        self._on_the_ledger("DELETE FROM {} WHERE keys <> $1::text[]", self._keys)
        self._on_the_ledger(
            "UPDATE {} SET folder = $2, files = $3, columns = $4::text[], hashes = $5, former = $6 "
            "WHERE partition = $1",
            *(self._id, commit.folder, commit.files, commit.columns, commit.rows.to_bytes()),
            commit.former.to_bytes()[:_MOST_FORMER_BYTES],
        )

    def present(self, names: Collection[str]) -> Present:
        """Hashed over these columns alone, so that users may add their own."""
        table, tests, values = self._table, [sql.SQL("true").format()], []
        for key, value in self._values.items():
            values += [] if value is None else [value]
            test = "{} IS NULL" if value is None else "{} = ${}"
            # A key that the table has yet to get is null in all rows.
            column = sql.Identifier(key) if key in table.columns else sql.NULL
            tests.append(sql.SQL(test).format(column, sql.SQL(str(len(values)))))
        query = sql.SQL(
            "SELECT string_agg({} || oidsend(tableoid) || tidsend(ctid), '') FROM {} WHERE {}"
        ).format(
            hash_on_the_server([table.columns[name] for name in names if name in table.columns]),
            table.sql,
            sql.SQL(" AND ").join(tests),
        )
        found = np.frombuffer((table.exists and table.value(query, *values)) or b"", _PLACED_HASH)
        # So that equal rows have the same numbers in each reading.
        found = found[np.lexsort([found["line"], found["block"], found["table"]])]
        return Present(RowSet.numbered(found["hash"].tobytes()), found)

    def delete(self, present: Present, kept: RowSet) -> int:
        places = present.places[present.rows.are_missing_from(kept).to_numpy(zero_copy_only=False)]
        statement = sql.SQL("DELETE FROM {} WHERE tableoid = $1::oid AND ctid = ANY($2::text[]::tid[])")
        for part in np.unique(places["table"]).tolist():
            own = places[places["table"] == part]
            for start in range(0, len(own), _ROWS_DELETED_AT_ONCE):
                some = own[start : start + _ROWS_DELETED_AT_ONCE][["block", "line"]].tolist()
                ids = [f"({block},{line})" for block, line in some]
                cursor = self._table.connection.execute(statement.format(self._table.sql), [part, ids])
                self._require(cursor.rowcount == len(ids), "deleted")
        return len(places)

    def insert(self, encoder: Encoder, tables: Iterable[pa.Table]) -> bytes:
        """Returns the rows' hashes. The server takes one batch while the next is encoded."""
        statement = self._table.copy_statement([column.name for column in encoder.columns.values()])

        def send(data: list[bytes | memoryview], rows: int) -> None:
            cursor = self._table.connection.cursor()
            with cursor.copy(statement) as copy:
                for part in data:
                    copy.write(part)
            self._require(cursor.rowcount == rows, "inserted")

        hashes, sending = bytearray(), list[Future[None]]()
        with ThreadPoolExecutor(1) as thread:
            for batch in batches(tables):
                cells = encoder.cells(batch)
                hashes += encoder.hashes(cells)
                sending.append(thread.submit(send, encoder.copy_data(cells), len(batch)))
                if len(sending) > _BATCHES_AHEAD:
                    sending.pop(0).result()
            for one in sending:
                one.result()
        return bytes(hashes)

    def as_stored(self, sent: RowSet, names: Collection[str]) -> RowSet:
        """A user's trigger may edit rows on their way in, and they are still ours."""
        if not self._table.has_triggers():
            return sent
        stored = self.present(names).rows
        self._require(len(stored) == len(sent), "inserted as they are")
        return stored

    def _require(self, is_done: bool, what: str) -> None:
        if not is_done:
            raise ConfigError(
                f"output_table: a trigger or a rule of {self._table.name} keeps rows from being {what}. Drop "
                "it, or choose another table."
            )


def batches(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    for table in filter(len, tables):
        yield from filter(len, table.to_batches(_BATCH_BYTES * len(table) // (table.nbytes + 1) + 1))
