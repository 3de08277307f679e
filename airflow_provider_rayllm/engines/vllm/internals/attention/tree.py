"""Runs a `PackedTree` as if each of its branches alone followed the prompt."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from vllm import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

from airflow_provider_rayllm.engines.vllm.internals.attention import hooks
from airflow_provider_rayllm.engines.vllm.internals.attention.packed_tree import PackedTree
from airflow_provider_rayllm.engines.vllm.internals.attention.tree_kernel import attend

_LOGITS_AT_ONCE = 512


@dataclass
class _Request:
    tree: PackedTree
    prompt_tokens: int
    scores: list[torch.Tensor] = field(default_factory=list)
    """From each step so far, since a step can end within a tree."""


@dataclass
class _Piece:
    """What one step computes of a request."""

    name: str
    request: _Request
    sequence: int
    row_of_the_tree: int
    """In the step's batch, where the tree's first node stands or would stand."""
    nodes: range
    """Negative ones are tokens of the prompt."""


class TreeAttention:
    def __init__(self, runner: GPUModelRunner, layers: list[FlashAttentionImpl]) -> None:
        self._device, self._requests, self._pieces = runner.device, dict[str, _Request](), list[_Piece]()
        self._most_nodes = 0
        self._find_slots, runner.prepare_attn = runner.prepare_attn, self._prepare  # type: ignore[method-assign]
        assert runner.prompt_logprobs_worker
        runner.prompt_logprobs_worker.compute_prompt_token_id_logprobs = self._score  # type: ignore[method-assign]
        hooks.avoid_whole_graphs(runner, lambda: bool(self._requests))
        for layer in layers:
            hooks.replace_attention(layer, self._attend)

    def plan(self, scheduled: SchedulerOutput) -> None:
        self._pieces, self._most_nodes = [], 0
        for name in scheduled.finished_req_ids:
            self._requests.pop(name, None)
        for new in scheduled.scheduled_new_reqs:  # a preempted request comes anew
            if tree := PackedTree.carried_by(new.sampling_params):
                self._requests[new.req_id] = _Request(tree, new.prompt_len - len(tree.tokens))
                # Those ids were for the scheduler, and the runner would upload each request's.
                new.sampling_params = params = copy.copy(cast(SamplingParams, new.sampling_params))
                params.prompt_logprob_token_ids = None

    def _prepare(self, input_batch: InputBatch) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        # The slots in the cache follow from the positions, so those change only afterwards.
        tables, slots = self._find_slots(input_batch)
        for sequence, name in enumerate(input_batch.req_ids if self._requests else ()):
            if request := self._requests.get(name):
                first = int(input_batch.num_computed_prefill_tokens_np[sequence]) - request.prompt_tokens
                nodes = range(first, first + int(input_batch.num_scheduled_tokens[sequence]))
                row = int(input_batch.query_start_loc_np[sequence]) - first
                self._pieces.append(_Piece(name, request, sequence, row, nodes))
        rows, positions, ends, pieces = list[int](), list[int](), list[int](), []
        for piece in self._pieces:
            if nodes := range(max(0, piece.nodes.start), piece.nodes.stop):
                tree, prompt, row = piece.request.tree, piece.request.prompt_tokens, piece.row_of_the_tree
                rows += range(row + nodes.start, row + nodes.stop)
                positions += (prompt + depth for depth in tree.depths[nodes.start : nodes.stop])
                pieces.append((piece.sequence, row, nodes.start, nodes.stop, prompt, len(ends)))
                ends += tree.ends
                self._most_nodes = max(self._most_nodes, len(nodes))
        if pieces:
            input_batch.positions[self._upload(rows)] = self._upload(positions)
            self._batch = tables[0], self._upload(pieces, torch.int32), self._upload(ends, torch.int32)
        return tables, slots

    def _attend(
        self, flash: hooks.Flash, scale: float, query: torch.Tensor, cache: torch.Tensor, output: torch.Tensor
    ) -> None:
        flash(query, output)
        if self._most_nodes:
            attend(query, cache, *self._batch, output, scale, self._most_nodes)

    def _score(
        self,
        logits_fn: Callable[[torch.Tensor], torch.Tensor],
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        prompt_lens: NDArray[np.int32],
    ) -> dict[str, torch.Tensor]:
        """vLLM would read the output layer's weights again for each request, and score every node."""
        rows, wanted, counts = list[int](), list[list[int]](), []
        for piece in self._pieces:
            tree = piece.request.tree
            forks = [
                (node, ids) for node, ids in zip(tree.forks, tree.wanted, strict=True) if node in piece.nodes
            ]
            rows += (piece.row_of_the_tree + node for node, _ in forks)
            wanted += (ids for _, ids in forks)
            counts.append(len(forks))
        if not rows:
            return {}
        padded = np.zeros(
            (len(rows), max(max(map(len, one.request.tree.wanted)) for one in self._pieces)), np.int64
        )
        for row, ids in enumerate(wanted):
            padded[row, : len(ids)] = ids
        parts = (self._upload(rows).split(_LOGITS_AT_ONCE), self._upload(padded).split(_LOGITS_AT_ONCE))
        scores = [
            compute_token_logprobs(logits_fn(hidden_states[at]), ids) for at, ids in zip(*parts, strict=True)
        ]
        # One copy for the step. It is complete by the time that vLLM reads the step's output.
        on_the_host = (on_the_gpu := torch.cat(scores)).to("cpu", non_blocking=True)
        finished = {}
        for piece, own, copied in zip(
            self._pieces, on_the_gpu.split(counts), on_the_host.split(counts), strict=True
        ):
            tree, earlier = piece.request.tree, piece.request.scores
            width = max(map(len, tree.wanted))
            if piece.nodes.stop < len(tree.tokens):
                earlier.append(own[:, :width])
            else:
                finished[piece.name] = torch.cat([*earlier, own[:, :width]]) if earlier else copied[:, :width]
                del self._requests[piece.name]
        return finished

    def _upload(self, values: ArrayLike, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return async_tensor_h2d(np.asarray(values), self._device, dtype)
