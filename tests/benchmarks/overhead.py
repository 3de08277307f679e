"""What the product costs around an engine that answers at once. These are figures, not tests.

python -m tests.benchmarks.overhead rate function scale reuse checks files lag
"""

import asyncio
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random
from unittest import mock

import psutil

from airflow_provider_rayllm.checkpoint.claim import Claim
from airflow_provider_rayllm.client.bench.models import BenchTokenizer
from airflow_provider_rayllm.client.bench.workloads import WORKLOADS
from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.engines.protocol import EngineSetup, Request
from airflow_provider_rayllm.planner import planner
from airflow_provider_rayllm.runtime import tracker
from airflow_provider_rayllm.runtime.inference.pipeline import Pipeline
from airflow_provider_rayllm.runtime.inference.tokenizer_pool import open_pool
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support import jobs
from tests.support.fake_engine import FakeModel
from tests.support.injection import inject

TOKENIZER = BenchTokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
WORDS = TOKENIZER.one_token_words()
_STEPS_OF_CHECKS = [
    (planner.BaselineReader, "read_for"),
    (planner, "require_labels"),
    (tracker, "review_files"),
    (Claim, "swap_in_staged_files"),
]


def spec_for(folder, tokenize=True):
    model = FakeModel(
        folder / "model", tokenizes_itself=not tokenize, log=False, max_sequences=1024, answer="a b c"
    )
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZER.folder / name, model.folder / name)
    paths = {"input_path": str(folder / "in"), "output_path": str(folder / "out")}
    return JobSpec(model=model.path, input_column="question", overwrite=True, **paths)


def run_on_ray(ray, folder, prompts, files=1, name="a", **settings):
    """The summary, and for the driver plus the worker their peak memory in MiB and their CPU seconds."""
    shutil.rmtree(folder / "in", ignore_errors=True)
    (folder / "in").mkdir(parents=True)
    lines = [json.dumps({"id": row, "question": text}) + "\n" for row, text in enumerate(prompts)]
    for number in range(files):
        (folder / "in" / f"{name}{number}.jsonl").write_text("".join(lines[number::files]))
    peaks, used, done = {}, {}, threading.Event()

    def watch():
        while not done.wait(1):
            for process in psutil.Process(ray.keeper_pid).children(recursive=True):
                with suppress(psutil.Error, OSError, IndexError):
                    if any(
                        name in " ".join(process.cmdline()) for name in ("runtime.driver", "EngineWorker")
                    ):
                        status = Path(f"/proc/{process.pid}/status").read_text()
                        peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) / 1024
                        used[process.pid] = sum(process.cpu_times()[:2])

    threading.Thread(target=watch, daemon=True).start()
    spec = JobSpec.parse(spec_for(folder).model_dump() | settings)
    summary = run_job(JobRequest(run=spec), cluster=ray.cluster, poll_interval=2).summary
    done.set()
    assert summary.state == "succeeded", summary.error
    return summary, sum(peaks.values()), sum(used.values())


def rate(folder):
    prompts = WORKLOADS["chat"].make_prompts(Random(0), WORDS, 40_000)
    with embedded_ray() as ray:
        summary, *_ = run_on_ray(ray, folder, (prompt.content for prompt in prompts))
    tokens = summary.prompt_tokens / summary.rows_total
    print(f"rate: {summary.rows_per_second:.0f} rows/s on 40,000 prompts of {tokens:.0f} tokens")


def function(folder):
    """A row function that makes one call, and the plain job, in turns."""
    source = "async def one(row, llm) -> str:\n    return (await llm.generate(row['question'])).text\n"
    (folder / "calls.py").write_text(source)
    prompts = [prompt.content for prompt in WORKLOADS["chat"].make_prompts(Random(0), WORDS, 40_000)]
    ratios = []
    with embedded_ray() as ray:
        for turn in range(int(os.environ.get("TURNS", 3))):
            plain, called = (
                run_on_ray(ray, folder / f"{turn}{bool(name)}", prompts, row_function=name)[0].rows_per_second
                for name in (None, f"{folder}/calls.py:one")
            )
            ratios.append(called / plain)
            print(f"function: {called:.0f} rows/s, and {plain:.0f} for the plain job", flush=True)
    print(f"function: {statistics.median(ratios):.2f} x the plain job, at the median")


def scale(folder):
    random = Random(0)
    with embedded_ray() as ray:
        for rows in (100_000, 1_000_000):
            prompts = (" ".join(random.choices(WORDS, k=20)) for _ in range(rows))
            summary, memory, _ = run_on_ray(ray, folder / str(rows), prompts)
            seconds, speed = summary.total_seconds, summary.rows_per_second
            print(f"scale: {rows:,} rows in one file: {seconds} s, {speed:.0f} rows/s, peak {memory:.0f} MiB")


def reuse(folder):
    random = Random(0)
    with embedded_ray() as ray:
        for rows in (100_000, 1_000_000):
            prompts = [" ".join(random.choices(WORDS, k=20)) for _ in range(rows)]
            fresh, _, fresh_cpu = run_on_ray(ray, folder / str(rows), prompts, files=5)
            prompts[: rows // 100] = (f"{prompt} changed" for prompt in prompts[: rows // 100])
            random.shuffle(prompts)
            again, memory, cpu = run_on_ray(ray, folder / str(rows), prompts, files=5, name="b")
            print(
                f"reuse: {rows:,} rows: fresh {fresh.total_seconds} s ({fresh_cpu:.0f} of CPU); "
                f"{again.rows_generated:,} new ones {again.total_seconds} s ({cpu:.0f} of CPU), "
                f"peak {memory:.0f} MiB, {again.seconds_by_phase}",
                flush=True,
            )


def checks(folder):
    """All three kinds on every row, with the worst case for each: answers that all differ."""
    measured = []

    def timed(owner, name):
        def call(*arguments):
            began, used = time.monotonic(), time.process_time()
            result = original(*arguments)
            measured.append((name, time.monotonic() - began, time.process_time() - used))
            return result

        original = getattr(owner, name)
        return mock.patch.object(owner, name, call)

    random, model = Random(0), FakeModel(folder / "model", log=False, max_sequences=1024)
    for rows in (100_000, 1_000_000):
        texts = (" ".join(random.choices(WORDS, k=20)) for _ in range(rows))
        with (source := folder / f"{rows}.jsonl").open("w") as file:
            file.writelines(json.dumps({"question": one, "label": f"echo: {one}"}) + "\n" for one in texts)
        settings = {"model": model.path, "input_path": source, "input_column": "question"}
        settings["output_format"] = os.environ.get("FORMAT", "parquet")
        wanted = [
            {"type": "share", "where": [("response", "!=", "")], "at_least": 0.98},
            {"type": "accuracy", "against": "label", "at_least": 0.9},
            {"type": "drift", "against": folder / f"plain{rows}", "at_most": 0.1},
        ]
        for name, more in (("plain", {}), ("checked", {"checks": wanted})):
            measured.clear()
            Path("/proc/self/clear_refs").write_text("5")
            with ExitStack() as stack:
                for owner, step in _STEPS_OF_CHECKS:
                    stack.enter_context(timed(owner, step))
                used = time.process_time()
                summary = jobs.run_job(**settings, **more, output_path=folder / f"{name}{rows}")
            assert summary.state == "succeeded", summary.error
            peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
            own = ", ".join(f"{step} {wall:.2f} s ({cpu:.2f} of CPU)" for step, wall, cpu in measured)
            print(
                f"checks: {rows:,} rows, {name}: {summary.total_seconds} s "
                f"({time.process_time() - used:.1f} of CPU), peak {peak:.0f} MiB; {own}",
                flush=True,
            )


def files(folder):
    for number in range(10_000):
        jobs.write_jsonl(folder / "in" / f"{number:05d}.jsonl", jobs.questions(2, 2 * number))
    summary = jobs.run_job(**spec_for(folder, tokenize=False).model_dump())
    assert summary.shards_done == 10_000, summary.error
    print(f"files: 10,000 planned in {summary.seconds_by_phase['planning']} s of {summary.total_seconds} s")
    began = time.monotonic()
    command = [sys.executable, "-m", "airflow_provider_rayllm.client.cli", "status", str(folder / "out")]
    subprocess.run(command, check=True, capture_output=True)
    print(f"files: `rayllm status` of 10,000 shards in {time.monotonic() - began:.1f} s")


def lag(folder):
    spec, random = spec_for(folder), Random(0)
    texts = [" ".join(random.choices(WORDS, k=6000)) for _ in range(256)]
    tokenizer = open_pool(EngineSetup(spec, Access()), spec).original

    async def measure(name, work):
        lags, task = [], asyncio.create_task(work)
        while not task.done():
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            lags.append(1000 * (time.perf_counter() - began) - 1)
        await task
        print(f"lag: {name}: median {statistics.median(lags):.1f} ms, worst {max(lags):.1f} ms")

    async def on_the_loop(requests):
        for start in range(0, len(requests), 16):
            tokenizer.encode(requests[start : start + 16])
            await asyncio.sleep(0.001)

    async def answer(pipeline, requests):
        answered = []
        await pipeline.send(pipeline.prepare(requests), lambda index, _: answered.append(index))
        while len(answered) < len(requests):
            await asyncio.sleep(0.001)

    async def both():
        requests = [Request(spec.sampling_params, text=text, chat_if_possible=True) for text in texts]
        pipeline = Pipeline(EngineSetup(spec, Access()), {0: spec}, spec.timeouts)
        await pipeline.start()
        await answer(pipeline, requests[:1])
        await measure("tokenizing on the event loop", on_the_loop(requests))
        await measure("tokenizing in the pool", answer(pipeline, requests))
        await pipeline.close()

    asyncio.run(both())


if __name__ == "__main__":
    inject()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            {one.__name__: one for one in (rate, function, scale, reuse, checks, files, lag)}[name](
                Path(scratch)
            )
