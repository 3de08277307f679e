"""A tree of labels as the end of a prompt, so that one request answers at all its forks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from airflow_provider_rayllm.engines.vllm.labels import Tokens, nodes_of

if TYPE_CHECKING:
    from vllm import SamplingParams

_KEY = "rayllm_tree"


class PackedTree(NamedTuple):
    """Its nodes stand depth first, so each one's descendants follow it."""

    tokens: list[int]
    depths: list[int]
    ends: list[int]
    """Where each node's descendants end."""
    forks: list[int]
    """The node that each fork comes after, in rising order. -1 is the prompt's last token."""
    wanted: list[list[int]]
    """For each fork, the tokens whose logprobs are wanted."""

    @classmethod
    def of(cls, forks: Mapping[Tokens, Sequence[int]]) -> PackedTree:
        """The answer has a row for each of ``sorted(forks)``."""
        nodes = sorted(nodes_of(forks))
        numbers = {node: number for number, node in enumerate(nodes)}
        ends = {
            node[:length]: number + 1 for node, number in numbers.items() for length in range(len(node) + 1)
        }
        return cls(
            tokens=[node[-1] for node in nodes],
            depths=[len(node) - 1 for node in nodes],
            ends=[ends[node] for node in nodes],
            forks=[numbers.get(path, -1) for path in sorted(forks)],
            wanted=[list(forks[path]) for path in sorted(forks)],
        )

    @classmethod
    def carried_by(cls, params: SamplingParams | None) -> PackedTree | None:
        if params is None or params.prompt_logprob_token_ids is None or not params.extra_args:
            return None
        return cls(*params.extra_args[_KEY])

    def attach(self, params: SamplingParams, prompt_tokens: int) -> None:
        """vLLM then computes these tokens even if it has them cached, and passes our scores on."""
        import numpy as np

        params.extra_args = {_KEY: list(self)}
        params.prompt_logprob_start, params.skip_reading_prefix_cache = prompt_tokens - 1, False
        params.prompt_logprob_token_ids = np.zeros((len(self.tokens), 1), np.int32)
