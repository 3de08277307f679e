"""Numbers and times as people read them."""

import math
from datetime import UTC, datetime

__all__ = [
    "clipped",
    "cost",
    "counted",
    "duration",
    "moment",
    "number",
    "percent",
    "plain_number",
    "short_number",
]


def number(value: float) -> str:
    if isinstance(value, int) or value >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 0.01 else f"{value:.1g}"


def plain_number(value: float) -> str:
    return f"{value:,.15g}"


def short_number(value: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if value >= size:
            return f"{value / size:.1f}{letter}"
    return number(value)


def cost(value: float) -> str:
    """A trial's is a fraction of a cent."""
    return f"{value:,.2f}" if value >= 0.1 else f"{value:.{1 - math.floor(math.log10(value))}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(part: float, whole: float) -> str:
    """Never 100% while something is missing, nor 0% while something is there."""
    share = part / whole if whole else 0
    if 0 < share < 0.01:
        return "<1%"
    return "99%" if 0.99 < share < 1 else f"{share:.0%}"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{max(seconds, 0):.{1 if seconds < 10 else 0}f} s".replace(".0 ", " ")
    whole = round(seconds)
    if whole < 3600:
        large, small = f"{whole // 60} min", f" {whole % 60} s"
    elif whole < 48 * 3600:
        large, small = f"{whole // 3600} h", f" {whole % 3600 // 60} min"
    else:
        large, small = f"{whole // 86400} d", f" {whole % 86400 // 3600} h"
    return large if small.startswith(" 0 ") else large + small


def moment(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"
