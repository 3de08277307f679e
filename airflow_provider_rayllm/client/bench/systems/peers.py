"""What the peers share: the job's requests and engine arguments, in vLLM's own terms."""

import itertools
import os
from typing import Any

import pyarrow.parquet as pq

from airflow_provider_rayllm.spec.job import JobSpec

_CPU_ARGUMENTS = {"dtype": "float32", "enforce_eager": True, "max_num_batched_tokens": 2048}
_CPU_VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCH_COMPILE_DISABLE": "1",
}


def read_requests(spec: JobSpec) -> list[dict[str, Any]]:
    """The ``messages``, ``sampling_params`` and any ``labels`` of each row's requests."""
    shared = {
        name: value for name, value in spec.sampling_params.changed_fields().items() if "dry_" not in name
    } | {"max_tokens": spec.sampling_params.max_tokens}
    requests = []
    for row, step in itertools.product(pq.read_table(spec.input_path).to_pylist(), spec.steps):
        system_prompt, messages = step.prompt_texts.get("system_prompt"), row[step.input_column]
        opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        if isinstance(messages, str):
            messages = [{"role": "user", "content": step.prompt_template.replace("{input}", messages)}]
        sampling = shared | row.get(step.sampling_column, {})
        labels = {"labels": tuple(step.labels)} if step.labels else {}
        requests.append({"messages": opening + messages, "sampling_params": sampling, **labels})
    return requests


def is_on_cpu() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.is_cpu())


def engine_arguments(spec: JobSpec) -> dict[str, Any]:
    """vLLM's defaults on a GPU. They do not run on a small CPU, so there a peer gets this product's."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    arguments = dict(spec.vllm_kwargs)
    if is_on_cpu():
        for name, value in _CPU_VARIABLES.items():
            os.environ.setdefault(name, value)
        arguments = _CPU_ARGUMENTS | arguments
    if spec.task == "embed":
        arguments["runner"] = "pooling"
    if (structured := spec.sampling_params.structured_outputs) and structured.disable_any_whitespace:
        compact = {"backend": "xgrammar", "disable_any_whitespace": True}  # vLLM ignores it in a request
        arguments["structured_outputs_config"] = compact | arguments.get("structured_outputs_config", {})
    if spec.distributed_executor_backend:
        arguments["distributed_executor_backend"] = spec.distributed_executor_backend
    return arguments
