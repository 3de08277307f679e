"""Tells which content the names of files stand for now, under the guards of loading them."""

import asyncio

from airflow_provider_rayllm.io.media.files import FolderReader
from airflow_provider_rayllm.io.media.names import is_an_address
from airflow_provider_rayllm.io.media.web import Downloader
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.prompts import MediaConfig

_REQUESTS_AT_ONCE = 32


def versions_of(
    names: set[str], config: MediaConfig, storage: Store, default_folders: list[str]
) -> dict[str, str | None]:
    """``None`` where there is no telling. It blocks, so call it in a thread without an event loop."""
    addresses = set(filter(is_an_address, names))
    files = list(names - addresses)
    folders = default_folders if config.allowed_folders is None else config.allowed_folders
    reader = FolderReader(folders, storage)
    versions = dict(zip(files, map_calls(reader.version, files), strict=True))
    return versions | (asyncio.run(_on_the_web(addresses, config)) if addresses else {})


async def _on_the_web(addresses: set[str], config: MediaConfig) -> dict[str, str | None]:
    web, waiting = Downloader(config.allowed_private_hosts), iter(addresses)
    versions: dict[str, str | None] = {}

    async def ask() -> None:
        for address in waiting:
            versions[address] = await web.version(address)

    try:
        await asyncio.gather(*(ask() for _ in range(_REQUESTS_AT_ONCE)))
    finally:
        await web.close()
    return versions
