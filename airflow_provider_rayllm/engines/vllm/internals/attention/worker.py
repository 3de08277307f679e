"""vLLM's GPU worker, which hands some of a step's tokens to kernels of ours."""

from __future__ import annotations

from typing import cast

from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl, FlashAttentionMetadataBuilder
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu_worker import Worker

from airflow_provider_rayllm.engines.vllm.internals.attention.decode import DecodeAttention
from airflow_provider_rayllm.engines.vllm.internals.attention.tree import TreeAttention


class BatchWorker(Worker):
    _parts: tuple[DecodeAttention | TreeAttention, ...] = ()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        super().load_model(load_dummy_weights=load_dummy_weights)
        # Each row computes anew the part of a shared start that does not fill a block, and vLLM's hold 64.
        cache, layers = self.cache_config, self.compilation_config.static_forward_context.values()
        is_plain = all(type(getattr(one, "impl", None)) is FlashAttentionImpl for one in layers)
        if is_plain and cache.cache_dtype == "auto" and not cache.user_specified_block_size:
            cache.block_size, cache.user_specified_block_size = 16, True

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        super().initialize_from_config(kv_cache_config)
        runner = self.model_runner
        self._why_off = _obstacle(runner)
        if not self._why_off:
            layers = _layers(runner)
            self._parts = DecodeAttention(runner, layers), TreeAttention(runner, layers)

    def why_our_attention_is_off(self) -> str | None:
        return self._why_off

    def execute_model(
        self, scheduler_output: SchedulerOutput
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | None:
        for part in self._parts:
            part.plan(scheduler_output)
        output: ModelRunnerOutput | AsyncModelRunnerOutput | None = super().execute_model(scheduler_output)
        return output


def _layers(runner: GPUModelRunner) -> list[FlashAttentionImpl]:
    context = runner.vllm_config.compilation_config.static_forward_context
    return [cast(FlashAttentionImpl, context[name].impl) for name in runner.attn_groups[0][0].layer_names]


def _obstacle(runner: GPUModelRunner) -> str | None:
    """Our kernels compute plain causal attention over the whole context, and nothing else."""
    config, groups = runner.vllm_config, [group for groups in runner.attn_groups for group in groups]
    model, graphs = config.model_config, runner.cudagraph_manager
    in_the_way = {
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "a KV connector": config.kv_transfer_config,
        "a multimodal model": model.is_multimodal_model,
        "a quantized KV cache": config.cache_config.cache_dtype != "auto",
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "these CUDA graphs": graphs is None
        or graphs.use_breakable_cg
        or graphs.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL,
    }
    if found := [name for name, is_there in in_the_way.items() if is_there]:
        return f"it does not go with {found[0]}"
    unusual = "the model's attention is not plain and causal, with heads of 64 or 128"
    if len(groups) != 1 or type(runner.model_state) is not DefaultModelState:
        return unusual
    if type(groups[0].get_metadata_builder(0)) is not FlashAttentionMetadataBuilder or any(
        type(layer) is not FlashAttentionImpl or layer.vllm_flash_attn_version != 3
        for layer in _layers(runner)
    ):
        return "it needs FlashAttention 3, as on an H100 or H200"
    spec, (cache,) = groups[0].kv_cache_spec, runner.kv_cache_config.kv_cache_groups
    is_plain = (
        type(spec) is AttentionSpec
        and cache.manager_config.manager_cls is FullAttentionManager
        and (groups[0].kernel_block_size, spec.head_size_v) == (None, spec.head_size)
        and not (model.rswa_window or model.attention_chunk_size or model.is_diffusion or model.uses_mrope)
        and all(
            (layer.attn_type, layer.sliding_window, layer.logits_soft_cap) == ("decoder", (-1, -1), 0)
            and (layer.alibi_slopes, layer.sinks, layer.kv_cache_dtype) == (None, None, "auto")
            and layer.head_size in (64, 128)
            and layer.num_queries_per_kv <= 16
            for layer in _layers(runner)
        )
    )
    return None if is_plain else unusual
