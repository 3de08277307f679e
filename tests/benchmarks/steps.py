"""Where a GPU's time goes in a workload of `rayllm bench`, beside what the GPU can do at best.

    python -m tests.benchmarks.steps chat [options of rayllm bench]

It profiles six seconds of one engine, since the kernels of two would count each other's time. The
profiler slows each launch of a kernel, so it overstates the idle time.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter

import torch
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

AFTER_SECONDS, SECONDS = 3, 6
CUDA = torch.profiler.ProfilerActivity.CUDA
KINDS = {
    "attention, ours": "^_attend",
    "FlashAttention": "flash|Flash",
    "matrix products": "nvjet|gemm|cutlass|splitK",
    "the rest": "",
}


class Profiled(AsyncScheduler):
    began = profiler = work = None

    def schedule(self, *arguments, **named):
        self.began = self.began or time.monotonic()
        if self.work is None and time.monotonic() > self.began + AFTER_SECONDS:
            self.work, self.profiler = Counter(), torch.profiler.profile(activities=[CUDA])
            torch.cuda.synchronize()
            self.profiler.start()
            self.began = time.monotonic()
        elif self.profiler and time.monotonic() > self.began + SECONDS:
            self.profiler.stop()
            with open(os.environ["STEPS"], "a") as file:
                print(describe(self.profiler, self.work, self.vllm_config.model_config), file=file)
            self.profiler = None
        step = super().schedule(*arguments, **named)
        if self.profiler:
            added = step.num_scheduled_tokens
            read = sum(self.requests[name].num_computed_tokens for name in added if added[name] == 1)
            self.work.update(steps=1, tokens=sum(added.values()), sequences=len(added), read=read)
        return step


def describe(profiler, work, model):
    events = profiler.profiler.kineto_results.events()
    kernels = [one for one in events if one.device_type() == torch.autograd.DeviceType.CUDA]
    seconds, by_name = Counter(), Counter()
    for kernel in kernels:
        by_name[kernel.name()] += kernel.duration_ns() / 1e9
    for name, spent in by_name.items():
        seconds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += spent
    whole = (max(one.end_ns() for one in kernels) - min(one.start_ns() for one in kernels)) / 1e9
    seconds["idle"] = whole - seconds.total()

    shape = model.hf_config
    width, layers = shape.hidden_size, shape.num_hidden_layers
    cache_width = model.get_total_num_kv_heads() * model.get_head_size()
    inner = 2 * shape.ffn_dim if hasattr(shape, "ffn_dim") else 3 * shape.intermediate_size
    products = work["tokens"] * layers * (2 * width + 2 * cache_width + inner)
    operations = 2 * width * (products + work["sequences"] * shape.vocab_size)
    cache_bytes = work["read"] * layers * cache_width * 4
    return "\n".join(
        [
            f"{work['steps']} steps in {whole:.1f} s, of {work['tokens'] / work['steps']:.0f} tokens "
            f"and {work['sequences'] / work['steps']:.0f} sequences",
            *(f"  {spent / whole:6.1%}  {kind}" for kind, spent in seconds.most_common()),
            f"The matrix products ran at {operations / seconds['matrix products'] / 1e12:.0f} TFLOP/s.",
            f"Attention for one token had contexts of {cache_bytes / 1e12:.2f} TB, "
            f"and ours took {seconds['attention, ours']:.2f} s.",
            *(f"  {spent / whole:6.1%}  {name[:90]}" for name, spent in by_name.most_common(12)),
        ]
    )


def times_a_second(work):
    """After two seconds of it, when the GPU has lowered its clock to stay within its power."""
    for _ in range(2):
        began, times = time.monotonic(), 0
        while time.monotonic() < began + 2:
            for _ in range(20):
                work()
            torch.cuda.synchronize()
            times += 20
    return times / (time.monotonic() - began)


def print_the_ceilings():
    one, other = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    print(
        f"This GPU sustains {times_a_second(lambda: one @ other.T) * 2 * 8192**3 / 1e12:.0f} TFLOP/s", end=""
    )
    data = torch.randn(2**30, device="cuda")
    print(f", and reads {times_a_second(data.sum) * data.nbytes / 1e12:.2f} TB/s.")


if __name__ == "__main__":
    leg = {"gpus_per_worker": 1, "vllm_kwargs": {"scheduler_cls": f"{__spec__.name}.Profiled"}}
    command = [
        "-m",
        "airflow_provider_rayllm.client.cli",
        "bench",
        *sys.argv[1:],
        f"--leg=one={json.dumps(leg)}",
    ]
    with tempfile.NamedTemporaryFile("r") as found:
        variables = {"STEPS": found.name, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, *command], env=os.environ | variables, check=True)
        print(found.read() or f"The job must last over {AFTER_SECONDS + SECONDS} s. Raise --prompts.")
    print_the_ceilings()
