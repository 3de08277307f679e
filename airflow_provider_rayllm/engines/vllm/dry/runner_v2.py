"""DRY as a logits processor of vLLM's V2 model runner, the only kind since vLLM 0.34."""

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

from airflow_provider_rayllm.engines.vllm.dry.breakers import token_texts
from airflow_provider_rayllm.engines.vllm.dry.slots import DrySlots


class DryProcessor(LogitsProcessor):
    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._slots = DrySlots(token_texts(vllm_config), req_states)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        return self._slots.add(req_idx, sampling_params)

    def apply_staged_writes(self) -> None:
        self._slots.load_added()

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        self._slots.penalize(logits, ctx.idx_mapping_np, ctx.input_ids, ctx.pos)
        return logits
