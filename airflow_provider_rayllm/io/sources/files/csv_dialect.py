"""Finds a CSV file's delimiter and header from its first lines."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice
from statistics import mode

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.columns import fold
from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.csv_records import has_width, is_blank, parse_rows
from airflow_provider_rayllm.io.sources.files.scan import Dialect
from airflow_provider_rayllm.io.sources.files.stream import Span
from airflow_provider_rayllm.spec.inputs import InputOptions

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|\x01"  # the last is Hive's
_SAMPLE_ROWS = 100
_MAX_TITLE_ROWS = 30
_MOST = 0.75
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


@dataclass
class _Row:
    line: int
    cells: list[str]
    follows_a_gap: bool

    @cached_property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @cached_property
    def width(self) -> int:
        return max((index + 1 for index, cell in enumerate(self.cells) if cell.strip()), default=0)

    @cached_property
    def is_a_comment(self) -> bool:
        return self.cells[0].startswith("#")

    def names(self, wanted: str | None) -> bool:
        return any(len(cell) < 1000 and fold(cell.strip().strip('"')) == wanted for cell in self.cells)


@dataclass
class _Reading:
    """The file as one delimiter splits it."""

    delimiter: str | None
    header: _Row
    body: list[_Row]
    titles: list[_Row]

    @cached_property
    def fit(self) -> float:
        fitting = sum(has_width(row.cells, self.width) for row in self.body)
        return fitting / len(self.body) if self.body else 1.0

    @cached_property
    def width(self) -> int:
        """Columns without a name at the end count only if they hold something."""
        return max(
            [self.header.width, *(row.width for row in self.body if row.width <= len(self.header.cells))]
        )

    @cached_property
    def is_plausible(self) -> bool:
        """Lines of prose in a file of one column split at commas too."""
        if len(self.header.cells) < 2:
            return False
        if not self.titles:
            return True
        is_prose = any(
            len(cell) > 64 or cell.rstrip().endswith((".", "!", "?")) for cell in self.header.cells
        )
        return bool(self.body) and self.fit >= _MOST and not is_prose


def detect_csv(
    path: str, lines: list[str], options: InputOptions, wanted: Sequence[str], tabs: bool
) -> Dialect:
    """``wanted`` starts with a column that the header is known to have, which settles most doubts."""
    delimiter, first_line = options.delimiter, options.header_line or 1
    if lines and (declared := _EXCEL_DELIMITER_LINE.fullmatch(lines[0])):
        delimiter, first_line = delimiter or declared[1], max(first_line, 2)
    if options.columns:
        skipped = options.header_line or first_line - 1
        known = Dialect(format="csv", columns=options.columns, escape=options.escape, header_line=skipped)
        return _without_a_header(path, lines, known, delimiter)
    name = fold(wanted[0]) if wanted else None
    is_fixed = options.header_line is not None

    def read(candidate: str | None) -> _Reading | None:
        rows = list(islice(_rows(lines, first_line, candidate, options.escape), _SAMPLE_ROWS))
        index = 0 if is_fixed or not rows else _header_index(rows, name)
        return _Reading(candidate, rows[index], rows[index + 1 :], rows[:index]) if rows else None

    whole_lines = read(delimiter)
    if whole_lines is None:
        if is_fixed:
            raise InputError(
                f"{path} has no header on line {first_line}. Check header_line in input_options."
            )
        return Dialect(format="csv")
    if delimiter:
        return _dialect(path, whole_lines, lines, wanted, options.escape)
    start = "".join(lines[: first_line + _MAX_TITLE_ROWS])
    readings = [reading for candidate in _DELIMITERS if candidate in start and (reading := read(candidate))]
    named = [reading for reading in readings if reading.header.names(name) and len(reading.header.cells) > 1]
    if whole_lines.header.names(name):
        # The name alone on a line is the header, unless it is a title right above the real one.
        below = whole_lines.body[0].line if whole_lines.body else 0
        named = [one for one in named if one.header.line <= below and one.is_plausible]
        # Or unless it is a line of a cell, in a table that starts above it.
        readings = [one for one in readings if one.header.line < whole_lines.header.line and one.fit >= _MOST]
    best = max(
        named or [reading for reading in readings if reading.is_plausible],
        key=lambda one: (one.fit, tabs and one.delimiter == "\t", -one.header.line, one.width),
        default=whole_lines,
    )
    return _dialect(path, best, lines, wanted, options.escape)


def _without_a_header(path: str, lines: list[str], dialect: Dialect, delimiter: str | None) -> Dialect:
    """The delimiter is the one that gives the most rows as many cells as there are names."""
    width = len(dialect.columns)

    def fitting_rows(candidate: str) -> int:
        rows = islice(_rows(lines, dialect.header_line + 1, candidate, dialect.escape), _SAMPLE_ROWS)
        return sum(has_width(row.cells, width) for row in rows)

    if delimiter is None and width > 1 and not is_blank(lines):
        (most, delimiter), (next_most, _), *_ = sorted(
            ((fitting_rows(one), one) for one in _DELIMITERS), reverse=True
        )
        if most == next_most:
            raise InputError(
                f"{path}: {'more than one delimiter gives' if most else 'no usual delimiter gives'} its rows "
                f"{width} cells, one for each name. Check columns in input_options, or set delimiter."
            )
    dialect.delimiter, rows = delimiter, lines[dialect.header_line :][:_SAMPLE_ROWS]
    if rows and delimiter and delimiter != " ":
        dialect.space_after_delimiter = _is_padded(rows, delimiter)
    return dialect


def _rows(lines: list[str], first_line: int, delimiter: str | None, escape: str | None) -> Iterator[_Row]:
    dialect = Dialect(format="csv", delimiter=delimiter, escape=escape)
    reader = parse_rows(lines[first_line - 1 :], dialect, strict=False)
    line, follows_a_gap = first_line, False
    for cells in reader:
        if not is_blank(cells):
            yield _Row(line, cells, follows_a_gap)
        line, follows_a_gap = first_line + reader.line_num, is_blank(cells)


def _header_index(rows: list[_Row], name: str | None) -> int:
    top = rows[:_MAX_TITLE_ROWS]
    for index, row in enumerate(top):
        below = top[min(index + 1, len(top) - 1)]
        is_a_title_itself = row.filled == 1 < below.filled and below.names(name)
        if (
            row.names(name)
            and not is_a_title_itself
            and _are_titles(top[:index], row, _usual_cells(rows[index:]))
        ):
            return index
    usual = _usual_cells(rows)
    widest = max(row.width for row in rows if len(row.cells) == usual)
    for index, row in enumerate(top):
        has_a_gap_below = any(below.follows_a_gap for below in top[index + 1 : index + 4])
        stands_apart = row.filled == 1 or row.is_a_comment or (len(row.cells) < usual and has_a_gap_below)
        if row.width >= widest or not stands_apart:
            return index
    return 0


def _usual_cells(rows: list[_Row]) -> int:
    return mode(len(row.cells) for row in reversed(rows))


def _are_titles(above: list[_Row], header: _Row, usual_cells: int) -> bool:
    """Below what could be a table's start, ``header`` is data that happens to hold the column's name."""

    def is_a_title(row: _Row) -> bool:
        reads_like_prose = row.cells[-1].startswith(" ") and not header.cells[-1].startswith(" ")
        if reads_like_prose or row.cells[0].startswith(("# ", "##")):
            return True
        if len(row.cells) != usual_cells:
            return len(row.cells) != len(header.cells) or row.width < header.width
        is_padded = row.width < min(header.width, len(row.cells))
        return is_padded or (row.filled == 1 and header.follows_a_gap)

    if header.width > 1:
        return all(map(is_a_title, above))
    # In one column a title looks like any row, and two of them like a header with its data.
    titles = list(dropwhile(lambda row: row.is_a_comment, above))
    return len(titles) <= 1 and all(row.filled == 1 or is_a_title(row) for row in titles)


def _dialect(
    path: str, reading: _Reading, lines: list[str], wanted: Sequence[str], escape: str | None
) -> Dialect:
    header, delimiter = reading.header, reading.delimiter
    if reading.width > limits.MAX_COLUMNS:
        raise limits.too_many_columns(path)
    if reading.titles:
        logger.warning(
            "%s: line %d is the header, and the text above it is skipped. If that is wrong, set header_line.",
            path,
            header.line,
        )
    dialect = Dialect(format="csv", delimiter=delimiter, header_line=header.line, escape=escape)
    if delimiter and delimiter != " ":
        end = reading.body[-1].line + 1 if reading.body else header.line
        dialect.space_after_delimiter = _is_padded(lines[header.line - 1 : end], delimiter)
    cells = next(parse_rows(lines[header.line - 1 :], dialect, strict=False))
    names = [cell.strip().strip("\ufeff\u200b") for cell in cells[: reading.width]]
    taken = set(names)
    for position, name in enumerate(names, 1):
        if not name or name in dialect.columns:
            if name and fold(name) in map(fold, wanted):
                raise InputError(
                    f"{path}, line {header.line}: more than one column is named {name!r}. Rename all but one."
                )
            name, number = name or "column", 2 if name else position
            while f"{name}_{number}" in taken:
                number += 1
            name = f"{name}_{number}"
            taken.add(name)
        dialect.columns.append(name)
    return dialect


def _is_padded(lines: list[str], delimiter: str) -> bool:
    """Whether the header, and each row too, has a space before every cell that is not empty or quoted."""
    if not lines[0].count(delimiter) == lines[0].count(f"{delimiter} ") > 0:
        return False
    outside_quotes = '"'.join("".join(lines).split('"')[::2])
    return all(cell[:1] in ' "\r\n' for cell in outside_quotes.split(delimiter)[1:])


def is_unquoted_tsv(lines: Iterable[Span], dialect: Dialect) -> bool:
    """Databases write TSV without quoting, so a cell may start with a quote that means nothing."""
    stray = paired = 0
    for span in islice(lines, max(dialect.header_line - 1, 0), None):
        cells = span.text.rstrip("\r\n").split("\t")
        if span.text.strip() and len(cells) != len(dialect.columns):
            return False
        for cell in cells:
            if cell.startswith('"'):
                if not _QUOTED_CELL.fullmatch(cell):
                    stray += 1
                elif '""' in cell[1:-1]:
                    return False
                else:
                    paired += 1
    return stray > 0 and stray >= paired
