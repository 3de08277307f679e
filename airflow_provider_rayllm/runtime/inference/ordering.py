"""The order in which a shard's rows reach the engine. The output keeps the input's order regardless."""

import hashlib
from collections.abc import Sequence

from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.tasks.contract import Asked
from airflow_provider_rayllm.tasks.conversations import content_text

# About 30 tokens, or two blocks of the engine's cache. A shorter common start saves nothing.
_WORTH_SHARING = 128


def leading_text(request: Request) -> str:
    """Requests whose texts start alike share the engine's cache. No cache is shared across adapters."""
    text = request.text or "\0".join(map(content_text, request.messages or []))
    if request.image_sources:
        images = hashlib.blake2b(repr(request.image_sources).encode(), digest_size=_WORTH_SHARING // 2)
        text = text.replace("{image}", images.hexdigest(), 1)
    return text if request.adapter_name is None else f"\1{request.adapter_name}\0{text}"


def shared_length(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


class ShardOrder:
    """Rows with a common start come together, and those allowed the longest answers come first.

    It depends on the rows alone, so every worker finds the same order and can take any stretch of it.
    """

    def __init__(self, requests: Sequence[Asked | RowError], reorders: bool = True, steps: int = 1) -> None:
        """With several ``steps``, each row has that many requests, and they stay together."""
        self.rows, self._cuts = list(range(len(requests))), list(range(len(requests) + 1))
        if not reorders:
            return
        if steps > 1:
            of_rows = (requests[at : at + steps] for at in range(0, len(requests), steps))
            firsts = [next((one for one in some if isinstance(one, Request)), some[0]) for some in of_rows]
            self.rows = [row * steps + step for row in ShardOrder(firsts).rows for step in range(steps)]
            return
        valid = {row: one for row, one in enumerate(requests) if isinstance(one, Request)}
        texts = {row: leading_text(request) for row, request in valid.items()}
        groups = _group_by_prefix(texts)

        def priority(group: list[int]) -> tuple[str, float, int]:
            longest = max(valid[row].sampling.max_tokens or float("inf") for row in group)
            return valid[group[0]].adapter_name or "", -longest, min(group)

        self.rows = [row for row in range(len(requests)) if row not in valid]
        self.rows += [row for group in sorted(groups, key=priority) for row in group]
        # Equal greedy requests share one position, so that one worker answers them at the cost of one.
        for position in range(1, len(self.rows)):
            row, before = self.rows[position], self.rows[position - 1]
            if row in valid and texts[row] == texts.get(before) and _are_alike(valid[row], valid[before]):
                self._cuts[position] = self._cuts[position - 1]

    def rows_at(self, position: int) -> list[int]:
        return self.rows[self._cuts[position] : self._cuts[position + 1]]


def _are_alike(one: Request, other: Request) -> bool:
    is_greedy = one.sampling.temperature == 0
    return is_greedy and (one.sampling, one.options, one.chat_template_kwargs) == (
        other.sampling,
        other.options,
        other.chat_template_kwargs,
    )


def _group_by_prefix(texts: dict[int, str]) -> list[list[int]]:
    rows = sorted(texts, key=texts.__getitem__)
    if not rows:
        return []
    enough = shared_length(texts[rows[0]], texts[rows[-1]]) + _WORTH_SHARING
    groups: list[list[int]] = []
    previous = None
    for row in rows:
        start = texts[row][:enough]
        if start != previous:
            groups.append([])
        groups[-1].append(row)
        previous = start
    return groups
