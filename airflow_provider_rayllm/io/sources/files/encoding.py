"""Which encoding a text file has."""

import codecs
import re
from collections.abc import Iterator

from charset_normalizer import from_bytes

from airflow_provider_rayllm.errors import ConfigError, InputError

# Records in these are found first and decoded one by one, so a bad byte spoils only its own record.
SPLIT_AS_BYTES = ("utf-8", "cp1252")

_DOCUMENTED = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be", "cp1252"]
# Offered only to be refused, since its accents would pass for Windows-1252.
_LOOKALIKE = "cp850"
# The library's default of 0.2 lets more code pages pass for Windows-1252. With zero bytes, none can.
_MOST_CHAOS = 0.1
_NOT_ASCII = re.compile(rb"([\xc2-\xf4][\x80-\xbf]{1,3})|[\x80-\xff]")
# Units of four bytes, of which the last ends in ASCII, cut no character in any of those encodings.
_SAMPLE = re.compile(rb".{1024}(?:....)*?..[\0-\x7f]{2}|.*", re.DOTALL)


def detect_encoding(path: str, chunks: Iterator[bytes]) -> str:
    match = from_bytes(
        sample := _sample(chunks),
        cp_isolation=[*_DOCUMENTED, _LOOKALIKE],
        threshold=1 if 0 in sample else _MOST_CHAOS,
        preemptive_behaviour=False,
    ).best()
    # Any bytes decode as UTF-16, but a real table has zero bytes in its delimiters and line ends.
    if match is None or match.encoding == _LOOKALIKE or ("utf_16_" in match.encoding and 0 not in match.raw):
        raise InputError(
            f"{path} is not clearly UTF-8, UTF-16, UTF-32 or Windows-1252. Save the file as UTF-8, or set "
            "encoding in input_options. With utf-8, a record with a stray byte becomes an error row."
        )
    if match.encoding in ("utf_16", "utf_32"):  # plans and the preview name the byte order
        return match.encoding + ("_le" if match.raw.startswith(codecs.BOM_LE) else "_be")
    return match.encoding


def _sample(chunks: Iterator[bytes]) -> bytes:
    """The kilobyte round the first byte that is not plain ASCII, which may come late."""
    for index, chunk in enumerate(chunks):
        is_wide = index == 0 and 0 in chunk[:2]
        if is_wide or not chunk.isascii():
            data = chunk + next(chunks, b"")
            found = None if is_wide else _NOT_ASCII.search(data)
            # The library judges prose, and can take UTF-8 that is full of symbols for something else.
            if found and found[1] and not decode(found[1], "utf-8")[1]:
                break
            return next(_SAMPLE.finditer(data, max(found.start() - 256, 0) // 4 * 4 if found else 0))[0]
    return b""


def named_encoding(name: str) -> str:
    try:
        "".encode(name)
        known = codecs.lookup(name).name
    except LookupError:
        raise ConfigError(f"input_options.encoding: {name!r} is unknown. Try utf-8 or cp1252.") from None
    return "utf-8" if known == "utf-8-sig" else known


def decode(data: bytes, encoding: str) -> tuple[str, str | None]:
    """The text of bytes from ``recoded``, and what is wrong with it."""
    codec = encoding if encoding in SPLIT_AS_BYTES else "utf-8"
    try:
        return data.decode(codec), None
    except UnicodeDecodeError:
        return data.decode(codec, "replace"), not_valid(encoding)


def not_valid(encoding: str) -> str:
    return f"the text is not valid {encoding}. Save the file as UTF-8, or set encoding in input_options."
