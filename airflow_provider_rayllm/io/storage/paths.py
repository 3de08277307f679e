"""Paths that are either local or ``scheme://bucket/key``."""

import os
import re

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage import STORES

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_ALIASES = {"s3a": "s3", "s3n": "s3", "gcs": "gs", "abfs": "abfss", "wasb": "abfss", "wasbs": "abfss"}


def scheme_of(path: str) -> str:
    """Empty for a local path."""
    return match[1] if (match := _SCHEME.match(path)) else ""


def is_remote(path: str) -> bool:
    return bool(scheme_of(path))


def normalize(path: str) -> str:
    """An absolute local path or ``scheme://bucket/key``, with no slash at the end."""
    if not (scheme := scheme_of(path).lower()):
        return os.path.abspath(os.path.expanduser(path))
    scheme, rest = _ALIASES.get(scheme, scheme), path.partition("://")[2]
    if scheme == "file":
        return os.path.abspath(re.sub("^localhost/", "/", rest))
    if scheme in STORES and rest.strip("/"):
        return f"{scheme}://{rest.strip('/')}"
    schemes = ", ".join(f"{known}://" for known in STORES if known)
    raise ConfigError(f"Cannot use {path!r}. Give a local path, or a bucket and key after one of {schemes}.")


def path_of(location: str) -> str:
    """For a location in a table's metadata. Spark writes a local one as ``file:/path``."""
    return normalize(re.sub("^file:(//localhost)?/+", "/", location))


def split_bucket(path: str) -> tuple[str, str]:
    """``scheme://bucket``, and the key."""
    scheme, _, rest = path.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key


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
