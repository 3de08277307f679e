"""Our own attention, in the newest vLLM on one Hopper GPU: for decoding, and for trees of labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine.async_llm import AsyncLLM

WORKER = f"{__package__}.worker.BatchWorker"
_VLLMS_WORKER = "vllm.v1.worker.gpu_worker.Worker"


def install(config: VllmConfig, vllm_kwargs: Mapping[str, object]) -> str | None:
    """Names our worker, or returns why not. Whoever chooses an attention backend gets exactly that."""
    for name in ("attention_backend", "attention_config", "worker_cls"):
        if name in vllm_kwargs:
            return f"vllm_kwargs sets {name}"
    if config.parallel_config.world_size > 1:
        return "the engine has several GPUs"
    if config.parallel_config.worker_cls != _VLLMS_WORKER:
        return "it needs an NVIDIA GPU"
    config.parallel_config.worker_cls = WORKER
    return None


async def why_off(llm: AsyncLLM) -> str | None:
    """Only the worker, which has loaded the model, can tell."""
    reasons: list[str | None] = await llm.collective_rpc("why_our_attention_is_off")
    return reasons[0]
