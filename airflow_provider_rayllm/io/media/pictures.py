"""The pictures in an opened image file, as a model should see them."""

from collections.abc import Iterator

from PIL import Image, ImageSequence

_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101


def pictures_in(tiff: Image.Image) -> Iterator[Image.Image]:
    """Without the previews and masks that follow one. Each is valid until the next."""
    for number, frame in enumerate(ImageSequence.Iterator(tiff)):
        if not (number and frame.getexif().get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK):
            yield frame


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # a plain conversion clips these to white
        image = image.convert("I").point(lambda value: value / 256)
    if not image.has_transparency_data:
        return image.convert("RGB")
    # On white, as vLLM does. Dropping the alpha channel often leaves black on black.
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
