"""Dates and times in text. dateutil would guess where we must not, and reads ``GMT+1`` as an hour behind."""

import re
from contextlib import suppress
from datetime import UTC, datetime

_PARTS = re.compile(
    r"(\d{1,4})([-/.])(\d\d?)\2(\d{1,4})"
    r"(?:[T _-] *(\d\d?)(:[\d:.,]+|\d\d(?:\d\d)?)? ?([AP]M)? ?(?:Z|UTC|GMT)? ?([+-][\d:]+)?)?",
    re.IGNORECASE,
)
_COMPACT = re.compile(r"^(\d{4})(\d\d)(\d\d)(?=T|$)")
_UNIX = re.compile(r"(1\d{9})\.?((?<=\.)\d+|\d{3}|)")


def readings(text: str) -> set[datetime]:
    """The times that ``text`` may stand for: two for ``3/5/2025``, and none if it is not known for one."""
    text = text.strip()
    if unix := _UNIX.fullmatch(text):
        return {datetime.fromtimestamp(float(f"{unix[1]}.{unix[2]}"), UTC)}
    if not (parts := _PARTS.fullmatch(_COMPACT.sub(r"\1-\2-\3", text))):
        return set()
    first, _, second, third, hour, rest, half, zone = parts.groups("")
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour or 0)
    clock = f"{hours:02}{rest}{zone or 'Z'}"
    dates = [(first, second, third)] if len(first) == 4 else [(third, first, second), (third, second, first)]
    found = set()
    for year, month, day in dates:
        with suppress(ValueError):
            found.add(datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}"))
    return found
