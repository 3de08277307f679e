"""vLLM's scheduler, with a short way for steady sequences: those that add a token within their last block.

vLLM's one thread can take longer over a step of a thousand sequences than the GPU, even with an 8B model.
Whatever else happens to a sequence goes vLLM's way, so both make the same steps.
"""

from __future__ import annotations

from copy import copy
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus


def obstacle(config: VllmConfig, cache: KVCacheConfig) -> str | None:
    """With these, vLLM has more to do for each token, or must see every running sequence."""
    steps, managers = config.scheduler_config, [one.manager_config for one in cache.kv_cache_groups]
    in_the_way = {
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "a KV connector": config.kv_transfer_config,
        "a multimodal model": config.model_config.is_multimodal_model,
        "this model's kind of cache": [one.manager_cls for one in managers] != [FullAttentionManager],
        "further outputs": config.aux_output_config.enabled or config.model_config.return_sampling_mask,
        "data parallelism": config.parallel_config.data_parallel_size > 1,
        "watermark": steps.watermark,
        "prefill_schedule_interval": steps.prefill_schedule_interval > 1,
        "long_prefill_token_threshold": steps.long_prefill_token_threshold,
    }
    return next((f"it does not go with {name}" for name, is_there in in_the_way.items() if is_there), None)


class BatchScheduler(AsyncScheduler):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._is_off = bool(obstacle(self.vllm_config, self.kv_cache_config))
        # vLLM keeps a step within both, but the steady sequences are taken off only the first.
        self.max_num_scheduled_tokens: int = min(
            self.max_num_scheduled_tokens, self.scheduler_config.max_num_batched_tokens
        )
        self._steady: list[Request] = []
        """While a step is being made."""
        self._steady_in: dict[int, list[Request]] = {}
        """By ``id(step)``, for the steps that are under way."""

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        running, steady, others, blocks = self.running, list[Request](), list[Request](), 0
        for request in () if self._is_off else running:
            computed = request.num_computed_tokens
            if request.is_prefill_chunk:
                blocks += (request.num_tokens - computed) // self.block_size + 1
            elif computed % self.block_size == 0:
                blocks += 1
            elif self.max_model_len > computed + 2 < request.num_prompt_tokens + request.max_tokens:
                steady.append(request)
                continue
            others.append(request)
        # Short of blocks, vLLM preempts a sequence, and must have all to choose from.
        if not steady or blocks > self.kv_cache_manager.block_pool.get_num_free_blocks():
            return super().schedule(throttle_prefills)
        limits, first_new = (self.max_num_active_reqs, self.max_num_scheduled_tokens), len(others)
        self.running, self._steady = others, steady
        self.max_num_active_reqs, self.max_num_scheduled_tokens = (limit - len(steady) for limit in limits)
        step = super().schedule(throttle_prefills)
        self.max_num_active_reqs, self.max_num_scheduled_tokens = limits
        self.running, self._steady = running + self.running[first_new:], []
        self._steady_in[id(step)] = steady
        return step

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        """The steady sequences join the step here, so that vLLM itself counts their tokens."""
        step, steady = scheduler_output, self._steady
        names, old = [request.request_id for request in steady], step.scheduled_cached_reqs
        old.req_ids += names
        old.new_block_ids += [None] * len(steady)
        old.num_computed_tokens += [request.num_computed_tokens for request in steady]
        old.num_output_tokens += [one.num_output_tokens + one.num_output_placeholders for one in steady]
        step.num_scheduled_tokens |= dict.fromkeys(names, 1)
        step.total_num_scheduled_tokens += len(steady)
        super()._update_after_schedule(step)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        steady = self._steady_in.pop(id(scheduler_output), None)
        if not steady or model_runner_output.logprobs:  # vLLM packs those by each output's place
            return super().update_from_output(scheduler_output, model_runner_output)
        sampled = dict(zip(model_runner_output.req_ids, model_runner_output.sampled_token_ids, strict=True))
        rest, news = copy(scheduler_output), list[EngineCoreOutput]()
        rest.num_scheduled_tokens = dict(rest.num_scheduled_tokens)
        for request in steady:
            name = request.request_id
            if self._only_goes_on(request, token_ids := sampled[name]):
                del rest.num_scheduled_tokens[name]
                request.append_output_token_ids(token_ids[0])
                request.num_in_flight_tokens -= 1
                request.num_output_placeholders -= 1
                request.num_output_placeholder_steps -= 1
                news.append(EngineCoreOutput(name, token_ids))
        outputs = super().update_from_output(rest, model_runner_output)
        outputs.setdefault(steady[0].client_index, EngineCoreOutputs()).outputs += news
        return outputs

    def _only_goes_on(self, request: Request, token_ids: list[int]) -> bool:
        """A steady token is never the last that a sequence is allowed."""
        params = request.sampling_params
        return (
            request.status is RequestStatus.RUNNING
            and not request.num_stale_output_tokens  # as after a preemption
            and request.structured_output_request is None
            and params is not None
            and params.repetition_detection is None
            and len(token_ids) == 1
            and token_ids[0] != params.eos_token_id
            and token_ids[0] not in params.stop_token_ids_set
        )
