"""Cuts the row's text out of a prompt that is too long, and leaves the template's words."""

import bisect
from collections.abc import Callable, Sequence


def ends_in_the_row(words: Sequence[str], side: str) -> bool:
    """Whether a template with these words around its columns has one column, at the end that is cut."""
    return len(words) == 2 and not words[0 if side == "left" else 1]


def may_cut_the_end(pieces: Sequence[str], side: str, tokens_left: int) -> bool:
    """Whether `RowTexts` would cut only the text's very end, which takes no second tokenizing."""
    if not pieces:
        return True
    words, _, *others = pieces if side == "left" else pieces[::-1]
    return not words and tokens_left > 2 * len("".join(others).encode())  # a token has at least one byte


class RowTexts:
    """`Request.pieces`, with the row's longest texts cut first, so that a short question stays whole."""

    def __init__(self, pieces: Sequence[str], side: str, token_starts: Callable[[str], list[int]]) -> None:
        self._pieces, self._side = pieces, side
        self._starts = {at: token_starts(pieces[at]) for at in range(1, len(pieces), 2)}

    def without(self, tokens: int) -> str | None:
        """The whole text, shorter by that many tokens. ``None`` if nothing of the row would be left."""
        lengths = [len(starts) for starts in self._starts.values()]
        too_many = bisect.bisect(
            range(max(lengths)),
            sum(lengths) - tokens,
            key=lambda most: sum(min(one, most) for one in lengths),
        )
        if (most := too_many - 1) < 1:
            return None
        pieces = list(self._pieces)
        for at, starts in self._starts.items():
            if len(starts) > most:
                text = pieces[at]
                pieces[at] = (
                    text[starts[-most] :].lstrip() if self._side == "left" else text[: starts[most]].rstrip()
                )
        return "".join(pieces)


def span_beside(ids: list[int], frame: list[int]) -> tuple[int, int]:
    """Where ``ids`` has what ``frame`` lacks."""
    start = _equal_length(ids, frame)
    return start, len(ids) - _equal_length(ids[::-1], frame[start:][::-1])


def _equal_length(one: list[int], other: list[int]) -> int:
    unequal = (index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(unequal, min(len(one), len(other)))
