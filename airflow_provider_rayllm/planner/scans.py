"""Reads a run's new input files once each, and settles the schema that they are written with."""

import logging
from contextlib import suppress
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.documents import State
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import Plan, decode_schema
from airflow_provider_rayllm.errors import InputError, StorageError
from airflow_provider_rayllm.io.sources.contract import InputFile, Scan, Source
from airflow_provider_rayllm.io.storage.paths import name_of, normalize, parent_of
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.planner.decide import Decision
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.tasks.columns import needed_of_the_input

log = logging.getLogger(__name__)


class Scans:
    def __init__(self, source: Source[Any], job: Job, wanted: Wanted) -> None:
        self.source, self._job, self._wanted = source, job, wanted
        self.of_path: dict[str, tuple[Scan[Any], str]] = {}
        """Each with the file's fingerprint."""
        self.body_fields = set[str]()

    def read(self, decisions: list[Decision]) -> None:
        """A partition starts over if an edited file does not fit its columns."""
        self._scan(decisions)
        for one in decisions:
            plan = one.found.plan if one.kept else None
            if plan and not self._all_fit(self._new_in([one]), decode_schema(plan.input_schema), [one]):
                one.start_over(["a file does not fit the output's columns"])
        self._scan(decisions)

    def _scan(self, decisions: list[Decision]) -> None:
        settings, source, needed = self._job.source, self.source, needed_of_the_input(self._job.steps)

        def scan(file: InputFile) -> None:
            found = source.scan(file.info, settings.input_options, settings.rows_per_shard, needed)
            self.of_path[file.info.path] = found, source.fingerprint(file.info)
            self.body_fields.update(found.body_fields)

        map_calls(scan, (file for one in decisions for file in one.new if file.info.path not in self.of_path))

    def _new_in(self, decisions: list[Decision]) -> dict[str, Scan[Any]]:
        return {file.info.path: self.of_path[file.info.path][0] for one in decisions for file in one.new}

    def _all_fit(self, scans: dict[str, Scan[Any]], schema: pa.Schema, decisions: list[Decision]) -> bool:
        """``False`` for an edited file, and with ``overwrite``. A new one that does not fit is refused."""
        known, fit = {file.path for one in decisions if one.found.plan for file in one.found.plan.files}, True
        for path, scan in scans.items():
            try:
                self.source.check_fits(path, scan, schema)
            except InputError:
                if not (self._job.sink.overwrite or path in known):
                    raise
                fit = False
        return fit

    def common_schema(self, decisions: list[Decision]) -> pa.Schema:
        """One schema for the partitions that have none yet: that of the others, if there are any."""
        if not (scans := self._new_in([one for one in decisions if not one.kept])):
            return pa.schema([])
        planned = [one.found.plan for one in decisions if one.kept and one.found.plan]
        if example := next((plan for plan in reversed(planned) if plan.rows), None):
            schema = decode_schema(example.input_schema)
            if self._all_fit(scans, schema, decisions):
                return schema
            for one in decisions:
                one.start_over(["a new partition does not fit the output's columns"])
            self._scan(decisions)
            return self.common_schema(decisions)
        if (neighbour := self._neighbouring_plan()) and neighbour.rows:
            theirs = decode_schema(neighbour.input_schema)
            if (schema := self.source.schema(scans, theirs)) != theirs:
                changed = ", ".join(field.name for field in schema if field not in list(theirs))
                log.warning("This partition's schema differs from the ones beside it in: %s.", changed)
            return schema
        return self.source.schema(scans)

    def _neighbouring_plan(self) -> Plan | None:
        """A daily run sees one partition, yet its files are read together with those of other days."""
        storage, output = self.source.storage, normalize(self._job.sink.output_path)
        key, is_partition, _ = name_of(output).partition("=")
        if not is_partition or not self._job.sink.checkpoint_config.resume_from_checkpoint:
            return None
        with suppress(StorageError):  # the job may have rights to its own folder only
            folders = storage.list_folder(parent_of(output)).folders
            others = [one for one in folders if name_of(one).startswith(f"{key}=") and one != output]
            for layout in map(Layout, reversed(others[-3:])):
                state = State.load(storage, layout.state)
                if state and state.fingerprint == self._wanted.fingerprint:
                    return Plan.load(storage, layout.plan(state.plan))
        return None
