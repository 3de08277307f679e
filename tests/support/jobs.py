"""Runs the whole job in this process, with the real driver and workers but no Ray."""

import asyncio
import json
from pathlib import Path
from unittest.mock import AsyncMock

import pyarrow.parquet as pq

from airflow_provider_rayllm.runtime.attempt import Attempt
from airflow_provider_rayllm.runtime.pool.failure import EngineFailure, WorkerLostError
from airflow_provider_rayllm.runtime.pool.packing import GPU
from airflow_provider_rayllm.runtime.worker import Worker
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest, RetrySpec


class LocalBackend:
    """`room` is how many workers fit."""

    can_grow, warm = True, None

    def __init__(self, room=64, gpu=None):
        self.room, self.the_gpu = asyncio.Semaphore(room), gpu or GPU(None, 0)
        self.workers = []

    def nodes(self):
        return [{"CPU": 64}]

    def free_resources(self):
        return {"CPU": 0}

    def reserve(self, placement, may_stay):
        return LocalReservation(self)

    def spread(self, function, items):
        return [function(item) for item in items]

    async def close(self):
        pass


class LocalReservation:
    def __init__(self, backend):
        self.backend, self.held = backend, False

    async def ready(self):
        self.held = await self.backend.room.acquire()
        return []

    def launch(self, engines):
        self.backend.workers.append(LocalWorker(self.backend.the_gpu))
        return self.backend.workers[-1]

    def release(self):
        if self.held:
            self.backend.room.release()


class LocalWorker:
    def __init__(self, gpu):
        self.gpu = AsyncMock(return_value=gpu)
        self.worker, self.lost = Worker(), asyncio.get_running_loop().create_future()

    async def call(self, method, *arguments):
        call = asyncio.ensure_future(getattr(self.worker, method)(*arguments))
        try:
            await asyncio.wait([call, self.lost], return_when="FIRST_COMPLETED")
            if self.lost.done():
                raise WorkerLostError(self.lost.result())
            return call.result()
        finally:
            call.cancel()

    def kill(self, kind="killed"):
        if not self.lost.done():
            self.lost.set_result(EngineFailure(kind, f"The worker was {kind}."))

    async def close(self):
        await self.worker.close()


def attempt_for(request, access=None, backend=None, emit=lambda status: None):
    return Attempt(request, access or Access(), lambda: backend or LocalBackend(), emit)


def job_status(access=None, backend=None, **settings):
    return asyncio.run(attempt_for(JobRequest(run=JobSpec.parse(settings)), access, backend).run())


def run_job(access=None, backend=None, **settings):
    """The summary. A job that fails is returned too, with its state and error."""
    return job_status(access, backend, **settings).summary


def retry_job(output_path, access=None, **settings):
    request = JobRequest(retry=RetrySpec.parse({"output_path": str(output_path), **settings}))
    return asyncio.run(attempt_for(request, access).run()).summary


def write_jsonl(path, rows):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def questions(count, first=0):
    return [{"id": number, "question": f"question {number}"} for number in range(first, first + count)]


def read_output(folder):
    """As any reader of the folder sees it."""
    return pq.read_table(str(folder)).to_pylist()
