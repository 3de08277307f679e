"""Tells a file's format from its content, and from its name where the content leaves a doubt."""

import codecs
import json
from collections.abc import Sequence

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.csv_dialect import detect_csv
from airflow_provider_rayllm.io.sources.files.encoding import decode
from airflow_provider_rayllm.io.sources.files.names import format_by_name
from airflow_provider_rayllm.io.sources.files.scan import Dialect
from airflow_provider_rayllm.spec.inputs import InputOptions

_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x04\x22\x4d\x18": "compressed with LZ4",
    b"\x1f\x8b": "compressed twice",
    b"\x28\xb5\x2f\xfd": "compressed twice",
    b"ARROW1": "an Arrow file",
    b"Obj\x01": "an Avro file",
    b"%PDF-": "a PDF file",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"version https://git-lfs": "a Git LFS pointer, whose data is not fetched",
}


def is_parquet(path: str, head: bytes, options: InputOptions) -> bool:
    claimed = options.format or format_by_name(path)
    return claimed == "parquet" or (
        head.startswith(b"PAR1") and not head[4:5].decode("latin-1").isprintable()
    )


def refuse_other_formats(path: str, head: bytes) -> None:
    kind = next((kind for start, kind in _UNSUPPORTED.items() if head.startswith(start)), None)
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        kind = "a tar archive"
    if head.startswith(b"ORC") and b"\0" in head[:1000] and not head[3:4].isalnum():
        kind = "an ORC file"
    if kind:
        raise InputError(
            f"{path} is {kind}. Give Parquet, Arrow named .arrow, "
            "or JSON Lines, JSON or CSV (plain, gzip or zstd)."
        )


def detect_text(
    path: str, head: bytes, encoding: str, options: InputOptions, wanted: Sequence[str]
) -> Dialect:
    claimed = options.format or format_by_name(path)
    if claimed == "text":
        return Dialect(format="text", encoding=encoding, columns=options.columns or [*wanted, "text"][:1])
    if claimed is None and (options.columns or options.escape):
        claimed = "csv"
    data = head.removeprefix(codecs.BOM_UTF8)
    if options.format is None and data.startswith(b'{"') and _is_json(data.partition(b"\n")[0]):
        claimed = "jsonl"
    if claimed in ("json", "jsonl") or (claimed is None and data.lstrip()[:1] in (b"{", b"[")):
        return Dialect(format="jsonl" if _has_one_record_a_line(data, claimed) else "json", encoding=encoding)
    split = data.splitlines(keepends=True)
    if split and b"\0" in split[0]:
        raise InputError(
            f"{path}, line 1: this is not text in {encoding}. Give Parquet, JSON Lines, JSON or CSV, "
            "or set encoding in input_options."
        )
    if len(head) >= limits.HEAD_BYTES and len(split) > 1:
        split.pop()
    lines = [decode(line, encoding)[0] for line in split[:5000]]
    dialect = detect_csv(path, lines, options, wanted, tabs=claimed == "tsv")
    dialect.encoding = encoding
    return dialect


def _has_one_record_a_line(data: bytes, claimed: str | None) -> bool:
    first, second, *_ = [*(line.strip() for line in data[: 2**18].splitlines() if line.strip()), b"", b""]
    if first.startswith(b"["):
        is_a_list_of_records = first[1:].lstrip()[:1] in (b"", b"{")
        if claimed == "jsonl" and not is_a_list_of_records:
            return True
        return second[:1] in (b"{", b"[") and _is_json(first)
    if not first.startswith(b"{") or _is_json(first):
        return True
    if _is_json(first.removesuffix(b",")) or (not second and b"}{" in first):
        return False
    # The first record is broken, or else indented.
    return second.startswith(b"{") or (claimed == "jsonl" and not second.startswith(b'"'))


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line.decode("latin-1"))
    except (ValueError, RecursionError):
        return False
    return True
