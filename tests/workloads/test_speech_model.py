import base64
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.engines import SPEECH_MODEL, example_settings, needs_vllm, shared_engine
from tests.support.sound import CALLS, RATE, encoded, speech

pytestmark = [pytest.mark.slow, needs_vllm]

REFUND, PARCEL = speech("refund.opus"), speech("parcel.opus")
# Synthesized with eSpeak NG 1.51: "Guten Tag, ich habe eine Frage zu meiner Rechnung. Vielen Dank ..."
GERMAN = Path(__file__).parent / "cases" / "german.opus"


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    small = {"max_num_seqs": 8, "kv_cache_memory_bytes": 2**28}
    with shared_engine(tmp_path_factory, model=SPEECH_MODEL, task="transcribe", vllm_kwargs=small) as engine:
        yield engine


def rows_for(llm, *files, **settings):
    cells = [f"data:;base64,{base64.b64encode(file).decode()}" for file in files]
    return llm.answer(cells, task="transcribe", **settings)


def words(text):
    return re.findall(r"\w+", text.lower())


def by_transformers(samples):
    from transformers import AutoProcessor, WhisperForConditionalGeneration

    processor = AutoProcessor.from_pretrained(SPEECH_MODEL)
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    ids = WhisperForConditionalGeneration.from_pretrained(SPEECH_MODEL).generate(features, task="transcribe")
    return [text.strip() for text in processor.batch_decode(ids, skip_special_tokens=True)]


def test_the_audio_example(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(CALLS / "refund.opus", tmp_path)
    (row,) = llm.output(example_settings("audio"))
    assert "charged twice" in row["response"]
    assert (row["response_language"], row["response_finish_reason"]) == ("en", "stop")


def test_texts_equal_those_of_transformers(llm):
    rows = rows_for(llm, encoded(REFUND), encoded(PARCEL))
    assert [row["response"] for row in rows] == by_transformers([REFUND, PARCEL])


@pytest.mark.extended
def test_a_human_voice_equals_transformers(llm, shared_data):
    file = shared_data / "speech" / "jfk.flac"
    (row,) = rows_for(llm, file.read_bytes())
    assert [row["response"]] == by_transformers([speech(file)])
    assert "ask not what your country can do for you" in " ".join(words(row["response"]))


def test_a_long_recording_has_the_words_of_each_piece_in_order_and_none_for_silence(llm):
    pause = np.zeros(62 * RATE, np.float32)
    call = encoded(np.concatenate([PARCEL, pause, REFUND]), "mp3", "libmp3lame", 48_000, "stereo")
    (row,) = rows_for(llm, call, language="en")
    assert re.fullmatch(r"[^.]*package.*where it is\W+Hello.*charged twice.*refund\.", row["response"])


def test_noise_gives_neither_words_nor_the_language(llm):
    hiss = np.random.default_rng(0).normal(scale=0.01, size=30 * RATE).astype(np.float32)
    alone, before = rows_for(llm, encoded(hiss[: 10 * RATE]), encoded(np.concatenate([hiss, speech(GERMAN)])))
    assert (alone["response"], alone["response_language"], alone["response_error"]) == ("", None, None)
    assert before["response_language"] == "de"
    assert re.fullmatch("Guten Tag.*Rechnung.*", before["response"])
