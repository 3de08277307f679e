"""Keeps the record of an attempt: for the report's chart, and for the approval after its task."""

import asyncio
import uuid
from contextlib import suppress

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.paths import join, name_of
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.runtime.pool.meter import Meter
from airflow_provider_rayllm.status.runs import Run
from airflow_provider_rayllm.status.summary import JobStatus, Summary

_TIMELINE_POINTS = 300


def note_the_review(storage: Store, status: JobStatus, task_run: str) -> list[str]:
    """Returns how the task's tries ended that left other results. A try without work counts too."""
    folder, task, ids = Layout(status.summary.output_path).runs, digest(task_run), digest(status.review_ids)
    storage.write(join(folder, f"{task}.{ids}.{status.summary.state}.review"), b"")
    names = (name_of(file.path).split(".") for file in storage.list_folder(folder).files)
    return [name[2] for name in names if name[0] == task and name[1] != ids]


class RunRecord:
    def __init__(self, storage: Store, meter: Meter, run: Run) -> None:
        self._storage, self._meter, self._run = storage, meter, run
        name = f"{int(run.started_at * 1000):015d}-{run.job_name or uuid.uuid4().hex[:8]}.run"
        self._path = join(Layout(run.summary.output_path).runs, name)

    @property
    def phase(self) -> str:
        """As it was last stored."""
        return self._run.phase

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
