import io

import numpy as np
import pytest

from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.media.sound import samples_of
from tests.support.sound import RATE, encoded, tone

FORMATS = {
    "wav": ("wav", "pcm_s16le", 16_000, "mono"),
    "stereo wav": ("wav", "pcm_s24le", 48_000, "stereo"),
    "telephone wav": ("wav", "pcm_mulaw", 8_000, "mono"),
    "flac": ("flac", "flac", 44_100, "stereo"),
    "mp3": ("mp3", "libmp3lame", 44_100, "stereo"),
    "m4a": ("mp4", "aac", 48_000, "stereo"),
    "ogg": ("ogg", "vorbis", 48_000, "stereo"),
    "opus": ("opus", "libopus", 48_000, "mono"),
    "webm": ("webm", "libopus", 48_000, "stereo"),
}


def decoded(data):
    return np.concatenate(list(samples_of(io.BytesIO(data), RATE)))


def in_format(name, seconds, **options):
    return encoded(tone(seconds), *FORMATS[name], **options)


@pytest.mark.parametrize("name", FORMATS)
def test_each_usual_format_keeps_its_length_pitch_and_loudness(name):
    samples = decoded(in_format(name, 2))
    assert samples.dtype == np.float32
    assert len(samples) / RATE == pytest.approx(2, abs=0.05)
    assert np.abs(np.fft.rfft(samples[:RATE])).argmax() == 440
    assert 0.14 < samples.std() < 0.23  # FFmpeg spreads one channel over two at 0.7 each


@pytest.mark.parametrize("name", ["mp3", "m4a", "flac"])
def test_cover_art_is_no_video(name):
    assert len(decoded(in_format(name, 1, picture="cover"))) >= RATE


def test_a_tag_that_is_not_utf_8_is_no_damage():
    wav = in_format("wav", 1)
    assert b"Lavf" in wav, "the encoder's tag"
    assert len(decoded(wav.replace(b"Lavf", "Café".encode("latin-1")))) == RATE


def test_recordings_that_were_joined_are_heard_to_the_end():
    one, other = in_format("mp3", 2), encoded(tone(3), "mp3", "libmp3lame", 22_050)
    assert len(decoded(one + other)) / RATE == pytest.approx(5, abs=0.3)


def test_a_header_that_does_not_know_the_length_is_no_damage():
    wav = in_format("wav", 3)
    streamed = wav[:4] + b"\xff" * 4 + wav[8:]
    for data in (streamed, in_format("mp3", 3, write_xing="0"), in_format("webm", 3, live="1")):
        assert len(decoded(data)) / RATE == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "m4a", "webm"])
def test_half_a_file_does_not_pass_for_the_whole(name):
    data = in_format(name, 6)
    with pytest.raises(RowError, match=r"cut short|damaged"):
        decoded(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "it is empty"),
        (lambda: in_format("wav", 1)[:4] + bytes(4) + in_format("wav", 1)[8:78], "it is empty"),
        (lambda: b"Dear customer, " * 100, "is not WAV, FLAC"),
        (lambda: encoded(tone(1), "mp4", "aac", picture="video"), "it is a video"),
        (lambda: encoded(tone(1), "matroska", "flac", picture="video", tracks=0), "it is a video"),
        (lambda: encoded(tone(1), "avi", picture="video"), "it is a video"),
        (lambda: encoded(tone(1), "matroska", "flac", tracks=2), "2 sound tracks"),
        (lambda: encoded(tone(1) * np.nan, "wav", "pcm_f32le"), "not numbers"),
    ],
)
def test_what_is_no_healthy_recording_is_refused_with_its_cause(make, cause):
    with pytest.raises(RowError, match=cause):
        decoded(make())


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(in_format("wav", 1))
    with pytest.raises(RowError, match="is not WAV"):
        decoded(b"ffconcat version 1.0\nfile other.wav\n")
