"""Tokenizes for the BERT family word by word, since its tokenizer costs more than a small encoder's pass."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.tasks.rulers import LONGEST_WORD, MOST_WORDS, reads_words_alone


class WordCache:
    """The ids of each word that was met. Threads may share it."""

    def __init__(self, backend: Any) -> None:
        self._backend, self.known = backend, dict[str, tuple[int, ...]]()
        marks = backend.encode("a")
        self._before = marks.ids[: marks.special_tokens_mask.index(0)]
        self._after = marks.ids[len(self._before) + marks.special_tokens_mask.count(0) :]

    @classmethod
    def of(cls, backend: Any) -> WordCache | None:
        return cls(backend) if reads_words_alone(backend) else None

    def encode(self, texts: Sequence[Any]) -> list[list[int]] | None:
        """With the special tokens. ``None`` for pairs, and for a script that has few spaces."""
        if not isinstance(texts[0], str):
            return None
        # In Arrow, Python sees only a batch's distinct words, and other threads can run meanwhile.
        words = pc.split_pattern(pa.array(texts, pa.large_string()), " ")
        if sum(map(len, texts)) > LONGEST_WORD // 2 * len(words.values):
            return None
        coded = words.values.dictionary_encode()
        ids = self._ids_of(coded.dictionary.to_numpy(zero_copy_only=False).tolist()).take(coded.indices)
        flat, ends = ids.values.to_numpy().tolist(), ids.offsets.take(words.offsets).to_numpy().tolist()
        return [[*self._before, *flat[start:stop], *self._after] for start, stop in pairwise(ends)]

    def _ids_of(self, words: list[str]) -> pa.Array:
        found = list(map(self.known.get, words))
        new = [at for at, ids in enumerate(found) if ids is None]
        encoded = self._backend.encode_batch_fast([words[at] for at in new], add_special_tokens=False)
        for at, one in zip(new, encoded, strict=True):
            found[at] = ids = tuple(one.ids)
            if len(words[at]) <= LONGEST_WORD and len(self.known) < MOST_WORDS:
                self.known[words[at]] = ids
        return pa.array(found, pa.list_(pa.int32()))
