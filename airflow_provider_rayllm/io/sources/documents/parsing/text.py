"""The text of a text file."""

import codecs
from contextlib import suppress

from airflow_provider_rayllm.errors import InputError, RowError


def decoded(data: bytes, encoding: str | None) -> str:
    """``encoding`` is for a file that is not UTF-8, and has no byte order mark."""
    if b"\0" not in data:  # or it may be UTF-16
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    from airflow_provider_rayllm.io.sources.files.encoding import detect_encoding, not_valid  # slow to import

    if not encoding or data.startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE)):
        try:
            encoding = detect_encoding("", iter([data]))
        except InputError:
            raise RowError(not_valid("UTF-8, UTF-16 or Windows-1252")) from None
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := data.decode(encoding).removeprefix("\ufeff").rstrip("\0")):
            return text
    raise RowError(not_valid(encoding))
