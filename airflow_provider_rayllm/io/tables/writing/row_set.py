"""Rows as 64-bit hashes, which stay the same through a compaction and when the table gains columns.

Outputs store them, so their values must stay as they are.
"""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_provider_rayllm.io.storage.values import is_list

_ROWS_AT_ONCE = 1024
_BYTES = pa.large_binary()


@dataclass(frozen=True)
class RowSet:
    hashes: pa.Array = field(default_factory=lambda: pa.array([], pa.uint64()))

    @classmethod
    def of(cls, tables: Iterable[pa.Table], without: Collection[str]) -> Self:
        data = bytearray()
        for table in tables:
            for batch in table.drop_columns(list(without)).to_batches(_ROWS_AT_ONCE):
                for row in _spelled(batch.to_struct_array()).to_pylist():
                    data += hashlib.blake2b(row, digest_size=8).digest()
        return cls.numbered(bytes(data))

    @classmethod
    def numbered(cls, data: bytes) -> Self:
        """From 8 bytes for each row, in their order. Equal rows are numbered, so that each counts."""
        hashes = cls.from_bytes(data).hashes
        repeat = pc.subtract(pc.rank(hashes, tiebreaker="first"), pc.rank(hashes, tiebreaker="min"))
        return cls(pc.add(hashes, repeat))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(pa.Array.from_buffers(pa.uint64(), len(data) // 8, [None, pa.py_buffer(data)]))

    def to_bytes(self) -> bytes:
        return bytes(self.hashes.buffers()[1][: 8 * len(self)]) if self else b""

    def __len__(self) -> int:
        return len(self.hashes)

    def are_missing_from(self, other: "RowSet") -> pa.Array:
        return pc.invert(pc.is_in(self.hashes, other.hashes))

    def __sub__(self, other: "RowSet") -> "RowSet":
        return RowSet(self.hashes.filter(self.are_missing_from(other)))

    def __and__(self, other: "RowSet") -> "RowSet":
        return RowSet(self.hashes.filter(pc.is_in(self.hashes, other.hashes)))

    def __or__(self, other: "RowSet") -> "RowSet":
        return RowSet(pa.concat_arrays([self.hashes, (other - self).hashes]))


def _spelled(values: pa.Array) -> pa.Array:
    """Each value as bytes. A field that is null leaves no trace, and the order of fields none."""
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        return _spelled(values.storage)
    if types.is_struct(kind):
        fields = dict(zip((one.name for one in kind), values.flatten(), strict=True))
        named = (joined(name.encode() + b"\x1f", _spelled(fields[name]), b"\x1e") for name in sorted(fields))
        return joined(b"{", *(one.fill_null(b"") for one in named), unless_null(values, b"}"))
    if types.is_map(kind):
        entries = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        return _spelled(values.cast(entries))
    if is_list(kind):
        lengths = pc.list_value_length(values).fill_null(0).cast(pa.int64())
        offsets = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(lengths)])
        items = pa.LargeListArray.from_arrays(offsets, _spelled(values.flatten()).fill_null(b"\x00"))
        return joined(pc.binary_join(items, pa.scalar(b"\x1d", _BYTES)), unless_null(values, b"]"))
    if types.is_timestamp(kind):  # as text it would name its zone
        values = values.cast(pa.int64())
    if types.is_primitive(kind) or types.is_decimal(kind):
        values = values.cast(pa.large_string())
    return values.cast(_BYTES)


def unless_null(values: pa.Array, text: bytes) -> pa.Array:
    return pc.if_else(values.is_valid(), pa.scalar(text, _BYTES), pa.scalar(None, _BYTES))


def joined(*parts: pa.Array | bytes) -> pa.Array:
    """Null where a part is."""
    typed = (pa.scalar(part, _BYTES) if isinstance(part, bytes) else part for part in (*parts, b""))
    return pc.binary_join_element_wise(*typed)
