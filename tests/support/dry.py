"""DRY by brute force, straight from its definition."""

import math


def reference_penalties(history, *, multiplier, base, allowed_length, last_n, breakers):
    window = history if last_n < 0 else history[max(0, len(history) - last_n) :]
    longest = {}
    for position, token in enumerate(window):
        length = 0
        while (
            length < position
            and window[position - 1 - length] == window[-1 - length]
            and window[-1 - length] not in breakers
        ):
            length += 1
        if length >= allowed_length and token not in breakers:
            longest[token] = max(longest.get(token, 0), length)
    cap = int(math.log(3.4028235e38) / math.log(base)) if base > 1 else 0
    return {
        token: multiplier * base ** min(length - allowed_length, cap) for token, length in longest.items()
    }
