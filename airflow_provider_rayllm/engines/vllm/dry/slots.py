"""DRY for vLLM's V2 model runner, where a request keeps one slot and its tokens are on the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from airflow_provider_rayllm.engines.vllm.dry.batch import DryBatch, Numbers
from airflow_provider_rayllm.engines.vllm.dry.settings import DrySettings, read_settings

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcRequestState


class DrySlots:
    def __init__(self, token_texts: list[str], request_states: LogitsProcRequestState) -> None:
        self._states = request_states
        self._batch = DryBatch(token_texts, request_states.max_num_reqs, request_states.device)
        self._uses_dry = np.zeros(request_states.max_num_reqs, dtype=bool)
        self._added: dict[int, DrySettings] = {}

    def add(self, slot: int, vllm_sampling: SamplingParams) -> bool:
        """Also called when a preempted request returns, with its answer so far as part of the prefill."""
        settings = read_settings(vllm_sampling)
        self._uses_dry[slot] = settings is not None
        self._added.pop(slot, None)
        if settings is not None:
            self._added[slot] = settings
        return settings is not None

    def load_added(self) -> None:
        """Call this once the runner has written the new requests' tokens."""
        if self._added:
            slots = np.array(list(self._added))
            lengths = self._states.prefill_len.np[slots]
            histories = self._states.all_token_ids.gpu[self._batch.upload(slots), : int(lengths.max())]
            self._batch.load(slots, list(self._added.values()), histories, lengths)
            self._added.clear()

    def penalize(
        self, logits: torch.Tensor, slots: Numbers, last_tokens: torch.Tensor, last_positions: torch.Tensor
    ) -> None:
        rows = np.flatnonzero(self._uses_dry[slots])
        if len(rows):
            self._batch.penalize(logits, rows, slots[rows], last_tokens, last_positions)
