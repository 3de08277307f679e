"""A transform's saved answers. A dataset has no files to plan from, so each row has a key of its own.

PATH/_rayllm/transform-<output column's digest>/settings
PATH/_rayllm/transform-<output column's digest>/<settings' digest>/<random>.chunk
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.answer_index import AnswerIndex
from airflow_provider_rayllm.checkpoint.chunks import Chunks, key_of
from airflow_provider_rayllm.checkpoint.envelope import Document, digest
from airflow_provider_rayllm.checkpoint.plan import PROMPT_RULES
from airflow_provider_rayllm.errors import StaleOutputError
from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.router import Storage, in_batches, map_calls
from airflow_provider_rayllm.planner.fingerprint import differences, settings_to_store
from airflow_provider_rayllm.planner.model import ResolvedModel
from airflow_provider_rayllm.runtime.transform.plan import Plan
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec

log = logging.getLogger(__name__)

KEY = "rayllm.key"
_CHUNKS_AT_ONCE = 32


class _StoredSettings(Document):
    settings: dict[str, Any]
    adapters_under_root: dict[str, str]
    prompt_rules: int = 1


def open_checkpoints(plan: Plan) -> dict[int, Checkpoint]:
    """One for each of the stage's steps, or none."""
    models = plan.models if plan.spec.checkpoint_config.path else {}
    return {number: Checkpoint(plan.spec, model) for number, model in models.items()}


class Checkpoint:
    def __init__(self, spec: TransformSpec, model: ResolvedModel) -> None:
        self._storage, self._model = Storage(model.access, spec.timeouts.storage), model
        self._path, self._output_column = str(spec.checkpoint_config.path), model.step.output_column
        # Columns and chained transforms have different names, so they can share a path.
        self._folder = join(self._path, "_rayllm", f"transform-{digest(self._output_column)[:12]}")
        self._settings_file = join(self._folder, "settings")
        self._chunks = Chunks(self._storage, self._folder)
        # A column's are those that it would have as a transform of its own.
        self._settings = {name: value for name, value in model.settings.items() if name != "when"}
        self._settings |= {"id_column": spec.id_column} if spec.id_column else {}

    @cached_property
    def _wanted(self) -> _StoredSettings:
        stored = _StoredSettings.load(self._storage, self._settings_file)
        settings = settings_to_store(stored.settings if stored else None, self._settings)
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

    def begin(self, resume: bool) -> AnswerIndex:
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
        return AnswerIndex(self._read(usable))

    def save(self, answers: pa.Table) -> None:
        """``answers`` has the answer columns and `KEY`."""
        self._chunks.write(self._key, answers)

    def drop(self) -> None:
        self._chunks.drop(self._chunks.paths())
        self._storage.delete(self._settings_file)

    def _read(self, paths: list[str]) -> Iterator[pa.Table]:
        name = self._output_column
        # A failure that cost nothing gets another try.
        is_paid = pc.field(f"{name}_error").is_null() | (pc.field(f"{name}_generated_tokens") > 0)
        for some in in_batches(paths, lambda path: 1, _CHUNKS_AT_ONCE):
            yield from (one.filter(is_paid) for one in filter(None, map_calls(self._chunks.read_one, some)))
