"""A shard's embeddings. They lie in chunks that no plan names, and so go when the partition is complete."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ROW
from airflow_provider_rayllm.engines.protocol import Completion
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.file_shard import FileShard
from airflow_provider_rayllm.tasks.proxy.classifier import unit

_SCHEMA = pa.schema({"vector": pa.binary(), ROW: pa.int64()})


class Vectors:
    def __init__(self, storage: Store, shard: FileShard, step: int, made_with: str) -> None:
        self._chunks, self._rows = shard.store(storage).chunks, shard.planned.rows
        self._key = f"vectors-{shard.planned.key_of(step)}-{made_with}"

    def write(self, results: Sequence[tuple[int, Completion | RowError]]) -> int:
        """Returns how many of them have failed."""
        vectors = [None if isinstance(one, RowError) else _packed(one) for _, one in results]
        self._chunks.write(self._key, pa.table([vectors, [row for row, _ in results]], schema=_SCHEMA))
        return vectors.count(None)

    def saved_rows(self) -> set[int]:
        return set(self._chunks.read(self._key, _SCHEMA)[ROW].to_pylist())

    def read(self) -> np.ndarray | None:
        """One for each row, with zeros where it has none. ``None`` if no row has one."""
        if not (saved := self._chunks.read(self._key, _SCHEMA).drop_null()):
            return None
        packed = np.frombuffer(b"".join(saved["vector"].to_pylist()), "<f2").reshape(len(saved), -1)
        vectors = np.zeros((self._rows, packed.shape[1]), np.float32)
        vectors[saved[ROW].to_numpy()] = packed
        return vectors

    def drop(self) -> None:
        self._chunks.drop(self._chunks.paths(self._key))


def _packed(result: Completion) -> bytes | None:
    vector = np.asarray(result.embedding, np.float32)
    return unit(vector).astype("<f2").tobytes() if np.isfinite(vector).all() else None
