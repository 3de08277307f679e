"""All of ``transcribe`` but the model: the real decoder and vLLM's splitter, with the fake engine."""

import asyncio
import io
import json
import tracemalloc
import wave
from importlib import util

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.engines.protocol import Choice, Completion, Heard
from airflow_provider_rayllm.engines.vllm.pieces import pieces_of, split
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.tasks import transcribe
from airflow_provider_rayllm.tasks.transcript import Transcript, audible_pieces
from tests.support.fake_engine import WHISPER_CONFIG, FakeEngine, FakeModel, fake_whisper
from tests.support.http_server import serve
from tests.support.sound import RATE, encoded, speech, tone

TRANSCRIBE = {"task": "transcribe", "max_failed_rows": 1.0}
splits = pytest.mark.slow  # it imports vLLM


@pytest.fixture
def calls(job):
    fake_whisper(job.model.folder)
    job.write([{"question": "a.wav"}])
    (job.input / "a.wav").write_bytes(encoded(tone(2)))
    job.input = job.input / "a.jsonl"
    return job


def name_them(calls, *cells):
    calls.input.write_text("".join(json.dumps({"question": cell}) + "\n" for cell in cells))


def answers(job, *suffixes):
    return [tuple(row[f"response{suffix}"] for suffix in ("", *suffixes)) for row in job.rows()]


@pytest.mark.slow
def test_a_row_names_its_recording_and_a_bad_one_costs_only_its_row(calls):
    folder = calls.input.parent
    (folder / "quiet.wav").write_bytes(encoded(tone(2) / 1000))
    (folder / "film.mp4").write_bytes(encoded(tone(1), "mp4", "aac", picture="video"))
    with serve(lambda request: (200, encoded(tone(3)))) as server:
        address = f"http://127.0.0.1:{server.port}/b.wav"
        name_them(calls, "a.wav", address, "quiet.wav", "film.mp4", "gone.wav", "../a.wav", None)
        summary = calls.succeed(**TRANSCRIBE, audio_config={"allowed_private_hosts": ["127.0.0.1"]})
    assert answers(calls, "_language")[:3] == [("2 s", "en"), ("3 s", "en"), ("", None)]
    film, gone, outside, null = (error for _, error in answers(calls, "_error")[3:])
    assert film.startswith("Cannot load the recording 'film.mp4': it is a video")
    assert "no such file" in gone
    assert "outside the allowed folders" in outside
    assert "the row holds None" in null
    assert (summary.rows_failed, summary.rows_empty) == (4, 1)


def test_faint_speech_and_opposite_channels_are_not_taken_for_silence(calls):
    voice = speech("refund.opus")[: 4 * RATE]
    voice /= np.abs(voice).max()
    hiss = np.random.default_rng(0).normal(scale=1e-4, size=4 * RATE).astype(np.float32)
    with wave.open(opposite := io.BytesIO(), "wb") as file:
        file.setparams((2, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.outer(voice * 9000, [1, -1]).astype("<i2").tobytes())
    click = hiss.copy()
    click[RATE : RATE + 99] *= 2.5
    files = {
        "faint.wav": encoded(voice / 3000),
        "opposite.wav": opposite.getvalue(),
        "hiss.wav": encoded(click),
        "unmuted.wav": encoded(np.concatenate([hiss * 0, hiss])),
        "short.wav": encoded(hiss[:99]),
    }
    for name, data in files.items():
        (calls.input.parent / name).write_bytes(data)
    name_them(calls, *files)
    calls.succeed(task="transcribe")
    assert answers(calls) == [("4 s",), ("4 s",), ("",), ("",), ("",)]


@pytest.mark.parametrize("cell", [lambda data: data, lambda data: {"bytes": data, "path": "elsewhere.wav"}])
def test_a_row_holds_its_recording_and_an_equal_one_is_paid_for_once(calls, cell):
    calls.input = calls.input.with_suffix(".parquet")
    pq.write_table(pa.table({"question": [cell(encoded(tone(n))) for n in (1, 4, 1)]}), calls.input)
    calls.succeed(**TRANSCRIBE, language="de")
    assert answers(calls, "_language") == [("1 s", "de"), ("4 s", "de"), ("1 s", "de")]
    assert len(calls.model.answered()) == 2


@pytest.mark.slow
def test_a_large_recording_is_read_from_a_bucket_as_it_is_decoded(calls, moto_s3, monkeypatch):
    monkeypatch.setattr("airflow_provider_rayllm.io.media.files.HELD_WHOLE_BYTES", 100)
    Storage(moto_s3.access).write(f"{moto_s3.url}/calls/a.m4a", encoded(tone(5), "ipod", "aac"))
    name_them(calls, "a.m4a")
    folders = {"allowed_folders": [f"{moto_s3.url}/calls"]}
    calls.succeed(**TRANSCRIBE, access=moto_s3.access, audio_config=folders)
    assert answers(calls) == [("5 s",)]


def test_a_file_that_changed_under_its_name_is_not_given_its_old_text(calls):
    (calls.input.parent / "b.wav").write_bytes(encoded(tone(3)))
    name_them(calls, "a.wav", "b.wav")
    calls.succeed(**TRANSCRIBE)
    (calls.input.parent / "b.wav").write_bytes(encoded(tone(5)))
    name_them(calls, "b.wav", "a.wav")
    summary = calls.succeed(**TRANSCRIBE)
    assert (answers(calls), summary.rows_generated) == ([("5 s",), ("2 s",)], 1)
    (calls.input.parent / "a.wav").write_bytes(encoded(tone(4)))
    anew = calls.succeed(**TRANSCRIBE, output_path=calls.folder / "anew", reuse_from=calls.output)
    assert anew.rows_generated == 1
    assert "language: was the default, is now 'de'" in calls.fail(**TRANSCRIBE, language="de").error


@pytest.mark.slow
def test_a_recording_that_changes_after_its_key_was_stored_is_not_reused(calls):
    def reply(request):
        seconds = 3 if len(server.requests) == 2 else 1  # only for the first GET, which follows a HEAD
        return 200, encoded(tone(seconds)), {"ETag": str(seconds)}

    settings = TRANSCRIBE | {"audio_config": {"allowed_private_hosts": ["127.0.0.1"]}}
    with serve(reply) as server:
        name_them(calls, f"http://127.0.0.1:{server.port}/a.wav")
        calls.succeed(**settings)
        assert answers(calls) == [("3 s",)]
        earlier, calls.output = calls.output, calls.folder / "anew"
        calls.succeed(**settings, reuse_from=earlier)
    assert answers(calls) == [("1 s",)]


def test_a_retry_hears_the_recording_that_was_missing_with_the_stored_settings(calls):
    name_them(calls, "a.wav", "late.wav")
    calls.succeed(**TRANSCRIBE, language="de")
    (calls.input.parent / "late.wav").write_bytes(encoded(tone(3)))
    assert calls.retry(retry_failed_rows=True).rows_generated == 1
    assert answers(calls, "_language") == [("2 s", "de"), ("3 s", "de")]


def test_in_a_folder_a_changed_recording_is_heard_again_and_a_renamed_one_is_not(calls):
    folder, settings = calls.folder / "calls", {"input_options": {"format": "files"}, "input_column": "path"}
    calls.input, day = folder, folder / "dt=1" / "sales"
    day.mkdir(parents=True)
    for name, seconds in (("a.wav", 1), ("b.wav", 2)):
        (day / name).write_bytes(encoded(tone(seconds)))
    calls.succeed(task="transcribe", **settings)
    (day / "a.wav").write_bytes(encoded(tone(3)))
    (day / "b.wav").rename(day / "c.wav")
    assert calls.succeed(task="transcribe", **settings).rows_generated == 1
    texts = {row["path"]: row["response"] for row in calls.rows()}
    assert texts == {"dt=1/sales/a.wav": "3 s", "dt=1/sales/c.wav": "2 s"}


@pytest.mark.parametrize(
    ("config", "settings", "way_out"),
    [
        (WHISPER_CONFIG, {"task": "generate"}, "Set task='transcribe'."),
        (WHISPER_CONFIG, {"task": "embed"}, "Set task='transcribe'."),
        ({"architectures": ["LlamaForCausalLM"]}, {}, "Set model to one such as openai/whisper"),
        (WHISPER_CONFIG, {"endpoint": "http://127.0.0.1:1/v1"}, "Remove endpoint"),
        (WHISPER_CONFIG, {"language": "German"}, "Give one of de, en."),
        (WHISPER_CONFIG | {"vocab_size": 51864}, {"language": "de"}, "Give one of en."),
        (WHISPER_CONFIG, {"template": "Write down {input}"}, "Remove template"),
        (WHISPER_CONFIG, {"sampling_params": {"max_tokens": 9}}, "Remove sampling_params"),
        ({}, {"task": "generate", "language": "de"}, "Set task='transcribe'."),
    ],
)
def test_settings_that_cannot_work_are_refused_before_an_engine_starts(calls, config, settings, way_out):
    (calls.model.folder / "config.json").write_text(json.dumps(config))
    assert way_out in calls.fail(**TRANSCRIBE | settings).error
    assert calls.model.starts() == 0


def test_without_its_library_the_extra_is_named_before_an_engine_starts(calls, monkeypatch):
    monkeypatch.setattr(
        util, "find_spec", lambda name, find=util.find_spec: None if name == "av" else find(name)
    )
    assert "airflow-provider-rayllm[audio]" in calls.fail(**TRANSCRIBE).error
    assert calls.model.starts() == 0


def test_it_is_a_column_that_later_ones_use(calls):
    name_them(calls, "a.wav", "gone.wav")
    calls.succeed(
        model=FakeModel(calls.folder / "writer").path,
        system_prompt="Be brief.",
        sampling_params={"max_tokens": 9},
        language="de",
        max_failed_rows=1.0,
        output_columns={
            "text": {"task": "transcribe", "model": calls.model.path},
            "gist": {"input_column": "text", "template": "In {text_language}: {input}"},
        },
    )
    good, gone = calls.rows()
    assert (good["text"], good["gist"]) == ("2 s", "echo: In de: 2 s")
    assert "It needs text" in gone["gist_error"]


def test_the_preview_shows_each_recording_or_what_is_wrong_with_it(calls, capsys):
    name_them(calls, "a.wav", "gone.wav")
    (config := calls.folder / "job.yaml").write_text(json.dumps(calls.settings(**TRANSCRIBE)))
    assert main(["preview", "--config", str(config)]) == 0
    printed = capsys.readouterr().out
    assert "| <the recording 'a.wav': pcm_s16le, 16000 Hz, 1 channel(s), 0:02>" in printed
    assert "error: Cannot load the recording 'gone.wav': there is no such file." in printed


@splits
def test_the_pieces_are_those_that_vllm_makes_of_the_whole():
    noise = np.random.default_rng(0).normal(size=200 * RATE).astype(np.float32)
    ours, whole = list(pieces_of(np.array_split(noise, 190))), split(noise, 30)
    assert len(ours) == len(whole) == 7
    assert all(map(np.array_equal, ours, whole))


@splits
def test_a_long_recording_outlasts_every_timeout_and_is_never_held_whole(calls, monkeypatch):
    monkeypatch.setattr(transcribe, "_MOST_PIECES", 2)
    noise = np.random.default_rng(0).normal(scale=0.1, size=600 * RATE).astype(np.float32)
    (calls.input.parent / "a.wav").write_bytes(encoded(noise, codec="pcm_mulaw", rate=8000))
    calls.model.configure(delay=0.1)
    split(noise[:RATE], 30)  # its import would count
    tracemalloc.start()
    calls.succeed(task="transcribe", timeouts={"row": 0.2, "stall": 0.8})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(map(int, calls.rows()[0]["response"].split()[::2])) == pytest.approx(600, abs=10)
    assert peak < noise.nbytes


def transcript_of(seconds, listen, write):
    """Each script gets the moment at which its piece starts. ``write`` also gets the request."""

    async def llm(request):
        at = request.text.rpartition(" ")[2]
        await asyncio.sleep(0.01 if at == "0:00" else 0)
        if request.language is None:
            return Completion(1, heard=listen(at))
        text, reason, logprob = (*write(at, request), -0.1)[:3]
        return Completion(4, [Choice(text, reason, 1)], scores=[logprob])

    async def run():
        transcript = Transcript("the call", None, llm)
        await asyncio.gather(*map(transcript.add, audible_pieces([tone(seconds)])))
        return await transcript.finish()

    return asyncio.run(run())


@splits
def test_noise_at_the_start_gives_neither_words_nor_the_language():
    def write(at, request):
        assert request.language == "de"
        return ("Vielen Dank.", "stop", -2.3) if at == "0:00" else (at, "stop")

    heard = {"0:00": Heard("nn", 0.7, no_speech=0.4), "0:29": Heard("nl", 0.3), "0:58": Heard("de")}
    whole = transcript_of(100, heard.__getitem__, write)
    assert (whole.choices[0].text, whole.heard.language) == ("0:29 0:58 1:27", "de")


@splits
@pytest.mark.parametrize(("language", "text"), [("en", "0:00 0:14"), ("zh", "0:000:14")])
def test_a_piece_that_is_cut_off_is_asked_again_in_halves(language, text):
    def write(at, request):
        return ("la la la", "length") if len(request.sound) > 20 * RATE else (at, "stop")

    (choice,) = transcript_of(28, lambda at: Heard(language), write).choices
    assert (choice.text, choice.finish_reason, choice.problem) == (text, "stop", None)


@splits
def test_a_piece_that_stays_cut_off_is_no_good_answer():
    whole = transcript_of(
        40, lambda at: Heard("en"), lambda at, _: ("la", "length" if at == "0:29" else "stop")
    )
    assert whole.choices[0].finish_reason == "length"
    assert "the call from 0:29 is cut off" in whole.choices[0].problem


@splits
def test_a_piece_that_the_engine_refuses_fails_its_row(calls, monkeypatch):
    def refuse_the_second(engine, request, prompt, answer=FakeEngine._completion):
        if prompt.endswith("0:29"):
            raise RowError("vLLM refused the request.")
        return answer(engine, request, prompt)

    monkeypatch.setattr(FakeEngine, "_completion", refuse_the_second)
    (calls.input.parent / "a.wav").write_bytes(encoded(tone(70, pitch=440.3)))
    calls.succeed(**TRANSCRIBE)
    error = "Cannot transcribe the recording 'a.wav' from 0:29. vLLM refused the request."
    assert answers(calls, "_error") == [(None, error)]
