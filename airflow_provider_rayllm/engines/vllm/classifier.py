"""Asks a generative model about a row's labels, in as few requests and tokens as will do."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from airflow_provider_rayllm.engines.protocol import Completion, Request, Tokens
from airflow_provider_rayllm.engines.vllm.internals.attention.packed_tree import PackedTree
from airflow_provider_rayllm.engines.vllm.labels import LabelTree, nodes_of
from airflow_provider_rayllm.engines.vllm.requests import next_token_params
from airflow_provider_rayllm.waiting import all_or_none

if TYPE_CHECKING:
    from vllm import RequestOutput, SamplingParams

    Generate = Callable[[Request, SamplingParams, int], Awaitable[RequestOutput]]
    """The number is vLLM's priority, where less is sooner."""

_MOST_IDS = 128  # in vLLM's logprob_token_ids
# What a further request costs beside its own tokens: the prompt's last block is not in the cache.
_REQUEST_TOKENS = 12
_ROWS_REMEMBERED = 100


class Classifier:
    def __init__(self, tree: LabelTree, generate: Generate, packed_tokens: int) -> None:
        """``packed_tokens`` is the longest prompt that may end in a `PackedTree`, or 0 if none may."""
        self._tree, self._generate, self._packed_tokens = tree, generate, packed_tokens
        self._packed = functools.lru_cache(maxsize=1024)(self._pack)
        self._all_nodes, self._follow_up_tokens = len(nodes_of(tree.forks)), float(_REQUEST_TOKENS)

    async def classify(self, request: Request) -> Completion:
        tree, prompt = self._tree, len(request.token_ids or ())
        packs = prompt + self._all_nodes <= self._packed_tokens
        # A sure model leaves few forks that matter. For an unsure one, the whole tree at once costs less.
        is_whole = packs and self._all_nodes <= self._follow_up_tokens
        answers: dict[Tokens, list[float]] = {}
        forks: Sequence[Tokens] = tuple(tree.forks) if is_whole else tree.first_forks
        cached = await self._ask(request, forks, packs, answers)
        scores, forks = tree.weigh(answers)
        if packs and len(tree.forks) > len(tree.first_forks):
            self._learn(
                tree.weigh({fork: answers[fork] for fork in tree.first_forks})[1] if is_whole else forks
            )
        while forks:
            await self._ask(request, tree.with_those_behind(forks) if packs else forks, packs, answers)
            scores, forks = tree.weigh(answers)
        return Completion(
            prompt, cached_tokens=min(cached, prompt), scores=scores, label_share=tree.share(answers)
        )

    def _learn(self, follow_up: Sequence[Tokens]) -> None:
        tokens = _REQUEST_TOKENS + len(nodes_of(self._tree.with_those_behind(follow_up))) if follow_up else 0
        self._follow_up_tokens += (tokens - self._follow_up_tokens) / _ROWS_REMEMBERED

    def _pack(self, forks: tuple[Tokens, ...]) -> PackedTree:
        return PackedTree.of({fork: self._tree.forks[fork] for fork in forks})

    async def _ask(
        self, request: Request, forks: Sequence[Tokens], packs: bool, answers: dict[Tokens, list[float]]
    ) -> int:
        """Adds to ``answers``, and returns the cached tokens."""
        # A follow-up goes before other rows, whose prompts would push this one's out of the cache.
        prompt, ways, priority = request.token_ids or [], self._tree.forks, -bool(answers)

        def ask(tokens: Sequence[int], params: SamplingParams) -> Awaitable[RequestOutput]:
            longer = replace(request, token_ids=[*prompt, *tokens], images=list(request.images))
            return self._generate(longer, params, priority)

        if packs and len(forks) > 1:
            packed, params = self._packed(tuple(forks)), next_token_params(None)
            packed.attach(params, len(prompt))
            output = await ask(packed.tokens, params)
            assert output.prompt_token_id_logprobs is not None
            for fork, found in zip(sorted(forks), output.prompt_token_id_logprobs.tolist(), strict=True):
                answers[fork] = found[: len(ways[fork])]
            return output.num_cached_tokens or 0
        questions = [
            (fork, ways[fork][at : at + _MOST_IDS])
            for fork in forks
            for at in range(0, len(ways[fork]), _MOST_IDS)
        ]
        outputs = await all_or_none([ask(fork, next_token_params(wanted)) for fork, wanted in questions])
        for (fork, wanted), output in zip(questions, outputs, strict=True):
            logprobs = (output.outputs[0].logprobs or [])[0]
            answers.setdefault(fork, []).extend(logprobs[token].logprob for token in wanted)
        return outputs[0].num_cached_tokens or 0
