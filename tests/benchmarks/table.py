"""The table in docs/performance.md: legs of `rayllm bench`, with fewer starts of an engine.

    python -m tests.benchmarks.table [WORKLOAD[:ROWS]/LEG]...

Neighbouring legs of this product are jobs on one cluster with warm engines, and neighbouring scripts with the
same arguments share an engine. Each has the whole GPU.
"""

import itertools
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from airflow_provider_rayllm.client.bench.legs import SYSTEMS
from airflow_provider_rayllm.client.bench.plan import BenchOptions, make_plan
from airflow_provider_rayllm.client.bench.systems import bare_vllm, peers, sentence_transformer
from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.request import JobRequest

WORKLOADS = ["classify", "classify-77", "shared-prefix-spread", "long-tail", "extract", "chat"]
ALL = [f"{name}/{leg}" for leg in ("rayllm", "vllm-tuned") for name in WORKLOADS]
ALL += ["questions/rayllm", "questions/one-question={questions: 1}", "questions/vllm-tuned"]
ALL += ["embed:300000/rayllm", "embed:300000/sentence-transformers-tuned"]
QUERY = ["nvidia-smi", "--query-gpu=utilization.gpu,power.draw", "--format=csv,noheader,nounits", "-lms=200"]


class GPU:
    def __init__(self):
        self.samples = []
        self.process = subprocess.Popen(QUERY, stdout=subprocess.PIPE, text=True)
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        for line in self.process.stdout:
            self.samples.append((time.time(), *map(float, line.split(","))))

    def report(self, title, rows, first, seconds, more):
        during = [one[1:] for one in self.samples if first + 0.5 < one[0] < first + seconds] or [(0, 0)]
        busy, watts = map(statistics.mean, zip(*during, strict=True))
        print(f"== {title}: {rows / seconds:.1f} rows/s, {busy:.0f}% busy, {watts:.0f} W; {more}", flush=True)


def run_jobs(legs, gpu):
    with embedded_ray() as ray:
        # The cluster has a new home folder each time, and that path is in the key of vLLM's compile cache.
        shared = {"keep_warm": 600, "runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
        for title, leg in legs:
            began, request = time.time(), JobRequest(run=leg.spec.model_copy(update=shared))
            done = run_job(
                request, None, ray.cluster, on_line=lambda line: print(line, file=sys.stderr)
            ).summary
            if done.state != "succeeded" or (done.rows_failed and leg.spec.task != "classify"):
                sys.exit(f"== {title} failed: {done.error}")
            off = {name: state for name, state in done.accelerations.items() if state != "on"}
            more = f"{done.prompt_tokens - done.cached_tokens} + {done.generated_tokens} tokens, "
            more += f"{done.engines} engine(s), {done.engine_restarts} restart(s), "
            more += f"start {done.first_request_at - began:.0f} s {off or ''}"
            gpu.report(
                title, done.rows_done, done.first_request_at, done.rows_done / done.rows_per_second, more
            )


def run_scripts(legs, gpu):
    began, spec = time.time(), legs[0][1].spec
    from vllm import LLM

    llm = LLM(spec.model, **peers.engine_arguments(spec))
    for title, leg in legs:
        llm.reset_prefix_cache()
        done = bare_vllm.measure_on(llm, leg)
        more = f"{done.prompt_tokens - done.cached_tokens} + {done.generated_tokens} tokens, "
        more += f"start {done.first_request_at - began:.0f} s"
        gpu.report(title, done.rows, done.first_request_at, done.last_result_at - done.first_request_at, more)
        began = time.time()


def run_sentence_transformers(legs, gpu):
    for title, leg in legs:
        done = sentence_transformer.measure(leg)
        seconds = done.last_result_at - done.first_request_at
        gpu.report(title, done.rows, done.first_request_at, seconds, f"{done.prompt_tokens} tokens")


def run_group(legs):
    gpu, module = GPU(), SYSTEMS[legs[0][1].system]
    try:
        {"product": run_jobs, "bare_vllm": run_scripts}.get(module, run_sentence_transformers)(legs, gpu)
    finally:
        gpu.process.kill()


def leg_of(title, scratch):
    workload, _, leg = title.partition("/")
    workload, _, rows = workload.partition(":")
    # With the seed of the leg before, these would find their texts in the warm engine's cache.
    seed = int(workload == "classify-77" or leg.startswith("one-question"))
    options = BenchOptions(workload, prompts=int(rows) if rows else None, legs=[leg], seed=seed)
    (leg,) = make_plan(options, Path(tempfile.mkdtemp(dir=scratch)), Storage()).legs
    if workload.startswith("shared-prefix"):
        del leg.spec.vllm_kwargs["gpu_memory_utilization"]
    if leg.system.startswith("vllm"):  # as this product's engines have
        leg.spec.vllm_kwargs.setdefault("gpu_memory_utilization", 0.92)
    return title, leg


def what_must_be_equal(titled):
    spec, structured = titled[1].spec, titled[1].spec.sampling_params.structured_outputs
    return titled[1].system == "rayllm" or (spec.model, spec.vllm_kwargs, bool(structured))


if __name__ == "__main__":
    titles = sys.argv[1:] or ALL
    with tempfile.TemporaryDirectory() as scratch:
        for _, group in itertools.groupby([leg_of(title, scratch) for title in titles], what_must_be_equal):
            process = multiprocessing.get_context("spawn").Process(target=run_group, args=[list(group)])
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(process.exitcode)
