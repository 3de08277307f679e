"""Where ``chunk`` has cut a shard's texts. The plan holds that, so no worker needs to cut them again."""

import base64
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.io.columns import find_column, fold

PIECE_COLUMNS = pa.schema({"chunk_index": pa.int32(), "chunk_start": pa.int64(), "chunk_end": pa.int64()})


class Piece(NamedTuple):
    row: int
    """Counts the split's rows from 0."""
    number: int
    start: int
    end: int
    has_no_room: int = False
    """The row's other cells fill the context, so it is an error row."""


def with_piece_columns(inputs: pa.Schema, column: str) -> pa.Schema:
    """They hide any of the input's that the output leaves out. ``column`` then holds plain text."""
    cut = find_column(column, inputs.names)
    fields = (pa.field(cut, pa.string()) if field.name == cut else field for field in inputs)
    return pa.schema([*(one for one in fields if fold(one.name) not in PIECE_COLUMNS.names), *PIECE_COLUMNS])


def pack(pieces: Sequence[Piece]) -> str:
    """About four bytes for each."""
    fields = np.array(pieces, "<i4").reshape(-1, len(Piece._fields)).T
    steps = np.diff(fields, prepend=0).astype("<i4")
    return base64.b64encode(zlib.compress(steps.tobytes(), 1)).decode()


def unpack(packed: str) -> list[Piece]:
    steps = np.frombuffer(zlib.decompress(base64.b64decode(packed)), "<i4").reshape(len(Piece._fields), -1)
    return list(map(Piece, *steps.cumsum(axis=1).tolist()))
