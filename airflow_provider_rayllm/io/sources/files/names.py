"""What a file's name says about it."""

import re

from airflow_provider_rayllm.io.storage.paths import name_of

_FORMATS = {
    "parquet": "parquet",
    "parq": "parquet",
    "pq": "parquet",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "jsonlines": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "arrow": "arrow",
    "feather": "arrow",
}
MAY_BE_PROMPTS = 'If each line is one prompt, set input_options={"format": "text"}.'
_COMPRESSIONS = ("gz", "gzip", "zst", "zstd")
_NEVER_DATA = ("readme", "license", "licence", "notice", "makefile")
_UNFINISHED = ("tmp", "crc", "part", "partial", "inprogress", "_copying_")
# Spark's part-00000.c000, and what Redshift makes of the prefix export.csv: export.csv0000_part_00.
_NUMBERED = re.compile(r"(?:c|(csv|tsv|jsonl?|txt|parquet))_?\d{3,}(?:_part_\d+)?")
# What Hugging Face's map() leaves beside the dataset that it was called on.
_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")


def _extension(path: str) -> str:
    """Empty for names such as ``000000_0`` and ``part.0001``, which warehouses write."""
    _, *parts = name_of(path).lower().split(".")
    if parts and parts[-1] in _COMPRESSIONS:
        parts.pop()
    if parts and (numbered := _NUMBERED.fullmatch(parts[-1])):
        return numbered[1] or ""
    return parts[-1] if parts and not parts[-1][:1].isdigit() else ""


def format_by_name(path: str) -> str | None:
    return _FORMATS.get(_extension(path))


def is_hidden(name: str) -> bool:
    return (
        name.startswith((".", "~$"))
        or (name.startswith("_") and "=" not in name)
        or name.endswith("$folder$")
    )


def is_never_data(path: str) -> bool:
    is_a_note = name_of(path).lower().partition(".")[0] in _NEVER_DATA and not format_by_name(path)
    return is_a_note or is_unfinished(path) or bool(_CACHE.fullmatch(name_of(path)))


def is_unfinished(path: str) -> bool:
    return _extension(path) in _UNFINISHED


def is_data(path: str) -> bool:
    """Also true of data in a form that we refuse, since skipping it would lose rows without a word."""
    *_, inner, _ = ["", *name_of(path).lower().split(".")]
    extension = _extension(path)
    return (
        not extension
        or extension in _FORMATS
        or (inner in _FORMATS and extension in ("bz2", "xz", "lz4", "zip"))
    )


def is_text(path: str) -> bool:
    return _extension(path) == "txt"


def may_be_data(path: str, format_is_set: bool) -> bool:
    """For a folder in which no file is surely data."""
    return format_is_set or is_text(path)


def may_lack_a_header(path: str) -> bool:
    return format_by_name(path) in (None, "csv", "tsv")


def stands_for_no_rows(path: str) -> bool:
    """Of a file without a byte. We and Spark write one for an empty day."""
    return name_of(path).startswith("part-") and format_by_name(path) in ("jsonl", "json", "csv")
