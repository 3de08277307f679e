"""Where the tokens of a text begin. A process that only cuts texts loads no more than this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, cast

import numpy as np

MOST_WORDS, LONGEST_WORD = 200_000, 32
"""In a cache of words."""
_CHARACTERS_AT_ONCE = 2**16  # a tokenizer takes a hundred times their size


class Ruler:
    """Without a tokenizer, as on an endpoint, it goes by bytes."""

    marks_per_token = 3  # English has about four, so this errs towards short pieces
    is_exact = True
    """If not, only the number of a text's marks is right, and not their places."""

    def marks(self, text: str) -> Sequence[int]:
        """The index of the character that each mark is in."""
        if text.isascii():
            return range(len(text))
        data = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
        return _as_sequence(np.cumsum((data & 0xC0) != 0x80) - 1)


class CountingRuler(Ruler):
    """For a tokenizer that tells no offsets."""

    marks_per_token, is_exact = 1, False

    def __init__(self, count: Callable[[str], int]) -> None:
        self._count = count

    def marks(self, text: str) -> Sequence[int]:
        count = self._count(text)
        return _as_sequence(np.arange(count) * len(text) // max(count, 1))


@dataclass(frozen=True)
class TokenRuler(Ruler):
    definition: str = field(repr=False)
    """A ``tokenizer.json``, which is parsed on first use."""
    lowers_case: bool = False
    marks_per_token = 1

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenRuler, (self.definition, self.lowers_case)

    @cached_property
    def _backend(self) -> Any:
        from tokenizers import Tokenizer

        backend = Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _words(self) -> _WordStarts | None:
        return _WordStarts(self._backend) if reads_words_alone(self._backend) else None

    def marks(self, text: str) -> Sequence[int]:
        read, begin, parts = text.lower() if self.lowers_case else text, 0, [np.zeros(0, np.int64)]
        while begin < len(read):
            end = begin + _CHARACTERS_AT_ONCE
            if end < len(read) and (space := read.rfind(" ", begin + 1, end)) > 0:
                end = space
            parts.append(self._starts(read[begin:end]) + begin)
            begin = end
        starts = np.concatenate(parts)
        if len(read) > len(text):  # İ has two characters in lower case
            starts = np.repeat(np.arange(len(text)), [len(one.lower()) for one in text])[starts]
        return _as_sequence(np.maximum.accumulate(starts))

    def _starts(self, text: str) -> np.ndarray:
        if self._words is None:
            return np.array(_starts_by(self._backend, text), np.int64)
        words = text.replace("\n", " ").split(" ")
        within = list(map(self._words.__getitem__, words))
        steps = np.fromiter(map(len, words), np.int64) + 1
        starts = np.repeat(np.cumsum(steps) - steps, np.fromiter(map(len, within), np.int64))
        return starts + np.fromiter(chain.from_iterable(within), np.int64)


def reads_words_alone(backend: Any) -> bool:
    """Whether nothing in this tokenizer reaches across a space."""
    kinds = [type(part).__name__ for part in (backend.normalizer, backend.pre_tokenizer, backend.model)]
    added = "".join(token.content for token in backend.get_added_tokens_decoder().values())
    return kinds == ["BertNormalizer", "BertPreTokenizer", "WordPiece"] and not any(map(str.isspace, added))


class _WordStarts(dict[str, list[int]]):
    """As `WordCache`, for offsets."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __missing__(self, word: str) -> list[int]:
        starts = _starts_by(self._backend, word)
        if len(word) <= LONGEST_WORD and len(self) < MOST_WORDS:
            self[word] = starts
        return starts


def _starts_by(backend: Any, text: str) -> list[int]:
    valid = text.encode(errors="replace").decode()  # half a surrogate pair becomes one other character
    return [start for start, _ in backend.encode(valid, add_special_tokens=False).offsets]


def _as_sequence(numbers: np.ndarray) -> Sequence[int]:
    """Python searches it several times faster than the array."""
    return cast(Sequence[int], numbers.data)
