"""Cuts sound into what Whisper hears at once, with vLLM's splitter."""

from collections.abc import Iterable, Iterator

import numpy as np

from airflow_provider_rayllm.engines.protocol import PIECE_SECONDS, SAMPLE_RATE


def pieces_of(stretches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Those that vLLM's server makes of the whole, since no cut depends on the sound after it."""
    held = list[np.ndarray]()
    for stretch in stretches:
        held.append(stretch)
        if sum(map(len, held)) > PIECE_SECONDS * SAMPLE_RATE:
            *whole, rest = split(np.concatenate(held), PIECE_SECONDS)
            held = [rest]
            yield from whole
    if held:
        yield np.concatenate(held)


def split(samples: np.ndarray, seconds: float) -> list[np.ndarray]:
    """Each cut is at the quietest moment shortly before the limit."""
    from vllm.config import SpeechToTextConfig
    from vllm.multimodal.audio import split_audio

    config = SpeechToTextConfig()
    assert config.min_energy_split_window_size
    return split_audio(
        samples, SAMPLE_RATE, seconds, config.overlap_chunk_second, config.min_energy_split_window_size
    )
