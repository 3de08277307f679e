"""On PYTHONPATH, this has every Python process note when it passes the steps of a job's start."""

import functools
import inspect
import json
import os
import sys
import time
from importlib.machinery import SourceFileLoader

OURS = "airflow_provider_rayllm."
# Each module's import is a step, and so is the first call of these functions in it.
STEPS = {
    "ray": [],
    "torch": [],
    "vllm": [],
    "vllm.renderers": [],
    "vllm.v1.engine.async_llm": [],
    "vllm.engine.arg_utils": ["EngineArgs.create_model_config", "EngineArgs.create_engine_config"],
    "vllm.v1.engine.core": ["EngineCore.__init__"],
    OURS + "client.cluster.prepare": ["for_embedded_ray"],
    OURS + "client.cluster.embedded": ["_wait_until_ready"],
    OURS + "client.cluster.submit": ["submit_or_attach"],
    OURS + "runtime.process": [],
    OURS + "planner.preflight": ["check_run"],
    OURS + "planner.planner": ["Planner.plan"],
    OURS + "runtime.pool.ray_backend": ["join_the_cluster", "RayWorker.gpu"],
    OURS + "runtime.pool.warm_lease": ["WarmLease.begin"],
    OURS + "runtime.host": [],
    OURS + "runtime.worker": ["Worker.assign", "Worker.preload", "Worker.start"],
    OURS + "runtime.interleaving": ["Interleaver.head_start"],
    OURS + "runtime.inference.tokenizer_pool": ["open_pool"],
    OURS + "engines.vllm.engine": ["VLLMEngine.start"],
}


def note(step, began):
    line = json.dumps([began, time.time(), os.getpid(), step.removeprefix(OURS)])
    with open(os.environ["TIMELINE"], "a") as file:
        file.write(line + "\n")


def timed(function, step):
    @functools.wraps(function)
    def plain(*arguments, **named):
        began = time.time()
        try:
            return function(*arguments, **named)
        finally:
            note(step, began)

    @functools.wraps(function)
    async def awaited(*arguments, **named):
        began = time.time()
        try:
            return await function(*arguments, **named)
        finally:
            note(step, began)

    return awaited if inspect.iscoroutinefunction(function) else plain


def exec_module(loader, module, run=SourceFileLoader.exec_module):
    began = time.time()
    run(loader, module)
    if module.__name__ in STEPS:
        note(f"import {module.__name__.removeprefix(OURS)}", began)
        for step in STEPS[module.__name__]:
            *owners, name = step.split(".")
            owner = functools.reduce(getattr, owners, module)
            setattr(owner, name, timed(getattr(owner, name), step))


if "TIMELINE" in os.environ:
    SourceFileLoader.exec_module = exec_module
    script = (
        sys.orig_argv[2] if sys.orig_argv[1:2] == ["-m"] else os.path.basename("".join(sys.orig_argv[1:2]))
    )
    note(f"a process starts: {script.removeprefix(OURS)}", time.time())
