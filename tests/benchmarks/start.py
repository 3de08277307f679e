"""Seconds from the command to the first request, cold and warm, beside a bare vLLM script.

    python -m tests.benchmarks.start MODEL [--vllm-kwargs JSON] [--legs bare private cluster warm]

Each leg is a new process, and prints where its time went. A model's first two starts on a machine fill vLLM's
caches, so begin with `bare bare private private` there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from airflow_provider_rayllm.client.cluster.embedded import embedded_ray

BARE = """
import json, sys, time
from vllm import LLM, SamplingParams
llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
print("\\n" + json.dumps({"first_request_at": time.time()}), flush=True)
llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=1), use_tqdm=False)
"""
SHORTEST_STEP = 0.1


def measure(leg, command, timeline):
    began = time.time()
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not results:
        sys.exit(f"{leg} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    first, reused = results[-1]["first_request_at"], results[-1].get("engines_reused", 0)
    print(
        f"\n{leg}: first request after {first - began:.1f} s, of {time.time() - began:.1f} s; reused {reused}"
    )
    for start, end, pid, step in sorted(map(json.loads, timeline.read_text().splitlines())):
        if began <= start <= first and (
            end - start >= SHORTEST_STEP or step.startswith(("a process", "Worker"))
        ):
            print(f"  {start - began:5.1f} {end - began:5.1f}  {pid:>7}  {step}", flush=True)
    return round(first - began, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--vllm-kwargs", default="{}")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--legs", nargs="+", default=["bare", "private", "cluster", "warm", "warm", "warm"])
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rows = (json.dumps({"q": f"What is {number} times seven?"}) + "\n" for number in range(args.rows))
        (folder / "in.jsonl").write_text("".join(rows))
        # The cluster has a new home folder each time, and that path is in the key of vLLM's compile cache.
        settings = {"runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
        (folder / "job.yaml").write_text(json.dumps(settings | {"vllm_kwargs": json.loads(args.vllm_kwargs)}))
        paths = [
            Path(__file__).parent / "timeline",
            Path(__file__).parents[2],
            os.environ.get("PYTHONPATH", "."),
        ]
        os.environ |= {"TIMELINE": str(folder / "timeline"), "PYTHONPATH": os.pathsep.join(map(str, paths))}
        os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        cluster, seconds = None, []
        for number, leg in enumerate(args.legs):
            command = [
                "-m",
                "airflow_provider_rayllm.client.cli",
                "run",
                "--json",
                "--config",
                f"{folder}/job.yaml",
            ]
            command += ["--model", args.model, "--input", f"{folder}/in.jsonl", "--input-column", "q"]
            command += ["--output", f"{folder}/out{number}", "--max-tokens", "1"]
            if leg == "bare":
                command = ["-c", BARE, args.model, args.vllm_kwargs]
            elif leg != "private":
                cluster = cluster or stack.enter_context(embedded_ray()).cluster
                os.environ["RAY_AUTH_TOKEN"] = cluster.token
                command += ["--ray-address", cluster.address, "--keep-warm", "600"]
            seconds.append((leg, measure(leg, command, folder / "timeline")))
    print("\n" + json.dumps(seconds))


if __name__ == "__main__":
    main()
