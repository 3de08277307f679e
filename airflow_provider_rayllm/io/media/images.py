"""Turns what a row holds into images. Rows are untrusted."""

import asyncio
import io
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from PIL import Image, ImageOps, UnidentifiedImageError

from airflow_provider_rayllm.errors import RowError, describe
from airflow_provider_rayllm.io.media.cells import FILES_AT_ONCE, CellOpener
from airflow_provider_rayllm.io.media.expected import Expected
from airflow_provider_rayllm.io.media.names import loading
from airflow_provider_rayllm.io.media.pictures import pictures_in, to_rgb
from airflow_provider_rayllm.io.media.sizes import SizeLimit
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.prompts import MultimodalConfig

# Memory holds at most this many images at their full size.
_DECODERS = 4
# No row starts to load while the images that wait for the engine have this many pixels, 2 GB's worth.
_WAITING_PIXELS = 500_000_000
# Pillow knows many more. Some of those start other programs, and few are well tested against bad input.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


class _Loaded(list[Image.Image]):
    """Unlike a plain list, it can be referred to weakly."""


class ImageLoader:
    def __init__(self, config: MultimodalConfig, storage: Storage, default_folders: list[str]) -> None:
        self._config = config
        limit = SizeLimit("max_image_bytes", config.max_image_bytes)
        self._cells = CellOpener(config, limit, storage, default_folders)
        self._room = asyncio.Semaphore(FILES_AT_ONCE)
        self._rows = asyncio.Semaphore(FILES_AT_ONCE)
        self._handed_out = weakref.WeakValueDictionary[int, _Loaded]()
        self._decoders = ThreadPoolExecutor(_DECODERS, "image-decoder")
        Image.init()
        self._formats = [name for name in _FORMATS if name in Image.OPEN]

    async def load(self, sources: list[Any], expected: Expected | None = None) -> list[Image.Image]:
        """RGB images, upright and no larger than ``image_size``. Clear or drop the list to make room."""
        if len(sources) > (limit := self._config.max_images_per_row):
            raise RowError(f"The row has {len(sources)} images, and max_images_per_row is {limit}.")
        async with self._rows:
            while self._waiting_pixels() > _WAITING_PIXELS:
                await asyncio.sleep(0.02)
            loaded = _Loaded(await self._load_all(sources, expected))
        self._handed_out[id(loaded)] = loaded
        return loaded

    def _waiting_pixels(self) -> int:
        return sum(image.width * image.height for row in self._handed_out.values() for image in row)

    async def _load_all(self, sources: list[Any], expected: Expected | None) -> list[Image.Image]:
        loads = [asyncio.ensure_future(self._load_one(source, expected)) for source in sources]
        try:
            return [await load for load in loads]
        finally:
            for load in loads:
                load.cancel()
            await asyncio.gather(*loads, return_exceptions=True)

    async def close(self) -> None:
        self._decoders.shutdown(wait=False, cancel_futures=True)
        await self._cells.close()

    async def _load_one(self, source: Any, expected: Expected | None) -> Image.Image:
        async with self._room:
            with loading("image", source):
                file = await self._cells.open(source, expected)
                image = await asyncio.get_running_loop().run_in_executor(self._decoders, self._decode, file)
                await self._cells.check_again(source, file, expected)
                return image

    def _decode(self, file: IO[bytes]) -> Image.Image:
        with file:
            data = file.read()
        size, limit = self._config.image_size, self._config.max_image_pixels
        try:
            image: Image.Image = Image.open(io.BytesIO(data), formats=self._formats)
            if image.width * image.height > limit:
                raise RowError(f"{image.width} x {image.height} is above max_image_pixels ({limit})")
            if _has_several_pictures(image):
                raise RowError(
                    "it has several pages or frames, and the model would see only the first. Save each as an "
                    "image of its own and list them in the cell, or read a TIFF with the input format 'pages'"
                )
            if size:
                image.draft("RGB", (2 * max(size),) * 2)  # a JPEG decodes far faster at a smaller scale
            ImageOps.exif_transpose(image, in_place=True)
            image = to_rgb(image)
            if size:
                image.thumbnail(size)
            return image
        except RowError:
            raise
        except UnidentifiedImageError:
            raise RowError(f"it is none of {', '.join(self._formats)}") from None
        except Exception as error:  # Pillow's decoders raise many kinds
            raise RowError(f"it is damaged ({describe(error)})") from None


def _has_several_pictures(image: Image.Image) -> bool:
    """A camera's JPEG, which Pillow calls MPO, and a TIFF may also hold previews and masks of one picture."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    has_more = any(itertools.islice(pictures_in(image), 1, None))
    image.seek(0)
    return has_more
