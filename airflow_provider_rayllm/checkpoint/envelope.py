"""The frame around every checkpoint file: one JSON line with a format version and a checksum."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.store import Store

FORMAT_VERSION = 1
GATED_FORMAT = 2
"""Of a state whose files are held back. Release 7d99990 would pay for them again, and publish them.

Also of a plan that makes many rows of one, whose files it would take for rows of the input.
"""


def seal(body: bytes, version: int | None = None) -> bytes:
    version = version or FORMAT_VERSION
    header = {"rayllm_format": version, "sha256": _checksum(version, body)}
    return json.dumps(header).encode() + b"\n" + body


def unseal(data: bytes, path: str) -> bytes | None:
    """The body, or ``None`` if the file is damaged or not ours."""
    first_line, _, body = data.partition(b"\n")
    try:
        header = json.loads(first_line)
        version = header["rayllm_format"]
        if header["sha256"] != _checksum(version, body):
            return None
    except (ValueError, KeyError, TypeError):
        return None
    if version > (newest := max(FORMAT_VERSION, GATED_FORMAT)):
        raise ConfigError(
            f"{path} has checkpoint format {version}, and this release reads up to {newest}. "
            "Upgrade airflow-provider-rayllm.",
            code="newer_format",
        )
    return body


def _checksum(version: int, body: bytes) -> str:
    # It covers the version too, so that damage is never mistaken for a newer format.
    checksum = hashlib.sha256(f"{version}\n".encode())
    checksum.update(body)
    return checksum.hexdigest()


def digest(*parts: Any) -> str:
    """A short, stable name for JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Document(BaseModel):
    """A checkpoint file whose body is JSON."""

    def sealed(self) -> bytes:
        return seal(self.model_dump_json().encode())

    @classmethod
    def unsealed(cls, data: bytes, path: str) -> Self | None:
        body = unseal(data, path)
        return None if body is None else cls.model_validate_json(body)

    @classmethod
    def load(cls, storage: Store, path: str) -> Self | None:
        """``None`` if the file is missing or damaged."""
        found = storage.read(path)
        return None if found is None else cls.unsealed(found[0], path)
