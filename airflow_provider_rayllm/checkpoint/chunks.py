"""Chunks: whichever rows of a shard finished in the last few seconds."""

import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ROW
from airflow_provider_rayllm.checkpoint.envelope import seal, unseal
from airflow_provider_rayllm.io.storage.paths import is_remote, join, name_of, parent_of
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store


class Chunks:
    """The chunks of one partition, in a folder for each shard key.

    They need no fence: each has a name of its own, and any answer under a key is right for that key.
    """

    def __init__(self, storage: Store, folder: str, kind: str = "chunk") -> None:
        self._storage, self._folder, self._kind = storage, folder, kind
        self._names = re.compile(rf"[0-9a-f]{{32}}\.{kind}")

    def write(self, key: str, answers: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, answers.schema, options=options) as writer:
            writer.write_table(answers)
        path = join(self._folder, key, f"{uuid.uuid4().hex}.{self._kind}")
        self._storage.write(path, seal(sink.getvalue().to_pybytes()))

    def read(
        self, key: str, schema: pa.Schema, usable: Callable[[pa.Table], pa.Table] = lambda chunk: chunk
    ) -> pa.Table:
        """Each saved row once, in row order. A damaged chunk counts as missing."""
        tables = map(usable, filter(None, map_calls(self.read_one, self.paths(key))))
        # An earlier release wrote fewer bookkeeping columns.
        saved = pa.concat_tables([schema.empty_table(), *tables], promote_options="default")
        position_of_row = {row: position for position, row in enumerate(saved[ROW].to_pylist())}
        # Always a copy: Arrow crashes when it casts a list of only nulls as a compressed stream gives it.
        return saved.take(pa.array([position_of_row[row] for row in sorted(position_of_row)], pa.int64()))

    def each(self, key: str) -> Iterator[pa.Table]:
        """One chunk at a time, as it was written."""
        yield from (table for table in map(self.read_one, self.paths(key)) if table is not None)

    def read_one(self, path: str) -> pa.Table | None:
        found = self._storage.read(path)
        body = found and unseal(found[0], path)
        return pa.ipc.open_stream(body).read_all() if body else None

    def paths(self, key: str = "") -> list[str]:
        files = self._storage.list_tree(join(self._folder, key))
        return [file.path for file in files if self._names.fullmatch(name_of(file.path))]

    def drop(self, paths: Iterable[str]) -> None:
        paths = list(paths)
        map_calls(self._storage.delete, paths)
        if not is_remote(self._folder):
            for folder in {parent_of(path) for path in paths}:
                with suppress(OSError):  # not empty
                    os.rmdir(folder)


def key_of(chunk_path: str) -> str:
    return name_of(parent_of(chunk_path))
