"""The latest answers of an engine, for requests that are sure to get the same."""

from collections import OrderedDict

from airflow_provider_rayllm.engines.protocol import Completion

_BUDGET_BYTES = 32 * 2**20
Key = tuple[int, bytes, int | None]
"""A request's step, its key and its ``max_tokens``."""


class RecentAnswers:
    """The latest answers that fit a fixed amount of memory."""

    def __init__(self) -> None:
        self._answers: OrderedDict[Key, tuple[Completion, int]] = OrderedDict()
        self._bytes = 0

    def get(self, key: Key) -> Completion | None:
        if key not in self._answers:
            return None
        self._answers.move_to_end(key)
        return self._answers[key][0]

    def add(self, key: Key, completion: Completion) -> None:
        size = _size_of(completion)
        self._answers[key] = completion, size
        self._bytes += size
        while self._bytes > _BUDGET_BYTES:
            self._bytes -= self._answers.popitem(last=False)[1][1]


def _size_of(completion: Completion) -> int:
    if completion.embedding is not None:
        number = 32 if isinstance(completion.embedding, list) else 4
        return 600 + number * len(completion.embedding) * (1 + len(completion.further_embeddings))
    tables = [completion.prompt_logprobs, *(choice.logprobs for choice in completion.choices)]
    candidates = sum(len(position) for table in tables if table for position in table)
    text = sum(len(choice.text) for choice in completion.choices)
    return 600 + text + 200 * candidates + 32 * len(completion.scores)
