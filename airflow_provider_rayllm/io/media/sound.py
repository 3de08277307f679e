"""Decodes a recording a second at a time, with the FFmpeg of PyAV.

vLLM decodes with that too, but holds the whole recording, and takes a video's sound without a word.
"""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from airflow_provider_rayllm.errors import RowError, describe
from airflow_provider_rayllm.io.media.names import clock

_KNOWN = "WAV, FLAC, MP3, M4A, AAC, Ogg, Opus, WebM, AIFF, AMR or WMA"
# FFmpeg knows many more, and its playlists would open other files. The last four only tell video.
_GUARDS = {
    "format_whitelist": "wav,w64,flac,mp3,mov,aac,ogg,matroska,aiff,amr,asf,avi,flv,mpeg,mpegts",
    "protocol_whitelist": "none",
}
# PyAV 18, the last for Python 3.11, must be told to take tags that are not UTF-8. 19 refuses the argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
# Tags and cuts leave frames of 26 ms in a healthy MP3 that no decoder takes.
_BAD_MP3_FRAMES = 4
# What a recorder writes into a WAV header before it knows the size.
_UNKNOWN_SIZES = 0x7FFF0000


def description_of(file: IO[bytes]) -> str:
    """By the file's header. Closes the file."""
    with _opened(file) as (container, stream, _):
        length = f", {clock(container.duration / av.time_base)}" if container.duration else ""
        codec = stream.codec_context
        return f"{codec.codec.canonical_name}, {codec.sample_rate} Hz, {codec.channels} channel(s){length}"


def samples_of(file: IO[bytes], rate: int) -> Iterator[np.ndarray]:
    """One channel of float32. Closes the file."""
    with _opened(file) as (container, stream, size):
        seconds = last_time = 0.0
        for frame in _resampled(_frames(container, stream), rate):
            samples = _mixed(frame.to_ndarray().reshape(frame.samples, -1))
            if not np.isfinite(samples).all():
                raise RowError("it is damaged (it has samples that are not numbers)")
            seconds += frame.samples / rate
            last_time = (frame.time or 0) + frame.samples / rate
            yield samples
        if not seconds:
            raise RowError("it is empty")
        # Opus may leave pauses out, and then only its times tell how far it got.
        reached = max(seconds, last_time) if stream.codec_context.name == "opus" else seconds
        if reached < (stated := _stated_seconds(container, stream, size)) * 0.99 - 1:
            raise RowError(f"it is cut short: it has {clock(reached)} of {clock(stated)}. Copy it again")


def _mixed(channels: np.ndarray) -> np.ndarray:
    """A balanced microphone in a stereo socket gives opposite channels, whose mean is silence."""
    total: np.ndarray = channels.sum(axis=1)
    if total.dot(total) < np.vdot(channels, channels) / 10:
        return np.ascontiguousarray(channels[:, channels.std(axis=0).argmax()])
    total /= channels.shape[1]
    return total


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[tuple[InputContainer, av.AudioStream, int]]:
    """With its one track of sound, and the file's size."""
    with file:
        size = _checked_size(file)
        try:
            container = av.open(file, "r", container_options=_GUARDS, **_ANY_TAGS)
        except (av.FFmpegError, OSError, ValueError):
            raise RowError(f"it is damaged, or is not {_KNOWN}") from None
        try:
            with container:
                yield container, _sound_track(container), size
        except (av.FFmpegError, OSError, ValueError) as error:
            raise RowError(f"it is damaged ({describe(error)})") from None


def _checked_size(file: IO[bytes]) -> int:
    """FFmpeg takes what is left of a WAV file for all of it."""
    header, size = file.read(8), file.seek(0, io.SEEK_END)
    file.seek(0)
    if not size:
        raise RowError("it is empty")
    stated = int.from_bytes(header[4:], "little") if header.startswith(b"RIFF") else 0
    if size + 64 < stated < _UNKNOWN_SIZES:
        raise RowError(f"it is cut short: it has {size:,} of {stated + 8:,} bytes. Copy it again")
    return size


def _sound_track(container: InputContainer) -> av.AudioStream:
    if any(Disposition.attached_pic not in one.disposition for one in container.streams.video):
        raise RowError(
            "it is a video, and only audio is transcribed. Save its sound first, as with "
            "`ffmpeg -i VIDEO -vn SOUND.flac`"
        )
    tracks = container.streams.audio
    if len(tracks) > 1:
        raise RowError(f"it has {len(tracks)} sound tracks. Mix them, or save each as a file of its own")
    if not (tracks and tracks[0].codec_context and tracks[0].codec_context.sample_rate):
        raise RowError(f"it is damaged, or is not {_KNOWN}")
    return tracks[0]


def _frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    may_skip = _BAD_MP3_FRAMES if container.format.name == "mp3" else 0
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            if (may_skip := may_skip - 1) < 0:
                raise


def _resampled(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    """Recordings that were joined may change their kind halfway."""
    for _, alike in itertools.groupby(frames, lambda one: (one.format.name, one.layout.name, one.rate)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=rate)
        for frame in itertools.chain(alike, [None]):
            yield from resampler.resample(frame)


def _stated_seconds(container: InputContainer, stream: av.AudioStream, size: int) -> float:
    """0 where FFmpeg only estimates the length, from the file's size and its first frames."""
    seconds, name = (container.duration or 0) / av.time_base, container.format.name
    is_stated = name in ("flac", "matroska,webm") or name.startswith("mov,")
    lacks_bytes = name == "mp3" and seconds * (stream.codec_context.bit_rate or 0) / 8 > size * 1.01
    return seconds if is_stated or lacks_bytes else 0
