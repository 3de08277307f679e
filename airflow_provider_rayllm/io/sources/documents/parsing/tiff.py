"""The pages of a TIFF, which have no text."""

import io
from collections.abc import Iterator

from PIL import Image, ImageOps

from airflow_provider_rayllm.io.media.pictures import pictures_in, to_rgb
from airflow_provider_rayllm.io.sources.documents import limits
from airflow_provider_rayllm.io.sources.documents.parsing.page import LONGEST_SIDE, Page, as_jpeg


def tiff_pages(data: bytes) -> Iterator[Page]:
    Image.MAX_IMAGE_PIXELS = None  # Pillow's own check would take such a page for damage
    tiff = Image.open(io.BytesIO(data), formats=["TIFF"])
    for number, picture in enumerate(pictures_in(tiff), 1):  # before the slow part
        if number > limits.PAGES:
            raise limits.exceeded(f"has more than {limits.PAGES:,} pages")
        if picture.width * picture.height > limits.PIXELS:
            raise limits.exceeded(f"has a page of more than {limits.PIXELS:,} pixels")
    for picture in pictures_in(tiff):
        across, down = map(float, picture.info.get("dpi", (1, 1)))
        image = to_rgb(ImageOps.exif_transpose(picture))
        if 1.5 * down < across < 3 * down:  # a fax, whose pixels are twice as high as wide
            image = image.resize((image.width, round(image.height * across / down)))
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        yield Page("", as_jpeg(image))
