"""One job on real Ray, kept running as Airflow's retries would, and the check of what it leaves."""

import io
import json
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import pyarrow.parquet as pq

from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.ray_nodes import is_alive, wait_for

IN_FLIGHT, FREQUENCY, SHARD_ROWS = 10, 40, 150
AT_RISK = IN_FLIGHT + FREQUENCY
DELAY = 0.15
# A run notices a takeover when it next stores its progress, every 2 to 3 s, and answers rows until then.
UNTIL_A_TAKEOVER_IS_NOTICED = round(4 * IN_FLIGHT / DELAY)
HANG_SECONDS = 120
TAKEN_OVER = "Another run took over"


@dataclass
class Fault:
    kind: str
    engines_ended: set = field(default_factory=set)
    redone: int = 0

    @property
    def allowed(self):
        unaware = UNTIL_A_TAKEOVER_IS_NOTICED if self.kind == "second run" else 0
        return len(self.engines_ended) * (AT_RISK + unaware)


class Round:
    def __init__(self, nodes, proxy, access, root, model, rows, marks=None, **settings):
        """`marks` has the words that some rows, by number, end with."""
        self.nodes, self.proxy, self.root, self.model = nodes, proxy, root, model
        self.storage, self.faults, self.log = Storage(access), [], []
        self.summary, self.failed_tries, self.runs, self.abandoned = None, [], [], False
        self.prompts = [f"question {n:05} {(marks or {}).get(n, 'plain')}" for n in range(rows)]
        self.write_input("a.jsonl")
        self.settings = {
            "model": model.path,
            "input_path": f"{root}/in",
            "output_path": f"{root}/out",
            "input_column": "question",
            "num_workers": 2,
            "rows_per_shard": SHARD_ROWS,
            "checkpoint_config": {"checkpoint_frequency": FREQUENCY},
            **settings,
        }
        self.s3 = access.s3.model_copy(update={"endpoint_url": proxy.endpoint})
        self.start_a_run()

    def write_input(self, name):
        lines = [json.dumps({"id": n, "question": prompt}) + "\n" for n, prompt in enumerate(self.prompts)]
        for day in range(4):
            part = "".join(lines[day * len(lines) // 4 : (day + 1) * len(lines) // 4])
            for old in self.storage.list_tree(folder := f"{self.root}/in/dt=2026-12-0{day + 1}"):
                self.storage.delete(old.path)
            self.storage.write(f"{folder}/{name}", part.encode())

    def start_a_run(self):
        # The price differs, since a run with the very same settings would attach to the other's Ray job.
        spec = JobSpec(**self.settings, gpu_hour_price=len(self.runs) + 1)
        request = JobRequest(run=spec, s3=self.s3)
        self.runs.append(threading.Thread(target=self._try_until_it_succeeds, args=[request], daemon=True))
        self.runs[-1].start()

    def _try_until_it_succeeds(self, request):
        while not self.abandoned:
            try:
                summary = run_job(
                    request,
                    None,
                    self.nodes.cluster,
                    on_line=self.log.append,
                    is_cancelled=lambda: self.abandoned,
                ).summary
            except RayLLMError:  # the head is down
                time.sleep(1)
                continue
            if summary.state == "succeeded":
                self.summary = summary
                return
            self.failed_tries.append(summary.error)
            if TAKEN_OVER in summary.error:
                return

    def wait_for(self, condition, what):
        return wait_for(condition, HANG_SECONDS, what)

    def wait_for_rows_in_flight(self):
        """The engines, once each has saved rows. Nothing if too few rows are left for a fault to matter."""
        since = time.time()

        def look():
            answers = self.model.events("answers")
            if len({event["prompt"] for event in answers}) > len(self.prompts) - 250:
                return [set()]
            counts = Counter(event["pid"] for event in answers)
            busy = {event["pid"] for event in answers if event["time"] > max(since, time.time() - 0.6)}
            engines = {pid for pid in busy if counts[pid] > AT_RISK and is_alive(pid)}
            return [engines] if len(engines) == self.settings["num_workers"] else None

        return self.wait_for(look, "the job to go on")[0]

    def finish(self, errors=None):
        """Checks the output. `errors` has the rows that must be error rows, each with words of its error."""
        errors = errors or {}
        for run in self.runs:
            run.join(2 * HANG_SECONDS)
            assert not run.is_alive(), "the job hangs"
        assert self.summary, self.failed_tries
        files = [
            file for file in self.storage.list_tree(f"{self.root}/out") if file.path.endswith(".parquet")
        ]
        tables = (pq.ParquetFile(io.BytesIO(self.storage.read(file.path)[0])).read() for file in files)
        rows = [row for table in tables for row in table.to_pylist()]
        assert [(row["id"], row["response"]) for row in rows] == [
            (n, None if n in errors else f"echo: {prompt}") for n, prompt in enumerate(self.prompts)
        ]
        for number, words in errors.items():
            assert words in rows[number]["response_error"]
        summary = self.summary
        assert summary.rows_generated + summary.rows_resumed + summary.rows_reused + len(errors) == len(rows)
        self._charge_the_rework()

    def _charge_the_rework(self):
        """Each redone row goes to the fault that ended the engine that had it."""
        last_engine, wasted = {}, Counter()
        for event in self.model.events("answers"):
            if event["prompt"] in last_engine:
                wasted[last_engine[event["prompt"]]] += 1
            last_engine[event["prompt"]] = event["pid"]
        for fault in self.faults:
            fault.redone = sum(wasted.pop(pid, 0) for pid in fault.engines_ended)
            assert fault.redone <= fault.allowed, fault
        assert not wasted, "rows were redone by an engine that no fault had ended"
