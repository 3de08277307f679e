"""A transform's saved answers. A dataset has no files to plan from, so each row has a key of its own.

PATH/_rayllm/transform-<output column's digest>/settings
PATH/_rayllm/transform-<output column's digest>/<settings' digest>/<random>.chunk
"""

from __future__ import annotations

import logging
import mmap
import tempfile
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.chunks import Chunks, key_of
from airflow_provider_rayllm.checkpoint.envelope import Document, digest, unseal
from airflow_provider_rayllm.checkpoint.plan import PROMPT_RULES
from airflow_provider_rayllm.errors import StaleOutputError
from airflow_provider_rayllm.planning.fingerprint import differences, settings_to_store
from airflow_provider_rayllm.ray_data.plan import Plan
from airflow_provider_rayllm.storage.paths import join
from airflow_provider_rayllm.storage.router import Storage, map_calls

log = logging.getLogger(__name__)

KEY = "rayllm.key"
_CHUNKS_AT_ONCE = 32


class _StoredSettings(Document):
    settings: dict[str, Any]
    adapters_under_root: dict[str, str]
    prompt_rules: int = 1


def open_checkpoint(plan: Plan) -> Checkpoint | None:
    return Checkpoint(plan) if plan.spec.checkpoint_config.path else None


class Checkpoint:
    def __init__(self, plan: Plan) -> None:
        spec, self._storage = plan.spec, Storage(plan.model.access, plan.spec.timeouts.storage)
        self._path, self._output_column = str(spec.checkpoint_config.path), spec.output_column
        # Chained transforms have different output columns, so they can share a path.
        self._folder = join(self._path, "_rayllm", f"transform-{digest(spec.output_column)[:12]}")
        self._settings_file = join(self._folder, "settings")
        self._chunks = Chunks(self._storage, self._folder)
        self._model = plan.model

    @cached_property
    def _wanted(self) -> _StoredSettings:
        stored = _StoredSettings.load(self._storage, self._settings_file)
        settings = settings_to_store(stored.settings if stored else None, self._model.settings)
        return _StoredSettings(settings=settings, adapters_under_root=self._model.adapters_under_root)

    @property
    def _key(self) -> str:
        return digest(self._wanted.settings)

    def refuse_other_settings(self) -> None:
        stored = _StoredSettings.load(self._storage, self._settings_file)
        if stored is None:
            return
        changes = differences(stored.settings, self._wanted.settings) + [
            f"the adapter {name!r} has other weights"
            for name, fingerprint in self._wanted.adapters_under_root.items()
            if stored.adapters_under_root.get(name, fingerprint) != fingerprint
        ]
        if changes and self._chunks.paths():
            raise StaleOutputError(
                f"The checkpoint at {self._path} holds answers to other settings ({'; '.join(changes)}). "
                "Use another path, or set resume_from_checkpoint=False to replace it."
            )

    def begin(self, resume: bool) -> SavedAnswers:
        stored = None
        if resume:
            self.refuse_other_settings()
            stored = _StoredSettings.load(self._storage, self._settings_file)
        paths = self._chunks.paths()
        usable = [path for path in paths if stored and key_of(path) == self._key]
        self._chunks.drop(set(paths) - set(usable))
        if stored and usable:  # an adapter that is away for now may come back changed
            self._wanted.adapters_under_root = stored.adapters_under_root | self._wanted.adapters_under_root
        self._wanted.prompt_rules = stored.prompt_rules if stored and usable else PROMPT_RULES
        if self._wanted.prompt_rules < PROMPT_RULES:
            log.warning(
                "The checkpoint at %s is of the first release, which sent other prompts for some rows. "
                "To answer every row again, set resume_from_checkpoint=False.",
                self._path,
            )
        self._storage.write(self._settings_file, self._wanted.sealed())
        return SavedAnswers(self._read(usable), self._output_column)

    def save(self, answers: pa.Table) -> None:
        """``answers`` has the answer columns and `KEY`."""
        self._chunks.write(self._key, answers)

    def drop(self) -> None:
        self._chunks.drop(self._chunks.paths())
        self._storage.delete(self._settings_file)

    def _read(self, paths: list[str]) -> Iterator[pa.Table]:
        for start in range(0, len(paths), _CHUNKS_AT_ONCE):
            some = paths[start : start + _CHUNKS_AT_ONCE]
            for path, found in zip(some, map_calls(self._storage.read, some), strict=True):
                if body := found and unseal(found[0], path):  # a damaged chunk counts as missing
                    yield pa.ipc.open_stream(body).read_all()


class SavedAnswers:
    """Only the keys stay in memory. The answers lie in a temporary file that is mapped."""

    def __init__(self, chunks: Iterator[pa.Table], output_column: str) -> None:
        self._place: dict[bytes, tuple[int, int]] = {}
        spans = []
        with tempfile.TemporaryFile() as file:
            for number, chunk in enumerate(chunks):
                columns = (KEY, f"{output_column}_error", f"{output_column}_generated_tokens")
                for row, (key, error, tokens) in enumerate(
                    zip(*(chunk[name].to_pylist() for name in columns), strict=True)
                ):
                    if error is None or tokens:  # a failure that cost nothing gets another try
                        self._place[key] = number, row
                start = file.tell()
                with pa.ipc.new_stream(file, chunk.schema) as writer:
                    writer.write_table(chunk)
                spans.append(slice(start, file.tell()))
            file.flush()
            mapped = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if spans else b"")
        self._tables = [pa.ipc.open_stream(mapped[span]).read_all() for span in spans]

    def get(self, key: bytes) -> pa.Table | None:
        """One row."""
        place = self._place.get(key)
        return place and self._tables[place[0]].slice(place[1], 1)
