"""Cells of any type as text and as hashes, so that 5, 5.0 and "5" are equal whatever file they are in."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.io.storage.values import as_text, is_list, is_text, plain_numbers, python_values

NULL = 0
"""The hash of a null. That of any other cell is odd."""


def plain(cells: pa.ChunkedArray | pa.Array) -> pa.Array:
    """In one piece, and without the encodings that only say how it is stored."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if is_text(cells.type):
        cells = cells.cast(pa.string())
    if isinstance(cells, pa.Array):
        return cells
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()


def cells_at(table: pa.Table, path: Sequence[str]) -> pa.ChunkedArray:
    """A column, or a field within it. One that is not there is null."""
    cells = table[path[0]]
    for name in path[1:]:
        is_there = pa.types.is_struct(cells.type) and cells.type.get_field_index(name) >= 0
        cells = pc.struct_field(cells, [name]) if is_there else pa.chunked_array([pa.nulls(len(cells))])
    return cells


def is_a_vector(kind: pa.DataType) -> bool:
    return is_list(kind) and bool(pa.types.is_float32(kind.value_type))


def is_a_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def texts_of(cells: pa.ChunkedArray | pa.Array, is_json: bool = False) -> pa.Array:
    """In JSON and in structs, neither the order of the fields nor a null field makes a difference."""
    cells = plain(cells)
    if pa.types.is_integer(cells.type) or (cells.type in (pa.string(), pa.bool_()) and not is_json):
        return cells.cast(pa.string())
    values = plain_numbers(python_values(cells, times_as_text=True))
    texts = (as_text(_tidied(_parsed(one) if is_json else one)) for one in values)
    # JSON can spell half a surrogate pair.
    return pa.array([text and text.encode(errors="backslashreplace") for text in texts], pa.string())


def hashes_of(cells: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """Of 64 bits, and good in this process only."""
    cells = plain(cells)
    if pa.types.is_struct(cells.type):  # a field at a time is ten times quicker than a row at a time
        hashes = np.ones(len(cells), np.int64)
        for field, values in zip(cells.type, cells.flatten(), strict=True):
            hashes += hashes_of(values) * (hash(field.name) | 1) * 2
        return np.where(cells.is_null().to_numpy(zero_copy_only=False), NULL, hashes)
    distinct = texts_of(cells).dictionary_encode(null_encoding="encode")
    # As bytes, since Python gives texts in different alphabets the same hash if they share their bytes.
    texts = distinct.dictionary.cast(pa.binary()).to_numpy(zero_copy_only=False)
    hashes = np.fromiter(map(hash, texts), np.int64, len(texts)) | 1
    hashes[distinct.dictionary.is_null().to_numpy(zero_copy_only=False)] = NULL
    return np.asarray(hashes[distinct.indices.to_numpy()])


def contain(cells: pa.ChunkedArray | pa.Array, text: str) -> np.ndarray:
    """For each cell, whether ``text`` is in it or in any of its parts, in any letter case."""
    cells = plain(cells)
    found = np.zeros(len(cells), bool)
    if cells.null_count == len(cells) or is_a_vector(cells.type) or "binary" in str(cells.type):
        return found
    if pa.types.is_struct(cells.type):
        for values in cells.flatten():
            found |= contain(values, text)
    elif is_list(cells.type):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        found[np.repeat(np.arange(len(cells)), lengths)[contain(cells.flatten(), text)]] = True
    else:
        found = as_mask(pc.match_substring(texts_of(cells), text, ignore_case=True))
    return found


def as_mask(truths: pa.ChunkedArray | pa.Array) -> np.ndarray:
    return np.asarray(truths.fill_null(False).to_numpy(zero_copy_only=False), bool)


def shown(cells: pa.ChunkedArray | pa.Array) -> list[str | None]:
    """For people, who need neither an image's bytes nor all of a vector."""

    def describe(other: object) -> str:
        return f"({len(other):,} bytes)" if isinstance(other, bytes) else str(other)

    def text_of(value: Any) -> str | None:
        if value and is_a_vector(cells.type):
            return f"[{', '.join(f'{one:.4f}' for one in value[:6])}, …] ({len(value):,} dimensions)"
        if isinstance(value, list | dict | bool):
            return json.dumps(plain_numbers(value), ensure_ascii=False, default=describe)
        return None if value is None else describe(plain_numbers(value))

    return list(map(text_of, python_values(plain(cells), times_as_text=True)))


def _parsed(text: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return text


def _tidied(value: Any) -> Any:
    if isinstance(value, dict):
        fields = ((name, _tidied(value[name])) for name in sorted(value))
        return {name: one for name, one in fields if one is not None}
    if isinstance(value, list):
        return list(map(_tidied, value))
    if isinstance(value, float):  # JSON has no NaN, so that output has a null for it
        return None if not math.isfinite(value) else int(value) if value.is_integer() else value
    return value
