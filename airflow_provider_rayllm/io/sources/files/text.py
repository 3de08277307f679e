"""Scans and reads JSON, CSV and plain text files."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.sources.contract import Scan
from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.csv_dialect import is_unquoted_tsv
from airflow_provider_rayllm.io.sources.files.csv_records import csv_records, skip_header
from airflow_provider_rayllm.io.sources.files.cursors import Piece, read_range
from airflow_provider_rayllm.io.sources.files.detect import detect_text, is_parquet, refuse_other_formats
from airflow_provider_rayllm.io.sources.files.encoding import (
    SPLIT_AS_BYTES,
    decode,
    detect_encoding,
    named_encoding,
)
from airflow_provider_rayllm.io.sources.files.json_records import json_record
from airflow_provider_rayllm.io.sources.files.json_values import ValueSplitter
from airflow_provider_rayllm.io.sources.files.scan import Columns, Dialect, TextRecord
from airflow_provider_rayllm.io.sources.files.shapes import Shape, field_of, widen
from airflow_provider_rayllm.io.sources.files.stream import (
    BLANK,
    Span,
    compression_of,
    decompressed,
    first_megabyte,
    read_chunks,
    read_lines,
    recoded,
)
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.inputs import InputOptions

logger = logging.getLogger(__name__)

_BYTES_PER_EMPTY_CELL = 8
_BYTES_PER_JSON_VALUE = 32


def scan_text(
    path: str, options: InputOptions, storage: Store, rows_per_shard: int, wanted: Sequence[str], peek: bool
) -> Scan[Columns] | None:
    """None if the file turns out to be Parquet. A peek stops after the first megabyte."""
    with storage.open(path) as file:
        compression = compression_of(file)
        raw_head, chunks = first_megabyte(decompressed(path, file, compression))
        if is_parquet(path, raw_head, options):
            return None
        refuse_other_formats(path, raw_head)
        head_will_do = peek or len(raw_head) < limits.HEAD_BYTES

        ahead = iter([raw_head]) if head_will_do else read_chunks(path, storage, compression)
        encoding = named_encoding(options.encoding or detect_encoding(path, ahead))
        if compression:
            deque(ahead, maxlen=0)  # meets the limit on expansion far sooner than parsing would

        head, chunks = first_megabyte(recoded(path, chunks, encoding))
        dialect = detect_text(path, head, encoding, options, wanted)
        dialect.compression, dialect.null_values = compression, options.null_values
        if dialect.delimiter == "\t" and b'"' in head and not dialect.escape:
            ahead = iter([head]) if head_will_do else read_chunks(path, storage, compression, encoding)
            dialect.quoted = not is_unquoted_tsv(read_lines(path, ahead, encoding), dialect)

        spans = _spans(path, chunks, dialect)
        if encoding == "cp1252" and not options.encoding:
            logger.warning("%s is read as Windows-1252. If that is wrong, set encoding.", path)
            spans = _refusing_utf8(path, spans)
        if dialect.format == "csv":
            skip_header(path, spans, dialect)
        records = _records(path, spans, dialect)
        if peek:
            records = takewhile(lambda record: record.offset < limits.HEAD_BYTES, records)
        elif dialect.format == "csv" and options.null_values is None:
            records = _warning_of_nulls(path, records)
        return _scan(path, records, dialect, rows_per_shard)


def _warning_of_nulls(path: str, records: Iterator[TextRecord]) -> Iterator[TextRecord]:
    for record in records:
        yield record
        if record.fields and "\\N" in record.fields.values():
            logger.warning(
                r"%s, line %d: a cell is \N, as databases write a null, and is read as that text. For nulls, "
                r'set input_options={"null_values": ["\\N"]}. To keep the text, set null_values to [].',
                path,
                record.line,
            )
            break
    yield from records


def _refusing_utf8(path: str, spans: Iterable[Span]) -> Iterator[Span]:
    """Nearly any bytes decode as Windows-1252, so nothing else would stop UTF-8 from being garbled."""
    for span in spans:
        if not (span.error or span.text.isascii() or decode(span.text.encode("cp1252"), "utf-8")[1]):
            raise InputError(
                f"{path}, line {span.line}: this line is UTF-8, but the file passes for Windows-1252. Set "
                "encoding in input_options. With utf-8, any line that is not becomes an error row."
            )
        yield span


def _scan(path: str, records: Iterable[TextRecord], dialect: Dialect, rows_per_shard: int) -> Scan[Columns]:
    """Cuts the records into splits, and learns the columns of a JSON file.

    ``offset`` and ``size`` count bytes after decompression.
    """
    splits: list[dict[str, Any]] = []
    shapes: dict[str, Shape] = {}
    first, weight, rows, body_fields = None, 0, 0, set[str]()
    for rows, record in enumerate(records, 1):
        first = first or record
        if dialect.format in ("json", "jsonl") and record.fields is not None:
            _learn(record.fields, shapes, dialect)
            if dialect.openai_batch and isinstance(body := record.fields.get("body"), dict):
                body_fields.update(name for name, value in body.items() if value)
                body_fields.update(["inputs"] if isinstance(body.get("input"), list) else [])
            if len(shapes) > limits.MAX_COLUMNS:
                raise limits.too_many_columns(f"{path}, line {record.line}")
            if not shapes and rows > limits.MAX_LEADING_EMPTY_RECORDS:
                raise limits.no_columns(path)
        own = record.size + record.values * _BYTES_PER_JSON_VALUE + len(shapes) * _BYTES_PER_EMPTY_CELL
        if not splits or splits[-1]["rows"] == rows_per_shard or weight + own > limits.SLICE_BYTES:
            splits.append({"first_row": rows - 1, "rows": 0, "offset": record.offset, "line": record.line})
            weight = 0
        weight += own
        last = splits[-1]
        last["rows"], last["size"] = last["rows"] + 1, record.offset + record.size - last["offset"]
    if first and first.fields and rows == 1 and all(map(_is_a_pandas_column, first.fields.values())):
        raise InputError(
            f"{path}, line {first.line}: the file holds columns, and not a record for each row. "
            'In pandas, write it with to_json(orient="records", lines=True).'
        )
    dialect.columns = dialect.columns or list(shapes)
    schema = pa.schema(field_of(name, shapes.get(name, "text")) for name in dialect.columns)
    unreadable = f"{path}, line {first.line}: {first.error}" if first and first.error else None
    return Scan(dialect.stored(), splits, Columns(schema, bool(shapes), unreadable), frozenset(body_fields))


def _learn(fields: dict[str, Any], shapes: dict[str, Shape], dialect: Dialect) -> None:
    if not dialect.openai_batch and "custom_id" in fields and isinstance(fields.get("body"), dict):
        dialect.openai_batch = True
        shapes.update({name: shapes.get(name) for name in fields}, body="text")
    for name, value in fields.items():
        shapes[name] = widen(shapes.get(name), value)


def _is_a_pandas_column(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(key.isdigit() for key in value)


def _spans(path: str, chunks: Iterable[bytes], dialect: Dialect, *start: int) -> Iterator[Span]:
    """``start`` is the offset and the line of a split. Without it, the chunks are the whole file."""
    if dialect.format != "json":
        return read_lines(path, chunks, dialect.encoding, *start)
    splitter = ValueSplitter(path, chunks, dialect.encoding, *start)
    return splitter.values() if start else splitter.whole_file()


def _records(path: str, spans: Iterator[Span], dialect: Dialect) -> Iterator[TextRecord]:
    if dialect.format == "csv":
        return csv_records(path, spans, dialect) if dialect.columns else iter(())
    if dialect.format == "text":
        return (_line_record(span, dialect.columns[0]) for span in spans if span.text.strip(BLANK))
    return filter(None, map(json_record, spans))


def _line_record(span: Span, column: str) -> TextRecord:
    fields = None if span.error else {column: span.text.rstrip("\r\n")}
    return TextRecord(span.offset, span.size, span.line, fields, span.error)


def read_text(path: str, dialect: Dialect, split: Mapping[str, Any], storage: Store) -> list[TextRecord]:
    start, size = split.get("offset", 0), split["size"]

    def pieces() -> Iterator[Piece]:
        offset = 0
        for chunk in read_chunks(path, storage, dialect.compression, dialect.encoding):
            yield Piece(offset, chunk)
            offset += len(chunk)

    if dialect.compression is None and dialect.encoding in SPLIT_AS_BYTES:
        with storage.open(path) as file:
            file.seek(start)
            chunks = [file.read(size)]
    else:
        chunks = read_range((path, storage.stat(path), dialect.encoding), start, size, pieces())
    return list(_records(path, _spans(path, chunks, dialect, start, split.get("line", 1)), dialect))
