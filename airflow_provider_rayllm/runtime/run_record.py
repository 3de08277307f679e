"""Keeps the record of an attempt, from which the report draws its chart."""

import asyncio
import uuid
from contextlib import suppress

from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.runtime.pool.meter import Meter
from airflow_provider_rayllm.status.runs import Run
from airflow_provider_rayllm.status.summary import Summary

_TIMELINE_POINTS = 300


class RunRecord:
    def __init__(self, storage: Store, meter: Meter, run: Run) -> None:
        self._storage, self._meter, self._run = storage, meter, run
        name = f"{int(run.started_at * 1000):015d}-{run.job_name or uuid.uuid4().hex[:8]}.run"
        self._path = join(Layout(run.summary.output_path).runs, name)

    @property
    def phase(self) -> str:
        """As it was last stored."""
        return self._run.phase

    def note_review(self, ids: dict[str, str]) -> None:
        self._run.review_ids = ids

    def extend_timeline(self) -> None:
        points, seconds = self._run.timeline, max(round(self._meter.seconds, 1), 0.1)
        if len(points) > 1 and points[-1][0] - points[-2][0] < 2 * seconds / _TIMELINE_POINTS:
            points.pop()
        points.append((seconds, self._meter.rows, self._meter.generated_tokens))
        if len(points) > _TIMELINE_POINTS:
            del points[1:-1:2]

    async def store(self, summary: Summary) -> None:
        self._run.summary, self._run.phase = summary, self._meter.phase
        self.extend_timeline()
        with suppress(StorageError):  # without it, a sensor waits for the task's end
            await asyncio.to_thread(self._storage.write, self._path, self._run.sealed())
