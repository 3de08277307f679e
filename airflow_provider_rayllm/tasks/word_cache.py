"""Tokenizes for the BERT family word by word, since its tokenizer costs more than a small encoder's pass."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

_MOST_WORDS, _LONGEST_WORD = 200_000, 32


class WordCache(dict[str, tuple[int, ...]]):
    """The ids of each word that was met. Threads may share it."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        marks = backend.encode("a")
        self._before = marks.ids[: marks.special_tokens_mask.index(0)]
        self._after = marks.ids[len(self._before) + marks.special_tokens_mask.count(0) :]

    @classmethod
    def of(cls, backend: Any) -> WordCache | None:
        """Only for a tokenizer in which nothing reaches across a space."""
        kinds = [type(part).__name__ for part in (backend.normalizer, backend.pre_tokenizer, backend.model)]
        added = "".join(token.content for token in backend.get_added_tokens_decoder().values())
        is_bert = kinds == ["BertNormalizer", "BertPreTokenizer", "WordPiece"]
        return cls(backend) if is_bert and not any(map(str.isspace, added)) else None

    def __missing__(self, word: str) -> tuple[int, ...]:
        ids = tuple(self._backend.encode(word, add_special_tokens=False).ids)
        if len(word) <= _LONGEST_WORD and len(self) < _MOST_WORDS:
            self[word] = ids
        return ids

    def encode(self, texts: Sequence[Any]) -> list[list[int]] | None:
        """With the special tokens. ``None`` for pairs, and for a script that has few spaces."""
        if not isinstance(texts[0], str):
            return None
        if sum(map(len, texts)) > _LONGEST_WORD // 2 * sum(text.count(" ") + 1 for text in texts):
            return None
        ids_of, before, after = self.__getitem__, self._before, self._after
        return [[*before, *chain.from_iterable(map(ids_of, text.split(" "))), *after] for text in texts]
