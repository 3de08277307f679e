"""Recordings for tests. The speech is that of the example DAG, which says how it was synthesized."""

import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

RATE = 16_000
CALLS = Path(__file__).parents[2] / "dags" / "data" / "calls"


def speech(path):
    """A file's samples, decoded without the product's code."""
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(str(CALLS / path)) as file:
        frames = [new for old in [*file.decode(audio=0), None] for new in resampler.resample(old)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]).astype(np.float32) / 2**15


def tone(seconds, pitch=440):
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * RATE)) / RATE)).astype(np.float32)


def encoded(
    samples, kind="wav", codec="pcm_s16le", rate=RATE, layout="mono", picture=None, tracks=1, **options
):
    """``picture`` is "cover" or "video". ``options`` are the container's."""
    with av.open(file := io.BytesIO(), "w", kind, options) as container:
        streams = [container.add_stream(codec, rate, {"strict": "-2"}, layout=layout) for _ in range(tracks)]
        if picture:
            _add_a_picture(container, is_a_cover=picture == "cover")
        for stream in streams:
            for start in range(0, len(samples), RATE):
                frame = av.AudioFrame.from_ndarray(samples[None, start : start + RATE], "flt", "mono")
                frame.rate, frame.pts, frame.time_base = RATE, start, Fraction(1, RATE)
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
    return file.getvalue()


def _add_a_picture(container, is_a_cover):
    stream = container.add_stream("mjpeg" if is_a_cover else "mpeg4", 1, width=16, height=16)
    stream.codec_context.pix_fmt = "yuvj420p" if is_a_cover else "yuv420p"
    if is_a_cover:
        stream.disposition = av.stream.Disposition.attached_pic.value
    container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
    container.mux(stream.encode(None))
