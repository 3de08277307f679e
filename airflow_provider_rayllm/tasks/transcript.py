"""One recording's text, put together from what Whisper makes of its pieces."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from airflow_provider_rayllm.engines.protocol import SAMPLE_RATE, Choice, Completion, Heard, Request
from airflow_provider_rayllm.engines.vllm.pieces import pieces_of, split
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.keys import short_hash
from airflow_provider_rayllm.io.media.names import clock
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.tasks.contract import Ask

GREEDY = SamplingParams(temperature=0, max_tokens=None)
# Whisper writes words for silence, yet hears speech well below this, which is 60 dB under full scale.
_FAINT = 0.001
_STEP_OF_16_BITS = 2**-15
_SYLLABLE = SAMPLE_RATE // 10
# A piece has no speech if its text's mean logprob is below the first, and `Heard.no_speech` above the second.
# The first pair is OpenAI's rule, and the other takes the wild guesses that it leaves on steady noise.
_NO_SPEECH = ((-1.0, 0.6), (-2.0, 0.3))
# Noise has a language too, often Nynorsk or Welsh.
_CLEAR_LANGUAGE, _CLEAR_SPEECH = 0.5, 0.2
_MOST_UNCLEAR_PIECES = 10
_SHORTEST_TO_HALVE = 10 * SAMPLE_RATE
_WITHOUT_SPACES = ("ja", "yue", "zh")


@dataclass(frozen=True)
class Piece:
    start: int
    samples: np.ndarray
    key: bytes


def audible_pieces(stretches: Iterator[np.ndarray]) -> Iterator[Piece]:
    return _audible(pieces_of(stretches), 0)


def _audible(parts: Iterable[np.ndarray], start: int) -> Iterator[Piece]:
    for samples in parts:
        if np.ptp(samples) > 2 * _FAINT or _rises_and_falls(samples):
            yield Piece(start, samples, short_hash(samples.tobytes()))
        start += len(samples)


def _rises_and_falls(samples: np.ndarray) -> bool:
    """As speech does, and neither a line's steady hiss nor a click."""
    levels = samples[: len(samples) // _SYLLABLE * _SYLLABLE].reshape(-1, _SYLLABLE).std(axis=1)
    levels = np.sort(levels[levels > _STEP_OF_16_BITS / 100])  # hiss that starts after a mute is steady too
    return len(levels) > 3 and bool(levels[-3] > max(2 * levels[len(levels) // 4], _STEP_OF_16_BITS))


class Transcript:
    def __init__(self, name: str, language: str | None, llm: Ask) -> None:
        self._name, self._language, self._llm = name, language, llm
        self._choosing = asyncio.Lock()
        self._unclear: list[tuple[Piece, Heard]] = []
        """They wait for the language."""
        self._spoken: dict[int, tuple[Choice, str]] = {}
        """By where each piece starts, with its language."""
        self._prompt_tokens = self._generated_tokens = 0

    async def add(self, piece: Piece) -> None:
        """Call it in the pieces' order: the first with clear speech gives its language to all."""
        async with self._choosing:
            heard = None if self._language else await self._listen(piece)
            if heard and heard.no_speech <= _CLEAR_SPEECH and heard.certainty >= _CLEAR_LANGUAGE:
                self._language = heard.language
            elif heard and len(self._unclear) < _MOST_UNCLEAR_PIECES:
                return self._unclear.append((piece, heard))
        language = heard.language if heard else self._language
        assert language
        await self._write(piece, language, heard)

    async def _write(self, piece: Piece, language: str, heard: Heard | None = None) -> None:
        result = await self._ask(piece, language)
        (choice,), (mean_logprob,) = result.choices, result.scores
        is_cut_off = choice.finish_reason != "stop"
        if limits := [limit for logprob, limit in _NO_SPEECH if mean_logprob < logprob]:
            heard = heard or await self._listen(piece)
            if heard.no_speech > min(limits):
                return
        if is_cut_off and len(piece.samples) >= _SHORTEST_TO_HALVE:
            # Halves fit where speech is dense, and mostly end a loop. Sampling could drop words unseen.
            halves = split(piece.samples, len(piece.samples) / SAMPLE_RATE / 2 + 1)
            for half in _audible(halves, piece.start):
                await self._write(half, language)
        elif choice.text or is_cut_off:
            self._spoken[piece.start] = choice, language

    async def _listen(self, piece: Piece) -> Heard:
        heard = (await self._ask(piece, None)).heard
        assert heard
        return heard

    async def _ask(self, piece: Piece, language: str | None) -> Completion:
        place, key = self._place(piece.start), piece.key + (language or "").encode()
        try:
            result = await self._llm(Request(GREEDY, place, key=key, sound=piece.samples, language=language))
        except RowError as error:
            raise RowError(f"Cannot transcribe {place}. {error}") from None
        self._prompt_tokens += result.prompt_tokens
        self._generated_tokens += sum(choice.generated_tokens for choice in result.choices)
        return result

    def _place(self, start: int) -> str:
        return f"{self._name} from {clock(start / SAMPLE_RATE)}"

    async def finish(self) -> Completion:
        for piece, heard in self._unclear:
            await self._write(piece, self._language or heard.language, heard)
        spoken = dict(sorted(self._spoken.items()))
        language = next((self._language or own for _, own in spoken.values()), None)
        text = ("" if language in _WITHOUT_SPACES else " ").join(one.text for one, _ in spoken.values())
        choice = Choice(text, "stop", self._generated_tokens)
        if cut_off := [start for start, (one, _) in spoken.items() if one.finish_reason != "stop"]:
            choice.finish_reason = "length"
            choice.problem = (
                f"The text of {self._place(cut_off[0])} is cut off, as when the model repeats itself. Set "
                "language, or use a larger model."
            )
        return Completion(self._prompt_tokens, [choice], heard=Heard(language) if language else None)
