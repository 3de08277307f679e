"""Cuts a long text into pieces that fit a number of tokens, for ``chunk`` and for ``llm.split``.

Of the borders that would do, a hash of the text around each chooses one. So after an edit the cuts soon fall
where they did before, while filling each piece to the brim would move all that follow.
"""

import functools
import re
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from airflow_provider_rayllm.tasks.rulers import Ruler, TokenRuler

Span = tuple[int, int]

_FULL_STOPS = "。\uff01\uff1f"
_PARAGRAPH, _LINE = r"\n\s*\n", r"\n(?![a-z])"  # a PDF breaks its lines within sentences
_SENTENCE, _WORD = rf"[.!?][\"')”]*\s|[{_FULL_STOPS}]", r"\s+"
_CHARACTER = r"(?s)[^\u200d](?=[^\u0300-\u036f\u200d\ufe0f\U0001f3fb-\U0001f3ff])"  # with its accents
_BORDERS = [re.compile(one) for one in (_PARAGRAPH, _LINE, _SENTENCE, _WORD, _CHARACTER)]
_SPACE = re.compile(_WORD)
_HASHED_AT_EACH_SIDE = 48
# Alone, only a piece's first and last word can take other tokens than they did in the whole text.
_MOST_TOKENS_AT_THE_EDGES = 16


class Limit(NamedTuple):
    ruler: Ruler
    tokens: int


def split(text: str, tokens: int, tokenizer_file: str | None) -> list[str]:
    spans = spans_of(text, [Limit(_ruler_of(tokenizer_file), tokens)]) if text else []
    return [text[start:end] for start, end in spans]


@functools.cache
def _ruler_of(file: str | None) -> Ruler:
    return TokenRuler(Path(file).read_text("utf-8")) if file else Ruler()


def spans_of(text: str, limits: Sequence[Limit], overlap: int = 0) -> list[Span]:
    """They cover the text, and each keeps to all limits unless it is one character.

    ``overlap`` is the most tokens, by the first limit's ruler, that one repeats of the one before.
    """
    if not text or (text.isascii() and all(len(text) < one.tokens for one in limits)):
        return [(0, len(text))]
    measures, last_word = [_Measure(text, *one) for one in limits], len(text.rstrip()) - 1
    spans, begin, covered = list[Span](), 0, 0
    while covered < len(text):
        reach = min(one.reach(begin) for one in measures)
        fresh = max(covered, measures[0].after(begin, overlap)) if overlap else covered
        while reach > covered:
            if fresh < last_word <= reach < len(text):  # so that the last piece is not blank
                reach = last_word
            end = reach if reach == len(text) else _border(text, fresh if fresh < reach else covered, reach)
            if (reach := min(one.fitting_end(begin, end) for one in measures)) == end:
                break
        else:
            if begin < covered:  # the overlap has left no room
                begin = covered
                continue
            end = covered + 1
        spans.append((begin, end))
        covered, begin = end, _next_word(text, max(begin + 1, measures[0].before(end, overlap)), end)
    return spans


class _Measure:
    """A text that is tokenized once."""

    def __init__(self, text: str, ruler: Ruler, tokens: int) -> None:
        self._text, self._ruler, self._marks = text, ruler, ruler.marks(text)
        self._tokens, self._room = tokens, tokens * ruler.marks_per_token

    def reach(self, begin: int) -> int:
        return self.after(begin, self._tokens)

    def after(self, at: int, tokens: int) -> int:
        mark = bisect_left(self._marks, at) + tokens * self._ruler.marks_per_token
        return self._marks[mark] if mark < len(self._marks) else len(self._text)

    def before(self, at: int, tokens: int) -> int:
        mark = bisect_left(self._marks, at) - tokens * self._ruler.marks_per_token
        if not tokens or not self._marks:
            return at
        # A character of several tokens is repeated whole or not at all.
        return min(at, max(self._marks[mark], self._marks[mark - 1] + 1)) if mark > 0 else 0

    def fitting_end(self, begin: int, end: int) -> int:
        """``end``, or an earlier one to try if the piece is too long on its own."""
        text, marks = self._text, self._marks
        first, last = bisect_left(marks, begin), bisect_left(marks, end)
        is_clear = self._ruler.is_exact and last - first + _MOST_TOKENS_AT_THE_EDGES <= self._room
        if end - begin == len(text) or (is_clear and _parts_words(text, begin) and _parts_words(text, end)):
            return end
        if (excess := len(self._ruler.marks(text[begin:end])) - self._room) <= 0:
            return end
        return marks[last - excess] if last - excess > first else (begin + end) // 2


def _parts_words(text: str, at: int) -> bool:
    return at in (0, len(text)) or text[at - 1] in f" \t\r\n{_FULL_STOPS}"


def _border(text: str, begin: int, reach: int) -> int:
    """Of the largest kind that there is, and in the second half if that leaves a choice."""

    def rank(at: int) -> tuple[int, int]:
        around = text[max(0, at - _HASHED_AT_EACH_SIDE) : at + _HASHED_AT_EACH_SIDE]
        return zlib.crc32(around.encode(errors="replace")), at

    for border in _BORDERS:
        if found := [one.end() for one in border.finditer(text, begin + (reach - begin) // 3, reach)]:
            return max(found[min(bisect_left(found, (begin + reach) // 2), len(found) - 2) :], key=rank)
    return reach


def _next_word(text: str, begin: int, end: int) -> int:
    space = _SPACE.search(text, begin - 1, end - 1)
    return space.end() if space else begin
