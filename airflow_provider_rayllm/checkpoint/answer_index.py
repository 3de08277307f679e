"""Finds stored answers by their keys. Only the keys stay in memory."""

import itertools
import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answer_store import KEY_BYTES
from airflow_provider_rayllm.errors import StorageError

MISSING = -1


class AnswerIndex:
    """An answer is known by its position among all that were given, in order."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        """The last column of each table has the keys."""
        keys, ends = [_as_array([])], [0]
        try:
            with tempfile.TemporaryFile() as file:
                for table in tables:
                    keys.append(_as_array(table.columns[-1].to_pylist()))
                    with pa.ipc.new_stream(file, table.schema) as writer:
                        writer.write_table(table)
                    ends.append(file.tell())
                file.flush()
                self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if ends[-1] else None
        except OSError as error:
            raise StorageError(
                f"The earlier answers cannot be kept on this node's disk: {error}. Give it a TMPDIR with "
                "room for them, or run fewer partitions at once."
            ) from None
        whole = pa.py_buffer(self._mapped or b"")
        self._tables = [pa.ipc.open_stream(whole[a:b]).read_all() for a, b in itertools.pairwise(ends)]
        self._starts, self._keys = np.cumsum([len(one) for one in keys]), np.concatenate(keys)
        self._positions = np.argsort(self._keys, kind="stable")
        self._keys = self._keys[self._positions]
        self._given = np.zeros(len(self._keys) + 1, np.int32)  # at the first place of each key
        self.is_used = np.zeros(len(self._keys), bool)

    def latest(self, keys: Sequence[bytes]) -> np.ndarray:
        """The position of each key's last answer, or `MISSING`."""
        first, end = self._span(_as_array(keys))
        return self._at(end - 1, first < end)

    def take(self, keys: Sequence[bytes]) -> np.ndarray:
        """Each answer is given out once, the earliest first, so rows that repeat keep separate samples."""
        wanted = _as_array(keys)
        order = np.argsort(wanted, kind="stable")
        wanted = wanted[order]
        first, end = self._span(wanted)
        places = first + self._given[first] + np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
        np.add.at(self._given, first[places < end], 1)
        return self._at(places, places < end)[np.argsort(order)]

    def _span(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.searchsorted(self._keys, keys), np.searchsorted(self._keys, keys, side="right")

    def _at(self, places: np.ndarray, is_found: np.ndarray) -> np.ndarray:
        positions = np.full(len(places), MISSING)
        positions[is_found] = self._positions[places[is_found]]
        return positions

    def read(self, positions: np.ndarray) -> Iterator[tuple[int, np.ndarray, pa.Table]]:
        """For each table that has some: its number, which of ``positions`` those are, and their answers."""
        numbers = np.searchsorted(self._starts, positions, side="right") - 1
        order = np.argsort(numbers, kind="stable")
        for which in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            if len(which) and (number := int(numbers[which[0]])) != MISSING:
                yield number, which, self._copy(number, positions[which] - self._starts[number])

    def unused(self, number: int) -> pa.Table:
        """What is not marked in `is_used` of one table."""
        start, end = self._starts[number : number + 2]
        return self._copy(number, np.flatnonzero(~self.is_used[start:end]))

    def _copy(self, number: int, rows: np.ndarray) -> pa.Table:
        table = self._tables[number].take(rows)
        if self._mapped:  # or the pages that were read would count as this process's memory
            self._mapped.madvise(mmap.MADV_DONTNEED)
        return table


def _as_array(keys: Sequence[bytes]) -> np.ndarray:
    return np.array(keys, f"S{KEY_BYTES}")
