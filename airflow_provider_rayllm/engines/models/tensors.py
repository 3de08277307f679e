"""The table of contents of a safetensors file, read without torch."""

import json
import os
from dataclasses import dataclass

_MAX_HEADER_BYTES = 100 * 2**20


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int
    """Offsets from the start of the file."""


def read_tensors(path: str) -> dict[str, Tensor]:
    """Raise `ValueError` for a file that is damaged or cut short."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length if length <= _MAX_HEADER_BYTES else 0))
            tensors = {
                name: Tensor(
                    entry["dtype"], tuple(entry["shape"]), *(8 + length + at for at in entry["data_offsets"])
                )
                for name, entry in header.items()
                if name != "__metadata__"
            }
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{os.path.basename(path)} is not a safetensors file") from None
    if any(tensor.end > os.path.getsize(path) for tensor in tensors.values()):
        raise ValueError(f"{os.path.basename(path)} is cut short")
    return tensors
