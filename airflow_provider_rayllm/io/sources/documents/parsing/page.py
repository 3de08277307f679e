"""What a parser yields."""

import io
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from PIL import Image

LONGEST_SIDE = 2000
"""Of a page's image, in pixels."""


class Page(NamedTuple):
    text: str
    image: bytes | None = None


class Omission(NamedTuple):
    """A part of a document that may hold text, and is not read."""

    what: str


def as_jpeg(image: "Image.Image") -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
