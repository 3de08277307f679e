"""The two samples that the model labels. Hashes choose them, so every try finds the same."""

from collections.abc import Sequence

import numpy as np

from airflow_provider_rayllm.io.keys import short_hash

_FEWEST_TO_TRAIN, _MOST_TO_TRAIN, _FEWEST_TO_CHECK = 1000, 3000, 1000
_CANDIDATE = np.dtype([("rank", "u8"), ("key", "u8"), ("shard", "i4"), ("row", "i4"), ("is_open", "?")])


def short_keys(keys: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(key[:8] for key in keys), ">u8").astype(np.uint64)


def candidates(
    shard: int, file: str, rows: np.ndarray, places: np.ndarray, keys: np.ndarray, is_open: np.ndarray
) -> np.ndarray:
    """``rows`` count within the shard, and ``places`` within the file. An open row has no answer yet."""
    found = np.zeros(len(rows), _CANDIDATE)
    found["key"], found["shard"], found["row"], found["is_open"] = keys, shard, rows, is_open
    found["rank"] = _mixed(keys ^ _mixed(places.astype(np.uint64) + short_keys([short_hash(file.encode())])))
    return found


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's last step."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return numbers


class Samples:
    """It keeps only the rows that may end up in a sample, however many it is shown.

    Training takes distinct requests. The check takes rows, whatever training took: a text that fills a third
    of the output must fill a third of the check.
    """

    def __init__(self, agreement: float) -> None:
        self._rows_to_check = max(_FEWEST_TO_CHECK, round(20 / (1 - agreement)))
        self._distinct = self._by_rank = np.zeros(0, _CANDIDATE)
        self.rows = self.open_rows = 0

    def add(self, more: np.ndarray) -> None:
        self.rows, self.open_rows = self.rows + len(more), self.open_rows + int(more["is_open"].sum())
        self._distinct = _distinct(self._distinct, more)[:_MOST_TO_TRAIN]
        both = np.concatenate([self._by_rank, more])
        self._by_rank = both[np.argsort(both["rank"], kind="stable")[: 2 * self._rows_to_check]]

    @property
    def to_check(self) -> np.ndarray:
        return self._by_rank[: self._rows_to_check]

    @property
    def to_train(self) -> np.ndarray:
        """With the most repeated requests, since one mistake on those would use up all that are allowed."""
        others = self._by_rank[self._rows_to_check :]
        _, first, counts = np.unique(others["key"], return_index=True, return_counts=True)
        return _distinct(self._distinct[: max(_FEWEST_TO_TRAIN, self.rows // 5)], others[first[counts > 2]])

    def rows_to_gain(self, asked: np.ndarray) -> int:
        """The open rows outside ``asked``. Answering those leaves it the same, as a later try needs."""
        return self.open_rows - len(set(asked[asked["is_open"]][["shard", "row"]].tolist()))


def _distinct(*parts: np.ndarray) -> np.ndarray:
    """The first row of each request, in the order of their keys."""
    rows = np.concatenate(parts)
    return np.asarray(rows[np.unique(rows["key"], return_index=True)[1]])
