"""Opens the file that a cell holds or names. Rows are untrusted."""

import asyncio
import base64
import io
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any
from urllib.parse import unquote_to_bytes

from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.media.expected import Expected
from airflow_provider_rayllm.io.media.files import FolderReader
from airflow_provider_rayllm.io.media.names import is_an_address, source_in
from airflow_provider_rayllm.io.media.sizes import SizeLimit
from airflow_provider_rayllm.io.media.web import Downloader
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.prompts import MediaConfig

FILES_AT_ONCE = 32


class CellOpener:
    def __init__(
        self, config: MediaConfig, limit: SizeLimit, storage: Store, default_folders: list[str]
    ) -> None:
        self._config, self._limit = config, limit
        folders = default_folders if config.allowed_folders is None else config.allowed_folders
        self._files = FolderReader(folders, storage)
        self._web: Downloader | None = None
        self._readers = ThreadPoolExecutor(FILES_AT_ONCE, "media-reader")

    async def open(self, cell: Any, expected: Expected | None = None) -> IO[bytes]:
        source, loop = source_in(cell), asyncio.get_running_loop()
        if isinstance(source, bytes | bytearray | memoryview):
            return self._in_memory(bytes(source))
        if not isinstance(source, str) or not source.strip():
            raise RowError(f"expected a path, an address or bytes, but the row holds {source!r:.50}")
        source = source.strip()
        if source[:5].lower() == "data:":
            return self._in_memory(await loop.run_in_executor(self._readers, _from_data_uri, source))
        if is_an_address(source):
            self._web = self._web or Downloader(self._config.allowed_private_hosts)
            file, version = await self._web.get(source, self._limit)
            if expected:
                expected.note(source, version)
            return file
        return await loop.run_in_executor(self._readers, self._files.open, source, self._limit, expected)

    async def check_again(self, cell: Any, file: IO[bytes], expected: Expected | None) -> None:
        """Once ``file`` is read. Only a large one in a folder can have changed since it was opened."""
        if expected and not (isinstance(file, io.BytesIO) or is_an_address(name := source_in(cell))):
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(self._readers, self._files.check_again, name.strip(), expected)

    def _in_memory(self, data: bytes) -> IO[bytes]:
        self._limit.check(len(data))
        return io.BytesIO(data)

    async def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        if self._web:
            await self._web.close()


def _from_data_uri(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    try:
        data = unquote_to_bytes(payload)
        return base64.b64decode(data + b"==") if header.lower().endswith(";base64") else data
    except ValueError:
        raise RowError("its data URI is not valid base64") from None
