"""Which tokens end a repeat."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def token_texts(vllm_config: VllmConfig) -> list[str]:
    """The text of each token id that the model can produce."""
    from vllm.tokenizers import get_tokenizer

    model = vllm_config.model_config
    tokenizer = get_tokenizer(
        model.tokenizer,
        tokenizer_mode=model.tokenizer_mode,
        revision=model.tokenizer_revision,
        trust_remote_code=model.trust_remote_code,
    )
    size = model.get_vocab_size()
    texts = [
        tokenizer.decode([token], skip_special_tokens=False)
        for token in range(min(size, tokenizer.max_token_id + 1))
    ]
    return texts + [""] * (size - len(texts))


class BreakerTable:
    """On the device, one row of flags for each set of breakers that the batch uses."""

    def __init__(self, texts: list[str], slots: int, device: torch.device) -> None:
        self._texts = texts
        self._sets: list[tuple[str, ...]] = []
        self._row_of_slot = np.full(slots, -1)
        self.flags = torch.zeros((0, len(texts)), dtype=torch.bool, device=device)

    def assign(self, slot: int, breakers: tuple[str, ...]) -> int:
        """The row of ``flags`` for the request that now has this slot."""
        row = self._sets.index(breakers) if breakers in self._sets else self._add(breakers)
        self._row_of_slot[slot] = row
        return row

    def _add(self, breakers: tuple[str, ...]) -> int:
        flags = torch.tensor([any(breaker in text for breaker in breakers) for text in self._texts])
        unused = set(range(len(self._sets))) - set(self._row_of_slot.tolist())
        if unused:
            row = unused.pop()
            self._sets[row], self.flags[row] = breakers, flags
            return row
        self._sets.append(breakers)
        self.flags = torch.cat([self.flags, flags[None].to(self.flags.device)])
        return len(self._sets) - 1
