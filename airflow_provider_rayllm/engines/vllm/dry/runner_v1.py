"""DRY as a logits processor of vLLM's V1 model runner."""

from typing import Any

import torch
from vllm.v1.sample.logits_processor import LogitsProcessor

from airflow_provider_rayllm.engines.vllm.dry.breakers import token_texts
from airflow_provider_rayllm.engines.vllm.dry.rows import DryRows


class DryProcessor(LogitsProcessor):  # type: ignore[misc, unused-ignore]
    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self._rows = DryRows(token_texts(vllm_config), vllm_config.scheduler_config.max_num_seqs, device)

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        if batch_update is not None:
            self._rows.update(batch_update)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        self._rows.penalize(logits)
        return logits
