"""What both kinds of attention do to vLLM's model runner."""

from collections.abc import Callable

import torch
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl, FlashAttentionMetadata
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

Flash = Callable[[torch.Tensor, torch.Tensor], None]
"""Runs the layer's attention as it was, on these queries and into this output."""
Attend = Callable[[Flash, float, torch.Tensor, torch.Tensor, torch.Tensor], None]
"""Takes the scale, the queries, the cache and the output too."""


def replace_attention(impl: FlashAttentionImpl, attend: Attend) -> None:
    original = impl.forward

    def forward(
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: FlashAttentionMetadata,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        def flash(query: torch.Tensor, into: torch.Tensor) -> None:
            original(
                layer, query, key, value, kv_cache, attn_metadata, into, output_scale, output_block_scale
            )

        if attn_metadata is None:  # vLLM is measuring its memory
            flash(query, output)
        else:
            attend(flash, impl.scale, query, kv_cache, output)
        return output

    impl.forward = forward  # type: ignore[method-assign]


def avoid_whole_graphs(runner: GPUModelRunner, when: Callable[[], bool]) -> None:
    """A CUDA graph of the whole model holds the attention of a plain step. The others leave attention out."""
    assert runner.cudagraph_manager
    original = runner.cudagraph_manager.dispatch

    def dispatch(
        num_reqs: int,
        num_tokens: int,
        uniform_token_count: int | None,
        num_active_loras: int,
        max_query_len: int | None = None,
        num_ubatches: int = 1,
    ) -> BatchExecutionDescriptor:
        uniform = None if when() else uniform_token_count
        return original(num_reqs, num_tokens, uniform, num_active_loras, max_query_len, num_ubatches)

    runner.cudagraph_manager.dispatch = dispatch  # type: ignore[method-assign]
