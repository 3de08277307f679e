"""Takes the sequences that add one token out of FlashAttention's batch.

FlashAttention 3 gives each of them a tile made for 64 or more tokens, and reads a prompt's start again for
every sequence that shares it. Here that start is read once, and the rest by a kernel for single tokens.
"""

import sys
from dataclasses import replace

import torch
from vllm.utils.torch_utils import async_tensor_h2d, canonicalize_singleton_dim_strides
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionImpl,
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from airflow_provider_rayllm.engines.vllm.internals.attention import hooks, step
from airflow_provider_rayllm.engines.vllm.internals.attention.decode_kernel import attend
from airflow_provider_rayllm.engines.vllm.internals.attention.step import Step, StepPlanner

# FlashAttention splits the context of short queries, and keeps a row for each split of each token. Left to
# itself, it takes over a GiB for a step of 16,384 tokens, whose queries fill the GPU without any split.
_SPLIT_ROWS = 16_384


class DecodeAttention:
    def __init__(self, runner: GPUModelRunner, layers: list[FlashAttentionImpl]) -> None:
        builder = runner.attn_groups[0][0].get_metadata_builder(0)
        assert isinstance(builder, FlashAttentionMetadataBuilder)
        self._cache_heads, self._device = layers[0].num_kv_heads, runner.device
        self._planner, self._step = StepPlanner(builder.block_size, self._cache_heads), Step()
        self._singles, self._no_lse = 0, torch.zeros(1, 1, dtype=torch.float32, device=runner.device)
        self._build_for_flash, builder.build = builder.build, self._build  # type: ignore[method-assign]
        self._builder, self._most_splits, builder.max_cudagraph_size = (
            builder,
            builder.max_num_splits,
            sys.maxsize,
        )
        hooks.avoid_whole_graphs(runner, lambda: self._step != Step())
        for layer in layers:
            hooks.replace_attention(layer, self._attend)

    def plan(self, scheduled: SchedulerOutput) -> None:
        self._step = self._planner.plan(scheduled)

    def _build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> FlashAttentionMetadata:
        """Returns what FlashAttention needs for its part. vLLM puts the single tokens first in a batch."""
        batch = common_attn_metadata
        # The rows that pad a graph add no token, and count too: it runs as it was captured.
        singles = int((batch.query_start_loc_cpu.diff() <= 1).sum())
        pays = self._step.shared or singles * self._cache_heads >= step.FEWEST_PROGRAMS
        is_split = pays and not self._step.is_skewed
        self._singles, self._batch = singles if is_split else 0, batch
        if is_split and self._step.shared:
            self._bounds = async_tensor_h2d([0, singles, self._step.shared], self._device, torch.int32)
        if 0 < self._singles < batch.num_reqs:
            batch = replace(
                batch,
                query_start_loc=batch.query_start_loc[singles:] - singles,
                query_start_loc_cpu=batch.query_start_loc_cpu[singles:] - singles,
                seq_lens=batch.seq_lens[singles:],
                block_table_tensor=batch.block_table_tensor[singles:],
                num_reqs=batch.num_reqs - singles,
                num_actual_tokens=batch.num_actual_tokens - singles,
            )
        self._builder.max_num_splits = max(1, min(self._most_splits, _SPLIT_ROWS // batch.num_actual_tokens))
        return self._build_for_flash(common_prefix_len, batch, fast_build)

    def _attend(
        self, flash: hooks.Flash, scale: float, query: torch.Tensor, cache: torch.Tensor, output: torch.Tensor
    ) -> None:
        if not (singles := self._singles):
            return flash(query, output)
        batch, shared, lse = self._batch, self._step.shared, self._no_lse
        if singles < batch.num_reqs:
            flash(query[singles:], output[singles:])
        query, output = query[:singles], output[:singles]
        if shared:
            keys, values = cache.transpose(1, 2).split(query.shape[-1], dim=-1)
            _, lse = fa_utils.flash_attn_varlen_func(
                query,
                canonicalize_singleton_dim_strides(keys),
                canonicalize_singleton_dim_strides(values),
                max_seqlen_q=singles,
                cu_seqlens_q=self._bounds[:2],
                max_seqlen_k=shared,
                seqused_k=self._bounds[2:],
                softmax_scale=scale,
                block_table=batch.block_table_tensor[:1],
                return_softmax_lse=True,
                out=output,
                fa_version=3,
            )
        attend(query, cache, batch.block_table_tensor, batch.seq_lens, output, scale, shared, lse)
