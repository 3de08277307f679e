"""The arguments and variables that vLLM starts with. The user's ``vllm_kwargs`` always win."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from airflow_provider_rayllm.engines.cores import usable_cores
from airflow_provider_rayllm.engines.protocol import EngineNeeds, EngineSetup
from airflow_provider_rayllm.engines.vllm.gpu_memory import GIB, cache_bytes
from airflow_provider_rayllm.engines.vllm.install import NEWEST, is_newest, version

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_MEMORY_SHARE = 0.92
_BOUND_BY_THE_GPU_BYTES = 6 * GIB
_CPU_ARGUMENTS = {
    "dtype": "float32",  # bfloat16 is four times slower on processors without instructions for it
    "enforce_eager": True,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 2048,
}
# vLLM's limits shield a server from its clients, and would refuse what its older releases took.
_LIFTED_LIMITS = {
    "VLLM_MAX_STOP_STRINGS": "1024",
    "VLLM_MAX_NUM_BAD_WORDS": "1024",
    "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS": "8192",
}
# On Hopper, vLLM's CUDA graphs end at 512 tokens, which a full batch outgrows.
_SMALL_GRAPHS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96)
_GRAPH_SIZES = (*_SMALL_GRAPHS, *range(128, 512, 32), *range(512, 1024, 64), *range(1024, 2049, 128))
_CHOOSE_GRAPHS = {
    "compilation_config",
    "cudagraph_capture_sizes",
    "enforce_eager",
    "max_cudagraph_capture_size",
    "performance_mode",
    "speculative_config",
}


def engine_environment(setup: EngineSetup) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", **_LIFTED_LIMITS}
    threads = {}
    if not setup.gpus:
        defaults |= {
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "TORCH_COMPILE_DISABLE": "1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one rank then runs in the core's own process
        }
        threads = {"OMP_NUM_THREADS": str(_cpu_threads(setup))}  # Ray sets it to the CPUs reserved
    return {name: value for name, value in defaults.items() if name not in os.environ} | threads


def _cpu_threads(setup: EngineSetup) -> int:
    return max(1, int(setup.cpus or usable_cores() / setup.workers) // setup.settings.ranks)


def engine_arguments(setup: EngineSetup, model: str, gpu_bytes: int | None) -> dict[str, Any]:
    needs = setup.needs
    arguments: dict[str, Any] = {"disable_log_stats": True, "use_tqdm_on_load": False}
    arguments["scheduling_policy"] = "priority"  # for a row's follow-up requests; all others are equal
    if needs.context_may_shrink:
        arguments["max_model_len"] = -1  # the model's own, or as much of it as the cache holds
    if not setup.gpus:
        arguments |= _CPU_ARGUMENTS | {"kv_cache_memory_bytes": _cpu_cache_bytes(setup)}
    if setup.gpus >= 1:
        # vLLM 0.36 leaves free only what its warm-up needed, and a step of many short prompts needs more.
        arguments["gpu_memory_utilization"] = _MEMORY_SHARE
    if setup.executor:
        arguments["distributed_executor_backend"] = setup.executor
    if needs.pooling:
        arguments["runner"] = "pooling"
    if needs.max_logprobs:
        arguments["max_logprobs"] = needs.max_logprobs
    if needs.max_images:
        arguments["limit_mm_per_prompt"] = {"image": needs.max_images}
    if needs.speech:
        arguments["limit_mm_per_prompt"] = {"audio": 1}
    if needs.max_loras:
        arguments |= {"enable_lora": True, "max_loras": needs.max_loras, "max_lora_rank": needs.max_lora_rank}
    arguments |= {**setup.settings.vllm_kwargs, "model": model}
    if options := _engine_wide_options(needs):
        arguments["structured_outputs_config"] = options | arguments.get("structured_outputs_config", {})
    if setup.revision:
        arguments["revision"] = setup.revision
    if arguments.get("tokenizer") not in (None, model):
        arguments.setdefault("tokenizer_revision", "main")  # vLLM would give it the model's revision
    if 0 < setup.gpus < 1:
        arguments |= _share_of_the_gpu(setup, arguments, gpu_bytes)
    if not why_no_larger_graphs(setup):
        arguments["compilation_config"] = graph_sizes(arguments.get("max_num_seqs") or 1024)
    return arguments


def why_no_speed_ups(setup: EngineSetup) -> str | None:
    if not setup.gpus:
        return "it needs a GPU"
    if setup.needs.pooling:
        return "it is for generative models"
    if setup.needs.speech:
        return "it is for language models"
    return None if is_newest() else f"it needs vLLM {NEWEST}, and the cluster has {version()}"


def why_no_larger_graphs(setup: EngineSetup) -> str | None:
    chosen = sorted(_CHOOSE_GRAPHS & setup.settings.vllm_kwargs.keys())
    return why_no_speed_ups(setup) or (f"vllm_kwargs sets {chosen[0]}" if chosen else None)


def graph_sizes(sequences: int) -> dict[str, list[int]]:
    """A step has a token for each sequence, and the prompts of those that join."""
    full = min(sequences, _GRAPH_SIZES[-1])
    return {
        "prefill_cudagraph_capture_token_sizes": [size for size in _GRAPH_SIZES if size <= 4 * sequences],
        "decode_cudagraph_capture_request_sizes": [*(size for size in _GRAPH_SIZES if size < full), full],
    }


def could_use_fp8(setup: EngineSetup, config: VllmConfig) -> bool:
    """``config`` is the started engine's, which knows whether the model's files are quantized."""
    from vllm.platforms import current_platform

    is_plain = config.model_config.quantization is None and config.cache_config.cache_dtype == "auto"
    is_large = (setup.weight_bytes or 0) >= _BOUND_BY_THE_GPU_BYTES
    return bool(setup.gpus and is_plain and is_large and current_platform.supports_fp8())


def _engine_wide_options(needs: EngineNeeds) -> dict[str, Any]:
    """vLLM's request has these fields, but only the engine's are read, and only with a named backend."""
    if needs.disable_additional_properties:
        whitespace = {"disable_any_whitespace": needs.disable_any_whitespace}
        return {"backend": "guidance", "disable_additional_properties": True, **whitespace}
    if needs.disable_any_whitespace:
        return {"backend": "xgrammar", "disable_any_whitespace": True}
    return {}


def _cpu_cache_bytes(setup: EngineSetup) -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(GIB, min(setup.weight_bytes or 0, memory // 8))


def _share_of_the_gpu(setup: EngineSetup, arguments: dict[str, Any], gpu_bytes: int | None) -> dict[str, Any]:
    """``gpu_memory_utilization`` counts within the engine's fraction, so fractions can never overbook."""
    share = setup.gpus * float(arguments.get("gpu_memory_utilization", _MEMORY_SHARE))
    sized: dict[str, Any] = {"gpu_memory_utilization": share}
    if gpu_bytes and gpu_bytes >= 70 * GIB and "max_num_seqs" not in arguments:
        # vLLM gives such a GPU 1,024 sequences. In a fraction of its memory they would evict each other.
        sized["max_num_seqs"] = max(64, int(1024 * setup.gpus))
    # An encoder of images or sound, adapters and wider weights need memory that only measuring can tell.
    is_plain = not {"limit_mm_per_prompt", "enable_lora", "dtype", "speculative_config"} & arguments.keys()
    is_plain &= not setup.needs.prompt_logprobs
    if is_plain and gpu_bytes and setup.weight_bytes and "kv_cache_memory_bytes" not in arguments:
        sized["kv_cache_memory_bytes"] = cache_bytes(share * gpu_bytes, setup.weight_bytes)
    return sized
