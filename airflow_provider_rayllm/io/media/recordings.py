"""Turns what a row holds into sound. A long recording is never in memory as a whole."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib import util
from typing import Any, TypeVar

import numpy as np

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.media.cells import CellOpener
from airflow_provider_rayllm.io.media.expected import Expected
from airflow_provider_rayllm.io.media.names import called, is_an_address, loading, source_in
from airflow_provider_rayllm.io.media.sizes import SizeLimit
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.pool import Timeouts
from airflow_provider_rayllm.spec.prompts import AudioConfig
from airflow_provider_rayllm.waiting import bounded_storage_wait

Piece = TypeVar("Piece")

_DECODERS = 4


class RecordingLoader:
    def __init__(
        self, config: AudioConfig, storage: Store, default_folders: list[str], timeouts: Timeouts
    ) -> None:
        if util.find_spec("av") is None:
            raise ConfigError(
                "task='transcribe' needs PyAV. Install airflow-provider-rayllm[audio] on each machine."
            )
        limit = SizeLimit("max_audio_bytes", config.max_audio_bytes)
        self._cells = CellOpener(config, limit, storage, default_folders)
        self._longest_wait = timeouts.stall + timeouts.storage
        self._decoders = ThreadPoolExecutor(_DECODERS, "sound-decoder")

    async def pieces(
        self,
        cell: Any,
        rate: int,
        split: Callable[[Iterator[np.ndarray]], Iterator[Piece]],
        expected: Expected | None = None,
    ) -> AsyncIterator[Piece]:
        """What ``split`` makes of the samples, on a thread. Each piece is decoded when it is asked for."""
        from airflow_provider_rayllm.io.media.sound import samples_of

        loop = asyncio.get_running_loop()
        with loading("recording", cell):
            # A download has limits of its own, which grow with what arrives.
            async with (
                nullcontext() if is_an_address(source_in(cell)) else bounded_storage_wait(self._longest_wait)
            ):
                file = await self._cells.open(cell, expected)
            # Its last holder closes it, since a thread may still be decoding when this is cancelled.
            pieces = split(samples_of(file, rate))
            while True:
                async with bounded_storage_wait(self._longest_wait):
                    piece = await loop.run_in_executor(self._decoders, next, pieces, None)
                    if piece is None:
                        await self._cells.check_again(cell, file, expected)
                        return
                yield piece

    async def describe(self, cell: Any) -> str:
        from airflow_provider_rayllm.io.media.sound import description_of

        with loading("recording", cell):
            found = await asyncio.to_thread(description_of, await self._cells.open(cell))
        return f"<{called('recording', cell)}: {found}>"

    async def close(self) -> None:
        self._decoders.shutdown(wait=False, cancel_futures=True)
        await self._cells.close()
