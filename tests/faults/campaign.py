"""One job on real Ray, kept running as Airflow's retries would, while faults are dealt to it."""

import io
import json
import os
import signal
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import pyarrow.parquet as pq

from airflow_provider_rayllm.cluster.run import run_job
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.storage.router import Storage
from tests.support.fake_engine import FakeModel
from tests.support.flaky_s3 import FAILURES
from tests.support.jobs import questions
from tests.support.ray_nodes import is_alive, wait_for

WORKERS, IN_FLIGHT, FREQUENCY = 2, 10, 40
HANG_SECONDS = 180


@dataclass
class Fault:
    kind: str
    storage: str
    engines_ended: set
    redone: int = 0

    @property
    def allowed(self):
        return len(self.engines_ended) * (IN_FLIGHT + FREQUENCY)


class Round:
    def __init__(self, nodes, proxy, access, root, model_folder, rows, random):
        self.nodes, self.proxy, self.root, self.rows, self.random = nodes, proxy, root, rows, random
        self.storage, self.faults, self.summary, self.log = Storage(access), [], None, []
        self.model = FakeModel(model_folder, delay=0.15, max_sequences=8)
        for day, first in enumerate(range(0, rows, rows // 4), 1):
            lines = "".join(json.dumps(row) + "\n" for row in questions(rows // 4, first))
            self.storage.write(f"{root}/in/dt=2026-12-0{day}/a.jsonl", lines.encode())
        spec = JobSpec(
            model=self.model.path,
            input_path=f"{root}/in",
            output_path=f"{root}/out",
            input_column="question",
            num_workers=WORKERS,
            rows_per_shard=150,
            checkpoint_config={"checkpoint_frequency": FREQUENCY},
            max_engine_restarts=100,
        )
        self.request = JobRequest(run=spec, s3=access.s3.model_copy(update={"endpoint_url": proxy.endpoint}))
        self.abandoned = False
        self.client = threading.Thread(target=self._try_until_it_succeeds, daemon=True)
        self.client.start()

    def _try_until_it_succeeds(self):
        while not self.abandoned and not (self.summary and self.summary.state == "succeeded"):
            try:
                self.summary = run_job(
                    self.request,
                    None,
                    self.nodes.cluster,
                    on_line=self.log.append,
                    is_cancelled=lambda: self.abandoned,
                ).summary
            except RayLLMError:  # the head is down
                time.sleep(1)

    def busy_engines(self, since):
        recent = max(since, time.time() - 0.6)
        return {event["pid"] for event in self.model.events("answers")[-300:] if event["time"] > recent}

    def wait_for_rows_in_flight(self):
        """The engines that are answering, or nothing if too few rows are left for a fault to matter."""
        since = time.time()

        def nearly_done():
            return len(set(self.model.answered())) > self.rows - 250

        def all_busy():
            return len(list(filter(is_alive, self.busy_engines(since)))) == WORKERS

        wait_for(
            lambda: nearly_done() or all_busy(),
            HANG_SECONDS,
            "the job to go on:\n" + "\n".join(self.log[-20:]),
        )
        time.sleep(self.random.uniform(0.3, 1.2))
        return set() if nearly_done() else set(filter(is_alive, self.busy_engines(since)))

    def deal(self, kind, engines):
        victim = self.random.choice(sorted(engines))
        if kind == "driver":
            self.nodes.driver().kill()
        elif kind == "worker":
            os.kill(victim, signal.SIGKILL)
        elif kind == "engine":
            self.model.kill_the_engine()
        elif kind == "node":
            self.nodes.add(self.nodes.kill_node(self.nodes.node_of(victim)))
        elif kind == "head":
            self.nodes.restart_head()
        elif kind == "s3 errors":
            before = self.proxy.failed
            self.proxy.fail(self.random.choice(FAILURES), seconds := self.random.uniform(1.5, 3))
            time.sleep(seconds)
            assert self.proxy.failed > before
        elif kind == "full disk":
            self._fill_the_disk(self.random.uniform(1.5, 3))
        if kind not in ("s3 errors", "full disk"):
            ended = all if kind in ("driver", "head") else any
            wait_for(lambda: ended(not is_alive(pid) for pid in engines), HANG_SECONDS, "the engine to end")
        storage = "S3" if self.root.startswith("s3://") else "disk"
        self.faults.append(Fault(kind, storage, {pid for pid in engines if not is_alive(pid)}))

    def _fill_the_disk(self, seconds):
        filler, before, until = f"{self.root}/filler", len(self.log), time.monotonic() + seconds
        with open(filler, "wb", buffering=0) as file:
            while time.monotonic() < until or not any("No space left" in line for line in self.log[before:]):
                assert time.monotonic() < until + 30, "the job never met the full disk"
                with suppress(OSError):
                    while True:
                        file.write(bytes(2**16))
                time.sleep(0.02)
        os.unlink(filler)

    def finish(self):
        """Checks the output, and charges each redone row to the fault that ended the engine that had it."""
        self.client.join(HANG_SECONDS)
        assert not self.client.is_alive(), "the job hangs:\n" + "\n".join(self.log[-20:])
        files = [
            file for file in self.storage.list_tree(f"{self.root}/out") if file.path.endswith(".parquet")
        ]
        tables = (pq.ParquetFile(io.BytesIO(self.storage.read(file.path)[0])).read() for file in files)
        rows = [(row["id"], row["response"]) for table in tables for row in table.to_pylist()]
        assert rows == [(number, f"echo: question {number}") for number in range(self.rows)]
        assert self.summary.rows_generated + self.summary.rows_resumed == self.rows

        last_engine, wasted = {}, Counter()
        for event in self.model.events("answers"):
            if event["prompt"] in last_engine:
                wasted[last_engine[event["prompt"]]] += 1
            last_engine[event["prompt"]] = event["pid"]
        for fault in self.faults:
            fault.redone = sum(wasted.pop(pid, 0) for pid in fault.engines_ended)
            assert fault.redone <= fault.allowed, fault
        assert not wasted, "rows were redone by an engine that no fault had ended"
        return self.faults
