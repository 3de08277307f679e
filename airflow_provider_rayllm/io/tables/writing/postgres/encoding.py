"""Rows in Postgres's binary form, for COPY and for their hashes.

The server works out the same hash from a stored row, so rows are compared without sending any.
"""

import hashlib
import math
import struct
import uuid
from collections.abc import Mapping
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from psycopg import sql
from psycopg.types.numeric import DecimalBinaryDumper
from pyarrow import types

from airflow_provider_rayllm.io.storage.values import plain_numbers, python_values, strict_json
from airflow_provider_rayllm.io.tables.writing.postgres.types import Column
from airflow_provider_rayllm.io.tables.writing.row_set import joined, unless_null

_BYTES = pa.large_binary()
_COPY_START, _COPY_END, _NULL = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff" * 2, b"\xff" * 4
_INTEGERS = {1: pa.int8(), 2: pa.int16(), 4: pa.int32(), 8: pa.int64()}
_DAYS_TO_2000 = 10_957
_EPOCHS = {"date": _DAYS_TO_2000} | dict.fromkeys(
    ["timestamp", "timestamptz"], _DAYS_TO_2000 * 86_400 * 10**6
)
_DECIMALS = DecimalBinaryDumper(Decimal)


def hash_on_the_server(columns: list[Column]) -> sql.Composable:
    """A null leaves no trace, so a new column changes only the rows that have a value there."""
    cells = (
        sql.SQL(" || coalesce({} || {}({}), '')").format(
            _label(column), sql.Identifier(*column.send_function), sql.Identifier(column.name)
        )
        for column in sorted(columns, key=_label)
    )
    return sql.SQL("substr(sha256(''::bytea{}), 1, 8)").format(sql.Composed(list(cells)))


def _label(column: Column) -> bytes:
    return hashlib.sha256(column.name.encode()).digest()[:4]


class Encoder:
    def __init__(self, columns: Mapping[str, Column]) -> None:
        """``columns`` are by the names of the output."""
        self.columns = columns
        self.losses: set[str] = set()
        """What Postgres could not take as it is."""

    def cells(self, rows: pa.RecordBatch) -> list[pa.Array]:
        return [self._column(rows[name], column) for name, column in self.columns.items()]

    def hashes(self, cells: list[pa.Array]) -> bytes:
        pairs = sorted(zip(map(_label, self.columns.values()), cells, strict=True), key=lambda pair: pair[0])
        parts = (part for label, one in pairs for part in (unless_null(one, label), one))
        data, offsets = _buffers(joined(*(part.fill_null(b"") for part in parts)))
        return b"".join(hashlib.sha256(data[start:end]).digest()[:8] for start, end in pairwise(offsets))

    def copy_data(self, cells: list[pa.Array]) -> list[bytes | memoryview]:
        parts = (part for one in cells for part in _with_lengths(one))
        data, offsets = _buffers(joined(struct.pack(">h", len(cells)), *parts))
        return [_COPY_START, data[offsets[0] : offsets[-1]], _COPY_END]

    def _column(self, values: pa.Array, column: Column) -> pa.Array:
        if column.item_oid:
            return _arrays(values, self._items(values.flatten(), column), column.item_oid)
        if column.type == "vector":
            return self._vectors(values, column)
        if column.type in ("json", "jsonb"):
            version, cells = b"\x01" * (column.type == "jsonb"), python_values(values, times_as_text=True)
            texts = [None if one is None else self._json(one, column) for one in cells]
            return joined(version, pa.array(texts, _BYTES))
        return self._items(values, column)

    def _items(self, values: pa.Array, column: Column) -> pa.Array:
        if column.type == "numeric":
            cells = [None if one is None else bytes(_DECIMALS.dump(one) or b"") for one in values.to_pylist()]
            return pa.array(cells, _BYTES)
        if column.type == "uuid":
            try:
                cells = [None if one is None else uuid.UUID(one).bytes for one in values.to_pylist()]
            except ValueError:
                raise column.refusal("a row has another text there") from None
            return pa.array(cells, _BYTES)
        if column.type == "bytea":
            return values.cast(_BYTES)
        if column.type in ("text", "varchar"):
            return self._texts(values, column)
        values = values.cast(pa.int8()) if types.is_boolean(values.type) else values
        numbers = values.view(_INTEGERS[values.type.byte_width])
        if epoch := _EPOCHS.get(column.type):
            numbers = pc.subtract(numbers, pa.scalar(epoch, numbers.type))
        return _big_endian(numbers)

    def _texts(self, values: pa.Array, column: Column) -> pa.Array:
        if (most := column.most_characters) and (pc.max(pc.utf8_length(values)).as_py() or 0) > most:
            raise column.refusal("a row has a longer text")
        cells = values.cast(_BYTES)
        if b"\0" not in bytes(cells.buffers()[2] or b""):
            return cells
        self._note_nul(column)
        return pc.replace_substring(cells, b"\0", "\ufffd".encode())

    def _note_nul(self, column: Column) -> None:
        self.losses.add(f"Postgres takes no NUL in text, so {column.name!r} has U+FFFD in its place.")

    def _vectors(self, values: pa.Array, column: Column) -> pa.Array:
        """A size, two unused bytes and the numbers. pgvector's own package would take a call for each row."""
        sizes, offsets = pc.list_value_length(values), _offsets(values)
        if column.vector_size and (
            others := set(sizes.drop_null().unique().to_pylist()) - {column.vector_size}
        ):
            raise column.refusal(f"the output has vectors of {min(others)} numbers")
        numbers = values.flatten().to_numpy(zero_copy_only=False)
        if not (is_finite := np.isfinite(numbers)).all():
            self.losses.add(f"pgvector takes no NaN or infinity, so {column.name!r} is null in such rows.")
            is_whole = [bool(is_finite[start:end].all()) for start, end in pairwise(offsets)]
            sizes = pc.if_else(is_whole, sizes, None)
        buffers = [None, pa.py_buffer(offsets * 4), pa.py_buffer(numbers.astype(">f4"))]
        return joined(
            _big_endian(sizes.cast(pa.int16())), bytes(2), pa.Array.from_buffers(_BYTES, len(values), buffers)
        )

    def _json(self, value: Any, column: Column) -> str:
        """Exactly as Postgres prints a jsonb, which is what it hashes."""
        if isinstance(value, dict):
            names = sorted(value, key=lambda name: (len(own := name.replace("\0", "\ufffd").encode()), own))
            pairs = (f"{self._json(name, column)}: {self._json(value[name], column)}" for name in names)
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, list):
            return f"[{', '.join(self._json(item, column) for item in value)}]"
        if isinstance(value, float) and math.isfinite(value):
            value = Decimal(repr(plain_numbers(value)))
        if isinstance(value, Decimal):
            return f"{value or abs(value):f}"
        if isinstance(value, str) and "\0" in value:
            self._note_nul(column)
            value = value.replace("\0", "\ufffd")
        return strict_json(value)


def _big_endian(numbers: pa.Array) -> pa.Array:
    data = pa.py_buffer(numbers.fill_null(0).to_numpy().byteswap())
    cells = pa.Array.from_buffers(pa.binary(numbers.type.byte_width), len(numbers), [None, data]).cast(_BYTES)
    return pc.if_else(numbers.is_valid(), cells, pa.scalar(None, _BYTES))


def _with_lengths(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    return _big_endian(pc.binary_length(cells).cast(pa.int32())).fill_null(_NULL), cells.fill_null(b"")


def _arrays(lists: pa.Array, items: pa.Array, item_oid: int) -> pa.Array:
    offsets, is_null = _offsets(lists), items.is_null().to_numpy(zero_copy_only=False)
    headers = [
        struct.pack(">iiIii", 1, bool(is_null[start:end].any()), item_oid, end - start, 1)
        if end > start
        else struct.pack(">iiI", 0, 0, item_oid)
        for start, end in pairwise(offsets.tolist())
    ]
    bodies = pa.LargeListArray.from_arrays(offsets, joined(*_with_lengths(items)), mask=lists.is_null())
    return joined(pa.array(headers, _BYTES), pc.binary_join(bodies, pa.scalar(b"", _BYTES)))


def _offsets(lists: pa.Array) -> Any:
    return np.concatenate([[0], pc.list_value_length(lists).fill_null(0).to_numpy().cumsum()])


def _buffers(rows: pa.Array) -> tuple[memoryview, list[int]]:
    _, offsets, data = rows.buffers()
    return memoryview(data).cast("B"), np.frombuffer(offsets, np.int64, len(rows) + 1).tolist()
