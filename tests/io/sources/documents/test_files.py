"""Whole jobs with the format ``files``, whose answers go by each file's content."""

import pytest

from airflow_provider_rayllm.io.media import recordings
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.runtime.file_work import FileWork
from tests.support.documents import picture
from tests.support.fake_engine import fake_whisper
from tests.support.sound import encoded, tone

FILES = {
    "input_options": {"format": "files"},
    "input_column": "path",
    "prompt_config": {"template": "{image}?"},
}


CHANGED = "no longer the file that was planned"


def test_a_file_keeps_its_answer_as_long_as_it_has_its_content(job):
    job.write({"a.png": picture("red"), "x/b.png": picture("blue"), "c.png": picture("green")})
    assert (job.cost(**FILES), job.summary.rows_failed) == (([], 3), 0)
    job.write({"a.png": picture("white"), "c.png": picture("green")})
    (job.input / "x/b.png").rename(job.input / "b.png")
    assert (job.cost(**FILES), sorted(job.answers())) == (([], 1), ["a.png", "b.png", "c.png"])
    (job.input / "c.png").unlink()
    job.write({"a.png": picture("black")})
    assert job.fail(**FILES).error_code == "input_missing"
    assert (job.cost(**FILES, missing_input="keep")[1], job.summary.rows_failed, len(job.rows())) == (1, 0, 3)
    other = FILES | {"prompt_config": {"template": "{image}!"}, "overwrite": True, "missing_input": "keep"}
    assert job.fail(**other).error_code == "kept_answers_at_risk"


def test_a_name_in_the_prompt_counts_and_two_folders_give_full_paths(job):
    job.write({"x/a.png": picture("red"), "y/a.png": picture("red")})
    folders = [str(job.input / name) for name in "xy"]
    assert job.cost(**FILES | {"prompt_config": {"template": "{image}{path}"}}, input_path=folders)[1] == 2
    assert (sorted(job.answers()), job.summary.rows_failed) == ([f"{one}/a.png" for one in folders], 0)


@pytest.fixture
def after_planning(monkeypatch):
    """Takes a change, which is made once, before any row is asked."""
    waiting, load = [], FileWork.load

    def changed_first(*arguments):
        while waiting:
            waiting.pop()()
        return load(*arguments)

    monkeypatch.setattr(FileWork, "load", changed_first)
    return waiting.append


@pytest.fixture
def calls(job):
    fake_whisper(job.model.folder)
    job.record = lambda **seconds: job.write(
        {f"{name}.wav": encoded(tone(seconds[name])) for name in seconds}
    )
    job.asked = {
        "input_options": {"format": "files"},
        "input_column": "path",
        "task": "transcribe",
        "language": "de",
        "max_failed_rows": 0,
    }
    return job


@pytest.mark.parametrize("then", ["returns", "stays", "stays and is retried"])
def test_a_recording_that_is_replaced_after_planning_gives_no_other_ones_text(calls, after_planning, then):
    calls.record(a=1, b=2)
    after_planning(lambda: calls.record(a=3, b=2))  # b is only touched
    assert calls.fail(**calls.asked).rows_failed == 1
    assert (CHANGED in calls.answers()["a.wav"], len(calls.model.answered())) == (True, 1)
    if then == "returns":
        calls.record(a=1)
    if then != "stays":
        assert calls.retry(retry_failed_rows=True).state == "succeeded"
    calls.succeed(**calls.asked)
    assert calls.answers() == {"a.wav": "1 s" if then == "returns" else "3 s", "b.wav": "2 s"}
    assert len(calls.model.answered()) == 2


def test_a_long_recording_that_is_written_while_it_is_heard_fails(calls, monkeypatch):
    async def overwritten(*arguments):
        file = await open_it(*arguments)
        calls.record(a=3)
        return file

    open_it = recordings.CellOpener.open
    monkeypatch.setattr(recordings.CellOpener, "open", overwritten)
    monkeypatch.setattr("airflow_provider_rayllm.io.media.files.HELD_WHOLE_BYTES", 100)
    calls.record(a=1)
    calls.fail(**calls.asked)
    assert CHANGED in calls.answers()["a.wav"]


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_an_image_that_is_replaced_after_planning_is_not_sent(job, after_planning, request, store):
    s3 = request.getfixturevalue("moto_s3") if store == "s3" else None
    storage, folder = (Storage(s3.access), f"{s3.url}/in") if s3 else (Storage(), str(job.input))
    for name, color in (("a", "red"), ("b", "blue")):
        storage.write(f"{folder}/{name}.png", picture(color))
    after_planning(lambda: storage.write(f"{folder}/a.png", picture("white")))
    assert job.cost(**FILES, input_path=folder, access=s3 and s3.access, max_failed_rows=1)[1] == 1
    assert [CHANGED in answer for answer in job.answers().values()] == [True, False]


@pytest.mark.slow
def test_a_row_function_answers_only_for_the_planned_file(job, after_planning):
    (code := job.folder / "reads.py").write_text(
        "from pathlib import Path\n"
        "async def f(row, llm) -> str:\n"
        f"    file = Path({str(job.input)!r}, row['path'])\n"
        "    if file.name == 'b':\n"
        "        file.write_text('replaced meanwhile')\n"
        "    return (await llm.generate(file.read_text())).text\n"
    )
    job.write({"a": "one", "b": "two", "c": "three"})
    after_planning(lambda: job.write({"a": "replaced before"}))
    asked = {"input_options": {"format": "files"}, "input_column": "", "row_function": f"{code}:f"}
    assert job.cost(**asked, max_failed_rows=2)[1] == 2
    a, b, c = job.answers().values()
    assert (CHANGED in a, CHANGED in b, c) == (True, True, "echo: three")


@pytest.mark.parametrize("settings", [{}, {"filters": [("path", "!=", "a.wav")]}, {"rows_per_shard": 2}])
def test_a_mended_file_that_a_retry_has_answered_is_not_paid_for_again(calls, settings):
    calls.record(a=1, b=2, d=4)
    calls.write({"c.wav": b"damaged"})
    calls.fail(**calls.asked, **settings)
    calls.record(c=3)
    assert calls.retry(retry_failed_rows=True).rows_generated == 1
    assert (calls.cost(**calls.asked, **settings)[1], calls.answers()["c.wav"]) == (0, "3 s")


def test_a_retry_leaves_an_edited_file_that_has_its_answer_to_the_next_run(calls):
    calls.record(a=1)
    calls.write({"b.wav": b"damaged"})
    calls.fail(**calls.asked)
    calls.record(a=4, b=2)
    calls.retry(retry_failed_rows=True)
    assert calls.answers() == {"a.wav": "1 s", "b.wav": "2 s"}
    assert (calls.cost(**calls.asked)[1], calls.answers()["a.wav"]) == (1, "4 s")
