"""A table's columns: what it has, what a job adds, and what keeps a job from writing."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa
from psycopg import errors, sql

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.columns import align
from airflow_provider_rayllm.io.tables.writing.postgres.connection import Connection, transaction
from airflow_provider_rayllm.io.tables.writing.postgres.types import Column, declaration
from airflow_provider_rayllm.spec.tables import NAME_BYTES, postgres_name

ANY_SIZE = 0
VectorSizes = Mapping[str, int | None]
"""For each column of vectors, with ``None`` while only the answers can tell."""

_AWAITS_ITS_SIZE = "rayllm gives this column the size of its first vector"
_LOCK_FOR_DEFINITIONS = int.from_bytes(b"rayllm")
_COLUMNS = """
    SELECT attname, format_type(atttypid, atttypmod), coalesce(item.typname, own.typname), item.oid,
        atttypmod, ARRAY[nspname, proname]::text[], attnotnull, atthasdef OR attidentity <> '',
        col_description(attrelid, attnum)
    FROM pg_attribute
    JOIN pg_type own ON own.oid = atttypid
    LEFT JOIN pg_type item ON item.typarray = own.oid
    LEFT JOIN pg_proc ON pg_proc.oid = own.typsend
    LEFT JOIN pg_namespace ON pg_namespace.oid = pronamespace
    WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
    ORDER BY attnum
"""
_FORBIDDEN_SEQUENCE = """
    SELECT refobjid::regclass::text FROM pg_depend
    JOIN pg_attrdef ON classid = 'pg_attrdef'::regclass AND objid = pg_attrdef.oid
    JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
    JOIN pg_class ON refclassid = 'pg_class'::regclass AND refobjid = pg_class.oid
    WHERE adrelid = to_regclass($1) AND attname <> ALL($2::text[])
        AND CASE WHEN relkind = 'S' THEN NOT has_sequence_privilege(refobjid, 'USAGE, UPDATE') END
"""
_TRIGGERS = """
    SELECT true FROM pg_trigger WHERE NOT tgisinternal
        AND (tgrelid = to_regclass($1) OR tgrelid IN (SELECT relid FROM pg_partition_tree(to_regclass($1))))
"""
_LEDGER = """
    CREATE TABLE {} (
        partition jsonb PRIMARY KEY, keys text[], folder text, files bigint, columns text[], hashes bytea,
        former bytea
    )
"""


class Table:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection, self.name = connection, name
        self._look()

    def value(self, query: str | sql.Composed, *values: Any) -> Any:
        """The first of the result, if there is one."""
        row = self.connection.execute(query, values, binary=True).fetchone()
        return row and row[0]

    def _look(self) -> None:
        """A name without quotes also stands for one that SQL has put in lower case."""
        *schema, table = names = postgres_name(self.name)
        spellings = [names] if '"' in self.name else [names, [name.lower() for name in names]]
        query = "SELECT ARRAY[nspname, relname]::text[] FROM pg_class JOIN pg_namespace n "
        query += "ON n.oid = relnamespace WHERE pg_class.oid = to_regclass($1)"
        found = (self.value(query, sql.Identifier(*one).as_string(self.connection)) for one in spellings)
        default = schema[0] if schema else self.value("SELECT current_schema()") or "public"
        place: list[str] = next(filter(None, found), [default, table])
        self._schema, table = place
        self.sql = sql.Identifier(self._schema, table)
        self.ledger = sql.Identifier(self._schema, _ledger_name(table))
        query = "SELECT relkind NOT IN ('r', 'p') FROM pg_class WHERE oid = to_regclass($1)"
        if self.value(query, self._text(self.sql)):
            raise ConfigError(
                f"output_table: {self.name} is a view or the like, and no table of this database. Name the "
                "table behind it, or a new one."
            )
        rows = self.connection.execute(_COLUMNS, [self._text(self.sql)])
        self.columns = {row[0]: Column(*row) for row in rows}
        self.exists, self.has_a_ledger = (
            self.value("SELECT to_regclass($1) IS NOT NULL", self._text(one))
            for one in (self.sql, self.ledger)
        )

    def _text(self, name: sql.Identifier) -> str:
        return name.as_string(self.connection)

    def has_triggers(self) -> bool:
        return bool(self.value(_TRIGGERS, self._text(self.sql)))

    def columns_for(self, output: pa.Schema) -> dict[str, Column]:
        """Those that it has, by the output's names."""
        names = align(output.names, list(self.columns))
        return {name: self.columns[names[name]] for name in output.names if name in names}

    def holding(self, output: pa.Schema) -> pa.Schema:
        """The output's columns with the types that they have here, or will get."""
        columns = self.columns_for(output)
        return pa.schema(columns[one.name].holding(one) if one.name in columns else one for one in output)

    def awaits_a_size(self, column: Column) -> bool:
        return column.comment == _AWAITS_ITS_SIZE and not column.vector_size

    def make_room(self, output: pa.Schema, keys: list[str], vectors: VectorSizes) -> None:
        """Creates what is missing. If the job then cannot write there, it leaves all as it was."""
        with transaction(self.connection, sees_one_state=False):
            if self._definitions(output, keys, vectors):
                self.connection.execute("SELECT pg_advisory_xact_lock($1)", [_LOCK_FOR_DEFINITIONS])
                self._look()
                for definition in self._definitions(output, keys, vectors):
                    self.connection.execute(definition)
                self._look()
            self._refuse_obstacles([column.name for column in self.columns_for(output).values()])

    def _definitions(self, output: pa.Schema, keys: list[str], vectors: VectorSizes) -> list[sql.Composed]:
        known, steps = self.columns_for(output), list[sql.Composed]()

        def add(template: str, *parts: Any) -> None:
            steps.append(sql.SQL(template).format(*parts))

        if not self.value("SELECT true FROM pg_namespace WHERE nspname = $1", self._schema):
            add("CREATE SCHEMA {}", sql.Identifier(self._schema))
        if not self.exists:
            add("CREATE TABLE {} ()", self.sql)
        if not self.has_a_ledger:
            add(_LEDGER, self.ledger)
        for field in output:
            column, size = known.get(field.name), vectors.get(field.name)
            name = sql.Identifier(column.name if column else _checked(field.name))
            if not column:
                kind = self._vector(size) if field.name in vectors else declaration(field.type)
                add("ALTER TABLE {} ADD {} {}", self.sql, name, kind)
                if field.name in vectors and size is None:
                    add("COMMENT ON COLUMN {}.{} IS {}", self.sql, name, _AWAITS_ITS_SIZE)
            elif size and self.awaits_a_size(column):
                add("ALTER TABLE {} ALTER {} TYPE {}", self.sql, name, self._vector(size))
                add("COMMENT ON COLUMN {}.{} IS NULL", self.sql, name)
            elif size and column.vector_size not in (None, size):
                raise column.refusal(f"the output has vectors of {size} numbers")
        if keys and not self.exists:
            add("CREATE INDEX ON {} ({})", self.sql, sql.SQL(", ").join(map(sql.Identifier, keys)))
        return steps

    def _vector(self, size: int | None) -> sql.Composable:
        """The extension need not be on the search path."""
        query = "SELECT nspname FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace "
        query += "WHERE extname = 'vector'"
        if not self.value(query):
            self.connection.execute("SELECT pg_advisory_xact_lock($1)", [_LOCK_FOR_DEFINITIONS])
            try:
                self.connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
            except (errors.ProgrammingError, errors.FeatureNotSupported, errors.UndefinedFile) as error:
                raise ConfigError(
                    f"output_table: {self.name} needs pgvector: {error.diag.message_primary}. Install it on "
                    "the server, and have a superuser run CREATE EXTENSION vector in this database."
                ) from None
        kind = sql.Identifier(self.value(query), "vector")
        return sql.SQL("{}({})").format(kind, size) if size else kind

    def _refuse_obstacles(self, written: Collection[str]) -> None:
        def refusal(cause: str) -> ConfigError:
            return ConfigError(f"output_table: the job cannot commit to {self.name}, since {cause}.")

        if (encoding := self.value("SELECT current_setting('server_encoding')")) not in ("UTF8", "SQL_ASCII"):
            raise refusal(f"its database has the encoding {encoding}. Choose one with UTF8")
        for column in self.columns.values():
            if column.is_required and not column.has_default and column.name not in written:
                raise refusal(f"the output lacks its NOT NULL column {column.name!r}. Give that a default")
        if sequence := self.value(_FORBIDDEN_SEQUENCE, self._text(self.sql), list(written)):
            raise refusal(f"its role may not use the sequence {sequence}. Grant it USAGE")
        for right in ("SELECT", "INSERT", "UPDATE", "DELETE"):
            if not self.value("SELECT has_table_privilege($1, $2)", self._text(self.ledger), right):
                raise refusal(f"its role lacks {right} on {self._text(self.ledger)}. Grant it")
        # The server knows the rest, such as a replica, a generated column or row security.
        with self.connection.transaction(force_rollback=True):
            self.connection.execute(sql.SQL("DELETE FROM {} WHERE false AND ctid IS NULL").format(self.sql))
            with self.connection.cursor().copy(self.copy_statement(written)):
                pass

    def copy_statement(self, names: Collection[str]) -> sql.Composed:
        columns = sql.SQL(", ").join(map(sql.Identifier, names))
        return sql.SQL("COPY {} ({}) FROM STDIN (FORMAT BINARY)").format(self.sql, columns)


def _checked(name: str) -> str:
    if not 0 < len(name.encode()) <= NAME_BYTES or "\0" in name:
        raise ConfigError(
            f"output_table: Postgres takes names of 1 to {NAME_BYTES} bytes without NUL, and a column is "
            f"called {name!r}. Rename it, or leave it out with keep_columns."
        )
    return name


def _ledger_name(table: str) -> str:
    name = f"{table}_rayllm"
    return (
        name
        if len(name.encode()) <= NAME_BYTES
        else f"{hashlib.sha256(name.encode()).hexdigest()[:16]}_rayllm"
    )
