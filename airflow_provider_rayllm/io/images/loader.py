"""Turns what a row holds into images. Rows are untrusted."""

import asyncio
import base64
import io
import itertools
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote_to_bytes

from PIL import Image, ImageOps, UnidentifiedImageError

from airflow_provider_rayllm.errors import RowError, describe
from airflow_provider_rayllm.io.images.files import FolderReader
from airflow_provider_rayllm.io.images.web import Downloader, check_size
from airflow_provider_rayllm.io.pictures import pictures_in, to_rgb
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.prompts import MultimodalConfig

# Memory holds at most this many files, and this many images at their full size.
_FILES_AT_ONCE = 32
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
        folders = default_folders if config.allowed_folders is None else config.allowed_folders
        self._files = FolderReader(folders, storage, config.max_image_bytes)
        self._web: Downloader | None = None
        self._room = asyncio.Semaphore(_FILES_AT_ONCE)
        self._rows = asyncio.Semaphore(_FILES_AT_ONCE)
        self._handed_out = weakref.WeakValueDictionary[int, _Loaded]()
        self._readers = ThreadPoolExecutor(_FILES_AT_ONCE, "image-reader")
        self._decoders = ThreadPoolExecutor(_DECODERS, "image-decoder")
        Image.init()
        self._formats = [name for name in _FORMATS if name in Image.OPEN]

    async def load(self, sources: list[Any]) -> list[Image.Image]:
        """RGB images, upright and no larger than ``image_size``. Clear or drop the list to make room."""
        if len(sources) > (limit := self._config.max_images_per_row):
            raise RowError(f"The row has {len(sources)} images, and max_images_per_row is {limit}.")
        async with self._rows:
            while self._waiting_pixels() > _WAITING_PIXELS:
                await asyncio.sleep(0.02)
            loaded = _Loaded(await self._load_all(sources))
        self._handed_out[id(loaded)] = loaded
        return loaded

    def _waiting_pixels(self) -> int:
        return sum(image.width * image.height for row in self._handed_out.values() for image in row)

    async def _load_all(self, sources: list[Any]) -> list[Image.Image]:
        loads = [asyncio.ensure_future(self._load_one(source)) for source in sources]
        try:
            return [await load for load in loads]
        finally:
            for load in loads:
                load.cancel()
            await asyncio.gather(*loads, return_exceptions=True)

    async def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._decoders.shutdown(wait=False, cancel_futures=True)
        if self._web:
            await self._web.close()

    async def _load_one(self, source: Any) -> Image.Image:
        if isinstance(source, Mapping):  # how Hugging Face datasets store an image
            source = source.get("bytes") or source.get("path")
        async with self._room:
            try:
                data = await self._read(source)
                return await asyncio.get_running_loop().run_in_executor(self._decoders, self._decode, data)
            except RowError as error:
                is_a_name = isinstance(source, str) and source[:5].lower() != "data:"
                name = f" {source.partition('?')[0][:200]!r}" if is_a_name else ""
                raise RowError(f"Cannot load the image{name}: {error}.") from None

    async def _read(self, source: Any) -> bytes:
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if not isinstance(source, str) or not source.strip():
            raise RowError(f"expected a path, an address or bytes, but the row holds {source!r:.50}")
        source, loop = source.strip(), asyncio.get_running_loop()
        scheme = source[:6].partition(":")[0].lower() if ":" in source[:6] else ""
        if scheme == "data":
            return await loop.run_in_executor(self._decoders, _from_data_uri, source)
        if scheme in ("http", "https"):
            config = self._config
            self._web = self._web or Downloader(config.allowed_private_hosts, config.max_image_bytes)
            return await self._web.get(source)
        return await loop.run_in_executor(self._readers, self._files.read, source)

    def _decode(self, data: bytes) -> Image.Image:
        check_size(len(data), self._config.max_image_bytes)
        size, limit = self._config.image_size, self._config.max_image_pixels
        try:
            image: Image.Image = Image.open(io.BytesIO(data), formats=self._formats)
            if image.width * image.height > limit:
                raise RowError(f"{image.width} x {image.height} is above max_image_pixels ({limit})")
            if _has_several_pictures(image):
                raise RowError(
                    "it has several pages or frames, and the model would see only the first. Save each as an "
                    "image of its own, and list them in the cell"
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


def _from_data_uri(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    try:
        data = unquote_to_bytes(payload)
        return base64.b64decode(data + b"==") if header.lower().endswith(";base64") else data
    except ValueError:
        raise RowError("its data URI is not valid base64") from None
