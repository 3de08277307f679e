"""The text of each row's recording."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.protocol import (
    PIECE_SECONDS,
    SAMPLE_RATE,
    Completion,
    EngineNeeds,
    Request,
)
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.media.names import called
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.contract import Ask, Host, Row, Task
from airflow_provider_rayllm.tasks.transcript import GREEDY, Transcript, audible_pieces

_OF_A_PROMPT = ("template", "prompt_config", "input_is_json", "truncate_prompts", "lora_config")
_OPEN_RECORDINGS = 8
# Each takes 2 MB.
_MOST_PIECES = 512
_MULTILINGUAL_VOCABULARY = 51865


class Transcribe(Task):
    builds_its_prompts = hears = True

    def __init__(self, settings: Step) -> None:
        super().__init__(settings)
        self.refuse_sampling()
        self.require_own_engine("call the server's /audio/transcriptions route from a task of your own")
        if given := [name for name in _OF_A_PROMPT if getattr(settings, name)]:
            names = " and ".join(given).replace("prompt_config", "prompt_config or system_prompt")
            raise ConfigError(
                f"task='transcribe' sends only the sound. Remove {names}. To ask about the text, add a "
                "column with task='generate' and a language model to output_columns."
            )
        self._waiting = 0

    def settings_from(self, model: ModelConfig) -> dict[str, Any]:
        if not model.is_whisper:
            raise ConfigError(
                f"task='transcribe' needs a Whisper model, and {model.name} is none. Set model to one such "
                "as openai/whisper-large-v3-turbo."
            )
        features = model.file("preprocessor_config.json")
        for name, usual in (("chunk_length", PIECE_SECONDS), ("sampling_rate", SAMPLE_RATE)):
            if features.get(name, usual) != usual:
                raise ConfigError(f"{model.name} has another {name} than {usual}. Use a usual Whisper model.")
        is_english = model.values.get("vocab_size", _MULTILINGUAL_VOCABULARY) < _MULTILINGUAL_VOCABULARY
        tokens = ["en"] if is_english else model.file("generation_config.json").get("lang_to_id", ())
        codes, language = sorted(token.strip("<|>") for token in tokens), self.settings.language
        if language and codes and language not in codes:
            raise ConfigError(f"{model.name} has no language {language!r}. Give one of {', '.join(codes)}.")
        return {"language": "en"} if is_english else {}

    def needs(self, row_fields: Collection[str]) -> EngineNeeds:
        return EngineNeeds(speech=True)

    def request(self, row: Row) -> Request:
        """Only the warm-up's. `run` makes those of a row."""
        return Request(GREEDY, sound=np.zeros(SAMPLE_RATE, np.float32), language=self.settings.language)

    async def serve(self, host: Host) -> None:
        self._host, self._open = host, asyncio.Semaphore(_OPEN_RECORDINGS)
        self._room = asyncio.Semaphore(_MOST_PIECES)

    @property
    def backlog(self) -> float:
        """Nobody knows how long a waiting recording is, so further ones stay free for other engines."""
        return float("inf") if self._waiting else 0

    async def run(self, row: Row, llm: Ask) -> Completion:
        assert self._host.recordings
        cell = row.cells.get(self.settings.input_column)
        transcript = Transcript(called("recording", cell), self.settings.language, llm)
        try:
            async with asyncio.TaskGroup() as hearing, self._turn():
                async for piece in self._host.recordings.pieces(
                    cell, SAMPLE_RATE, audible_pieces, row.expected
                ):
                    await self._room.acquire()
                    task = hearing.create_task(transcript.add(piece))
                    task.add_done_callback(lambda _: self._room.release())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return await transcript.finish()

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        self._waiting += 1
        async with self._open:
            self._waiting -= 1
            self._host.changed.set()
            yield

    def columns(self, row_fields: Collection[str]) -> dict[str, pa.DataType]:
        return dict.fromkeys([self.name, f"{self.name}_language"], pa.string())

    def cells(self, result: Completion, sampling: SamplingParams | None, schema: pa.Schema) -> dict[str, Any]:
        name, (choice,) = self.name, result.choices
        return {
            name: choice.text,
            f"{name}_finish_reason": choice.finish_reason,
            f"{name}_language": result.heard and result.heard.language,
        } | ({f"{name}_error": choice.problem} if choice.problem else {})
