"""What the rest of the product asks of an output format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO, ClassVar, NamedTuple

import pyarrow as pa

BYTES_AT_ONCE = 4 * 2**20


class MadeBy(NamedTuple):
    model: str
    description: str = ""
    """The model's revision and the settings, as JSON."""


class Sink(ABC):
    """The first of a step's answer columns is the answer itself, and its name is the prefix of the others."""

    extension: ClassVar[str]

    @abstractmethod
    def encode(self, inputs: pa.Table, answers: pa.Table, made_by: MadeBy) -> bytes:
        """A shard's file. The same rows give the same bytes."""

    @abstractmethod
    def answers(self, data: bytes, schema: pa.Schema) -> pa.Table:
        """Back from a whole file."""

    @abstractmethod
    def tables(self, file: BinaryIO, answer_column: str, columns: pa.Schema) -> Iterator[pa.Table]:
        """About `BYTES_AT_ONCE` at a time. Values that the format has no type for come as text."""


def side_by_side(inputs: pa.Table, answers: pa.Table) -> pa.Table:
    return pa.table([*inputs.columns, *answers.columns], schema=pa.schema([*inputs.schema, *answers.schema]))
