"""How many workers one driver can feed. The driver and Ray's calls are real; the workers only keep time.

python -m tests.benchmarks.driver WORKERS...
"""

import asyncio
import itertools
import os
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_rayllm.checkpoint.documents import Marker, Totals
from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from airflow_provider_rayllm.engines.protocol import EngineLimits
from airflow_provider_rayllm.runtime.inference.window import lease_rows, window_rows
from airflow_provider_rayllm.runtime.messages import Report
from airflow_provider_rayllm.runtime.pool.meter import Gauges
from airflow_provider_rayllm.runtime.work import Saved
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.fake_engine import FakeModel
from tests.support.jobs import LocalBackend, LocalReservation, attempt_for

RATE, LIMITS, ROWS_A_SAVE = 222, EngineLimits(max_sequences=1024), 1000
WARM_UP_SECONDS, MEASURED_SECONDS = 10, 20


class SimulatedWorker:
    """Answers at RATE while its window is full, and reports as often as a real worker."""

    def __init__(self):
        self.leases, self.held, self.done, self.saved, self.at = deque(), 0, 0.0, 0, time.monotonic()

    async def exchange(self, orders):
        self._work()
        self.leases += orders.leases
        self.held += sum(len(lease.positions) for lease in orders.leases)
        report = Report(published={job.key: marker_of(job) for job in orders.publish})
        if not (orders.publish or (orders.leases and self._wanted())):
            await asyncio.sleep(min(1, (ROWS_A_SAVE + self.saved - self.done) / RATE))
        self._work()
        if self.done - self.saved >= ROWS_A_SAVE:
            while self.leases and self.saved + len(self.leases[0].positions) <= self.done:
                lease = self.leases.popleft()
                self.saved += len(lease.positions)
                report.settled.append(lease.id)
                report.saved.append(Saved(lease.shard.key, Totals(rows=len(lease.positions))))
        report.wanted_rows, report.gauges = self._wanted(), Gauges(int(self.done), 0, 0, 1, 0)
        return report

    def _wanted(self):
        return max(0, int(window_rows(LIMITS) + 2 * lease_rows(LIMITS) - (self.held - self.done)))

    def _work(self):
        now = time.monotonic()
        fullness = min(1, (self.held - self.done) / LIMITS.max_sequences)
        self.done, self.at = min(self.held, self.done + fullness * RATE * (now - self.at)), now


def marker_of(job):
    fields = dict.fromkeys(["key", "fingerprint", "file", "sha256", "version"], job.key)
    return Marker(**fields, size=1, totals=Totals(rows=job.shard.rows), finished_at=0)


class Host:
    """One actor stands for all workers, since a process for each would not fit."""

    def __init__(self):
        self.workers = {}

    async def call(self, number, method, *arguments):
        if method == "exchange":
            return await self.workers[number].exchange(*arguments)
        self.workers.setdefault(number, SimulatedWorker())
        return {"start": LIMITS, "stop": Report()}.get(method)

    async def rows(self):
        return sum(worker.done for worker in self.workers.values()), time.process_time()


def measure(ray, workers, folder):
    host, numbers = ray.remote(Host).options(max_concurrency=10**5).remote(), itertools.count()

    class Handle:
        def __init__(self):
            self.number = next(numbers)

        async def call(self, method, *arguments):
            return await host.call.remote(self.number, method, *arguments)

        async def close(self):
            pass

    LocalReservation.launch = lambda *_: Handle()
    rows = pa.table({"question": pa.repeat("q", 40_000)})
    for number in range(workers):
        (folder / "in" / f"day={number // 100}").mkdir(parents=True, exist_ok=True)
        pq.write_table(rows, folder / "in" / f"day={number // 100}" / f"{number}.parquet")
    paths = {"input_path": str(folder / "in"), "output_path": str(folder / "out")}
    spec = JobSpec(
        model=FakeModel(folder / "model").path, input_column="question", num_workers=workers, **paths
    )

    async def sample():
        return *(await host.rows.remote()), time.process_time(), time.monotonic()

    async def run():
        attempt = attempt_for(JobRequest(run=spec), backend=LocalBackend(room=workers))
        running = asyncio.create_task(attempt.run())
        while not (await sample())[0]:
            await asyncio.sleep(0.5)
        await asyncio.sleep(WARM_UP_SECONDS)
        before = await sample()
        await asyncio.sleep(MEASURED_SECONDS)
        rows, host_cpu, cpu, seconds = (now - then for now, then in zip(await sample(), before, strict=True))
        print(
            f"{workers} workers: {rows / seconds:,.0f} rows/s, {rows / seconds / RATE / workers:.0%}. "
            f"CPU: the driver {cpu / seconds:.0%}, the simulation {host_cpu / seconds:.0%}"
        )
        attempt.stop()
        await running

    asyncio.run(run())
    ray.kill(host)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.getcwd()
    with embedded_ray() as cluster:
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=cluster.cluster.token)
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        import ray

        ray.init((cluster.folder / "ray_current_cluster").read_text().strip(), _node_ip_address="127.0.0.1")
        for count in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                measure(ray, int(count), Path(scratch))
