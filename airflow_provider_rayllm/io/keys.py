"""A name for a row's content. Stored checkpoints depend on it."""

import hashlib
import json
from typing import Any

_ENCODER = json.JSONEncoder(default=str)


def content_key(cells: dict[str, Any]) -> bytes:
    return short_hash(_ENCODER.encode(_plain(cells)).encode())


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(
        value, dict
    ):  # which null fields a struct has depends on the other rows of its file or block
        return {str(name): _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return {"bytes": short_hash(value).hex()}
    return value.tolist() if hasattr(value, "tolist") else value


def short_hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
