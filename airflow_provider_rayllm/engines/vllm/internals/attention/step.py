"""How one step of the engine attends for the sequences that add a single token."""

from __future__ import annotations

import os
from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

# The kernel runs one program for each sequence and head of the cache. Fewer leave the GPU idle.
FEWEST_PROGRAMS = 512
# Programs x tokens. Below it, reading a shared start once saves less than leaving the CUDA graph costs.
_WORTH_SHARING = 800_000
_SHORTEST_SHARED = 256
# One program reads a whole context, so a long one among short ones would keep the step waiting.
# Up to this length, that takes less than the launches of a step that leaves its CUDA graph.
_LONG_CONTEXT = 8192
_PROGRAMS_AT_ONCE = 200
_ID_BYTES = array("i").itemsize


@dataclass(frozen=True)
class Step:
    shared: int = 0
    """How many tokens all those sequences start with, in the same blocks of the cache."""
    is_skewed: bool = False


class StepPlanner:
    def __init__(self, block_size: int, cache_heads: int) -> None:
        self._block_size, self._cache_heads = block_size, cache_heads
        self._first_blocks: dict[str, bytes] = {}
        """Those that each request came with, as bytes, which compare quickly."""

    def plan(self, scheduled: SchedulerOutput) -> Step:
        """It must see every step."""
        for name in scheduled.finished_req_ids:
            self._first_blocks.pop(name, None)
        for new in scheduled.scheduled_new_reqs:  # a preempted request comes anew
            self._first_blocks[new.req_id] = array("i", new.block_ids[0]).tobytes()
        old, added = scheduled.scheduled_cached_reqs, scheduled.num_scheduled_tokens
        computed = [
            *zip(old.req_ids, old.num_computed_tokens, strict=True),
            *((new.req_id, new.num_computed_tokens) for new in scheduled.scheduled_new_reqs),
        ]
        singles = {name: tokens for name, tokens in computed if added[name] == 1}
        if not singles:
            return Step()
        contexts, programs = singles.values(), len(singles) * self._cache_heads
        common = os.path.commonprefix([self._first_blocks[name] for name in singles])  # noqa: RUF071
        shared = min(len(common) // _ID_BYTES * self._block_size, *contexts)
        if shared < _SHORTEST_SHARED or shared * programs < _WORTH_SHARING:
            shared = 0
        if not shared and 2 * programs <= FEWEST_PROGRAMS:  # a graph pads a batch to less than twice its size
            return Step()
        longest, in_all = max(contexts) - shared, sum(contexts) - shared * len(contexts)
        return Step(shared, longest > max(_LONG_CONTEXT, in_all * self._cache_heads / _PROGRAMS_AT_ONCE))
