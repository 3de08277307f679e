"""Records of CSV and TSV files. Every cell is text, exactly as the file has it."""

from __future__ import annotations

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.scan import Dialect, TextRecord
from airflow_provider_rayllm.io.sources.files.stream import BLANK, Span

if TYPE_CHECKING:
    from _csv import Reader

_NO_DELIMITER = "\ud800"  # decoded text cannot hold a lone surrogate
_BAD_QUOTE = 'a quote is not closed, or text follows it. Inside a quoted cell, write " as "".'
_MAY_BE_ESCAPED = 'backslashes seem to escape characters. Set input_options={"escape": "\\\\"}.'


def parse_rows(lines: Iterable[str], dialect: Dialect, *, strict: bool = True) -> Reader:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.MAX_RECORD_BYTES))
    return csv.reader(
        _for_escapes(lines, dialect.escape, dialect.delimiter or "") if dialect.escape else lines,
        escapechar=dialect.escape,
        delimiter=dialect.delimiter or _NO_DELIMITER,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.space_after_delimiter,
        strict=strict,
    )


def _for_escapes(lines: Iterable[str], escape: str, delimiter: str) -> Iterator[str]:
    """Python's reader drops the escape before any character, but Spark writes ``C:\\temp`` as it is."""

    def mended(found: re.Match[str]) -> str:
        if found[1] in ("\r\n", "\r", "\n", '"', escape, delimiter):
            return "".join(escape + character for character in found[1])
        return escape + found[0]

    pattern = re.compile(rf"{re.escape(escape)}(\r\n|.)", re.DOTALL)
    for line in lines:
        if not line.endswith(("\n", "\r")):  # or the reader would wait for more after an escaped line end
            line = f"{line}{escape * ((len(line) - len(line.rstrip(escape))) % 2)}\n"
        yield pattern.sub(mended, line)


def _cause(lines: list[Span], dialect: Dialect, otherwise: str) -> str:
    escaped = re.compile(rf'\\["{re.escape(dialect.delimiter or "")}\r\n]')
    return (
        _MAY_BE_ESCAPED
        if not dialect.escape and any(escaped.search(one.text) for one in lines)
        else otherwise
    )


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip(BLANK)


def has_width(cells: list[str], width: int) -> bool:
    return len(cells) == width or (len(cells) > width and is_blank(cells[width:]))


def skip_header(path: str, lines: Iterator[Span], dialect: Dialect) -> None:
    def text(span: Span) -> str:
        if span.error:
            raise InputError(f"{path}, line {span.line}: {span.error}")
        return span.text

    if not dialect.header_line:
        return
    texts = (text(span) for span in lines if span.line >= dialect.header_line)
    next(parse_rows(texts, dialect, strict=False), None)


def csv_records(path: str, lines: Iterator[Span], dialect: Dialect) -> Iterator[TextRecord]:
    held: list[Span] = []  # the lines of the current record
    put_back: deque[Span] = deque()

    def size() -> int:
        return held[-1].offset + held[-1].size - held[0].offset

    def texts() -> Iterator[str]:
        while span := put_back.popleft() if put_back else next(lines, None):
            held.append(span)
            yield span.text
            if held and (size() > limits.MAX_RECORD_BYTES or len(held) > limits.MAX_RECORD_LINES):
                return  # in a quoted cell, so the parser fails

    names, nulls = dialect.columns, set(dialect.null_values or ())
    while True:
        try:
            for cells in parse_rows(texts(), dialect):
                # In a file of one column, "" is how writers tell an empty cell from an empty line.
                if not is_blank(cells) or (len(names) == 1 and '"' in held[0].text):
                    error = _problem(held, cells, dialect)
                    values = [None if cell in nulls else cell for cell in cells] if nulls else cells
                    fields = None if error else dict(zip(names, values, strict=False))
                    yield TextRecord(held[0].offset, size(), held[0].line, fields, error)
                held.clear()
            return
        except csv.Error:
            first, *rest = held
        if not _are_rows([span.text for span in rest], dialect):
            if size() > limits.MAX_RECORD_BYTES:
                raise limits.record_too_large(path, first.line)
            raise InputError(
                f"{path}, line {first.line}: it is unclear where this record ends, because "
                + _cause(held, dialect, _BAD_QUOTE)
            )
        yield TextRecord(first.offset, first.size, first.line, None, _cause([first], dialect, _BAD_QUOTE))
        put_back.extendleft(reversed(rest))
        held.clear()


def _problem(lines: list[Span], cells: list[str], dialect: Dialect) -> str | None:
    names = dialect.columns
    for span in lines:
        if span.error:
            return span.error
    if not has_width(cells, len(names)):
        source = "the header" if dialect.header_line else "columns in input_options"
        return _cause(
            lines,
            dialect,
            f"the row has {len(cells)} cells, but {source} has {len(names)}. "
            "Put quotes round a cell that holds the delimiter or a line break.",
        )
    pairs = zip(cells, names, strict=False)
    if len(names) > 1 and all(cell.strip("\ufeff ") == name for cell, name in pairs):
        if not dialect.header_line:
            return "the row is a header. Remove columns from input_options."
        return "the row repeats the header. Remove it."
    return None


def _are_rows(lines: list[str], dialect: Dialect) -> bool:
    """Whether the lines that an open quote swallowed are rows of their own, and not the rest of a cell."""
    if len(dialect.columns) == 1:
        return is_blank(lines)
    try:
        for cells in parse_rows(lines, dialect):
            if not (is_blank(cells) or has_width(cells, len(dialect.columns))):
                return False
    except csv.Error as error:  # the last row may be open, since the parser stopped in the middle of it
        return "end of data" in str(error)
    return not (lines and lines[-1].count('"') % 2)
