"""Finds the values of a JSON array, or those that follow one another, without parsing them.

A streaming parser would stop at the first broken value, and would not tell a worker where its slice starts.
"""

import re
from collections.abc import Iterable, Iterator

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.encoding import decode
from airflow_provider_rayllm.io.sources.files.stream import Span

STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_UP_TO_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|{STRING})*+(.?)'.encode())
_UP_TO_COMMA = re.compile(rf'(?:[^"\[\]{{}},]++|{STRING})*+(.?)'.encode())
_SEPARATORS = re.compile(rb"(?:[\s,\x1a]|\xef\xbb\xbf)*+(.?)")


class ValueSplitter:
    def __init__(self, path: str, chunks: Iterable[bytes], encoding: str, offset: int = 0, line: int = 1):
        self._path, self._chunks, self._encoding = path, iter(chunks), encoding
        self._data, self._offset, self._line = bytearray(), offset, line

    def whole_file(self) -> Iterator[Span]:
        is_an_array = self._next_byte() == b"["
        self._take(is_an_array)
        yield from self.values()
        if is_an_array and self._next_byte() != b"]":
            raise self._broken("the array is not closed, so the file may be cut short")
        self._take(is_an_array)
        if self._next_byte():
            raise self._broken("text follows the end of the data")

    def values(self) -> Iterator[Span]:
        """Up to the end of the array, or of the data."""
        while (first := self._next_byte()) not in (b"", b"]", b"}"):
            size = self._bracketed_size() if first in b"[{" else self._find(_UP_TO_COMMA)[0]
            yield Span(self._offset, size, self._line, *decode(self._take(size), self._encoding))

    def _next_byte(self) -> bytes:
        self._take(self._find(_SEPARATORS)[0])
        return bytes(self._data[:1])

    def _bracketed_size(self) -> int:
        position, depth = 0, 1
        while depth:
            position, bracket = self._find(_UP_TO_BRACKET, position + 1)
            if not bracket:
                raise self._broken("the record that starts here is not closed, so the file may be cut short")
            depth += 1 if bracket in b"[{" else -1
            if depth > 1000 * limits.MAX_NESTING:
                raise InputError(f"{self._path}, line {self._line}: {limits.TOO_DEEP}")
        return position + 1

    def _find(self, pattern: re.Pattern[bytes], position: int = 0) -> tuple[int, bytes]:
        """Where the pattern stops, and at which byte. It stops at a string whose end is not read yet."""
        while match := pattern.match(self._data, position):
            position, found = match.start(1), match[1]
            in_a_string = found == b'"' and pattern is not _SEPARATORS
            if in_a_string and self._data.find(b"\n", position) >= 0:
                self._take(position)
                raise self._broken("a string is not closed on its line")
            if (found and not in_a_string) or not self._read_more():
                break
        if in_a_string:
            raise self._broken("the record that starts here is not closed, so the file may be cut short")
        if position > limits.MAX_RECORD_BYTES:
            raise limits.record_too_large(self._path, self._line)
        return position, found

    def _take(self, size: int) -> bytes:
        taken = bytes(self._data[:size])
        del self._data[:size]
        self._offset += size
        self._line += taken.count(b"\n")
        return taken

    def _read_more(self) -> bool:
        held = len(self._data)
        if held > limits.MAX_RECORD_BYTES:
            raise limits.record_too_large(self._path, self._line)
        # Growing by half keeps the time for a long string linear.
        while len(self._data) <= held * 1.5 and (chunk := next(self._chunks, b"")):
            self._data += chunk
        return len(self._data) > held

    def _broken(self, cause: str) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {cause}. Repair the JSON there.")
