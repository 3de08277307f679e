"""Paths that are either local or ``s3://``."""

from __future__ import annotations

import os
import re

from airflow_provider_rayllm.errors import ConfigError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def is_s3(path: str) -> bool:
    return path.startswith("s3://")


def normalize(path: str) -> str:
    """An absolute local path or ``s3://bucket/key``, with no slash at the end."""
    scheme = _SCHEME.match(path)
    if scheme is None:
        return os.path.abspath(os.path.expanduser(path))
    rest = path[scheme.end() :]
    if scheme[1].lower() == "file":
        return os.path.abspath(rest)
    if scheme[1].lower() in ("s3", "s3a", "s3n") and rest.strip("/"):
        return f"s3://{rest.strip('/')}"
    raise ConfigError(f"Cannot use {path!r}. Give a local path or s3://bucket/key.")


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *(name for name in names if name)]) or "/"


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def parent_of(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def relative_to(path: str, folder: str) -> str:
    return path[len(folder) :].lstrip("/")
