"""The stages before the engine that each step has of its own: its tokenizer, adapters and media."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from airflow_provider_rayllm.engines.models.adapters import AdapterLoader
from airflow_provider_rayllm.engines.protocol import Completion, EngineSetup, Request, TokenIds
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.media.expected import Expected
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.runtime.inference.tokenizer_pool import TokenizerPool, open_pool
from airflow_provider_rayllm.spec.pool import Timeouts
from airflow_provider_rayllm.spec.prompts import AudioConfig, MultimodalConfig
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.contract import Ask, Row
from airflow_provider_rayllm.tasks.conversations import transcript
from airflow_provider_rayllm.tasks.tokenize import INPUT_IS_CUT, TOOLS_ARE_HIDDEN
from airflow_provider_rayllm.waiting import bounded_storage_wait

if TYPE_CHECKING:
    from airflow_provider_rayllm.io.media.images import ImageLoader
    from airflow_provider_rayllm.io.media.recordings import RecordingLoader


class StepStages:
    def __init__(
        self,
        setup: EngineSetup,
        step: Step,
        timeouts: Timeouts,
        media_folders: Sequence[str],
        warnings: set[str],
    ) -> None:
        self.task = task_of(step)
        self._setup, self._step, self._timeouts = setup, self.task.step_of_calls, timeouts
        self._media_folders, self._warnings, self._hides_tools = list(media_folders), warnings, False
        self.tokenizers: TokenizerPool | None = None
        self._images: ImageLoader | None = None
        self.recordings: RecordingLoader | None = None
        self._adapters = step.lora_config and AdapterLoader(
            step.lora_config, setup.settings, setup.access, setup.revision, setup.needs.max_lora_rank
        )

    @cached_property
    def _storage(self) -> Storage:
        return Storage(self._setup.access, self._timeouts.storage)

    async def open(self, tokenizes: bool) -> None:
        if tokenizes:
            self.tokenizers = await asyncio.to_thread(open_pool, self._setup, self._step)
            self._hides_tools = not await asyncio.to_thread(self.tokenizers.original.shows_tools)
        if isinstance(self._step.prompt_config, MultimodalConfig):
            self._image_loader()  # so that a wrong folder shows before the engine starts
        if isinstance(config := self._step.media_config, AudioConfig):
            from airflow_provider_rayllm.io.media.recordings import RecordingLoader

            self.recordings = RecordingLoader(config, self._storage, self._media_folders, self._timeouts)

    async def tokenize(
        self, requests: Sequence[Request], max_model_len: int | None
    ) -> list[Request | RowError]:
        results: list[Request | RowError] = list(requests)
        encoded = await self.tokenizers.encode(requests, max_model_len) if self.tokenizers else ()
        for index, ids in enumerate(encoded):
            if isinstance(ids, RowError):
                results[index] = ids
            else:
                requests[index].token_ids = ids
                if isinstance(ids, TokenIds) and ids.is_cut:
                    requests[index].is_cut = True
                    self._warnings.add(INPUT_IS_CUT.format(max_model_len))
        if self._hides_tools and any("tools" in (one.chat_template_kwargs or ()) for one in requests):
            self._warnings.add(TOOLS_ARE_HIDDEN)
        return results

    async def text_of(self, request: Request) -> str:
        """After the chat template, unless the engine applies that itself."""
        if request.token_ids and self.tokenizers:
            return await asyncio.to_thread(self.tokenizers.original.text_of, request, request.token_ids)
        return transcript(request.messages) if request.messages else request.text or ""

    async def fetch_what_it_names(self, request: Request, max_model_len: int | None) -> None:
        async with bounded_storage_wait(self._timeouts.stall + self._timeouts.storage):
            if self._adapters and request.adapter_name is not None:
                request.adapter = await self._adapters.load(request.adapter_name)
            if request.image_sources:
                request.images = await self._image_loader().load(request.image_sources, request.expected)
        if request.images and self.tokenizers and self.tokenizers.original.needs_image_sizes:
            (again,) = await self.tokenize([request], max_model_len)
            if isinstance(again, RowError):
                raise again

    async def run(self, row: Row, llm: Ask) -> Completion:
        """Nobody knows when a row function reads its row's file, so that is checked before and after."""
        if not (self.task.settings.row_function and row.expected):
            return await self.task.run(row, llm)
        await self._require_the_file(row.expected)
        result = await self.task.run(row, llm)
        await self._require_the_file(row.expected)
        return result

    async def _require_the_file(self, expected: Expected) -> None:
        if expected.listed:
            async with bounded_storage_wait(self._timeouts.stall + self._timeouts.storage):
                await asyncio.to_thread(expected.listed.require_in_place, self._storage)

    def _image_loader(self) -> ImageLoader:
        """A conversation may hold images under any config. Those have the default guards."""
        if self._images is None:
            from airflow_provider_rayllm.io.media.images import ImageLoader

            config = self._step.prompt_config
            self._images = ImageLoader(
                config if isinstance(config, MultimodalConfig) else MultimodalConfig(),
                self._storage,
                self._media_folders,
            )
        return self._images

    async def close(self) -> None:
        if self.tokenizers:
            self.tokenizers.close()
        if self._images:
            await self._images.close()
        if self.recordings:
            await self.recordings.close()
