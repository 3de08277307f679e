"""What a release stored must open in every later one. Never regenerate these fixtures: add a new one."""

import json
import shutil
from pathlib import Path

import pytest

from airflow_provider_rayllm.checkpoint.envelope import FORMAT_VERSION, unseal
from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.partitions import read_failures, read_partitions
from airflow_provider_rayllm.status.runs import read_runs
from tests.support.jobs import questions, write_jsonl

# A backfill of six rows a day, in shards of three. The first day is complete. Of the second, one shard is
# published, and the other failed with two of its rows in chunks.
SETTINGS = {
    "template": "Q: {input}",
    "sampling_params": {"temperature": 0, "logprobs": 1},
    "rows_per_shard": 3,
}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, job):
    shutil.copytree(Path(__file__).with_name(f"format_{request.param}"), job.folder, dirs_exist_ok=True)
    return job


def test_its_status_is_read(stored):
    first, second = read_partitions(Storage(), str(stored.output))
    assert (first.status, second.status, second.progress.totals.rows) == ("complete", "failed", 5)
    assert list(read_failures(Storage(), second)) == ["dt=2026-12-02/part-000001"]
    assert [
        run.summary.rows_generated for run in read_runs(Storage(), str(stored.output), [first, second])
    ] == [11]


def test_it_resumes_with_only_the_missing_row(stored):
    assert stored.succeed(**SETTINGS).rows_resumed == 11
    assert stored.model.answered() == ["Q: question 11"]
    assert [
        (row["id"], row["response"], row["response_logprobs"][0][0]["token"]) for row in stored.rows()
    ] == [(number, f"echo: Q: question {number}", "echo:") for number in range(12)]


def test_files_and_their_splits_are_planned_as_they_were(stored):
    def planned():
        path = next(stored.output.glob("dt=2026-12-01/_rayllm/*.plan"))
        [file] = json.loads(unseal(path.read_bytes(), str(path)))["files"]
        file["dialect"].pop("repeated_columns", None)  # nothing reads it
        file["dialect"].setdefault("escape", None)  # added since
        return file["dialect"], [(shard["number"], shard["key"], shard["slice"]) for shard in file["shards"]]

    released = planned()
    shutil.rmtree(stored.output)
    stored.succeed(**SETTINGS)
    assert planned() == released


def test_a_retry_reads_its_plan(stored, monkeypatch):
    monkeypatch.chdir(stored.folder)  # the stored paths are relative to it
    assert stored.retry().state == "succeeded"
    assert stored.model.answered() == ["Q: question 11"]


@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_first_releases_answers_are_never_reused(stored, is_resumed, monkeypatch):
    monkeypatch.chdir(stored.folder)
    if is_resumed:  # which writes a file of requests for the unfinished shard
        stored.succeed(**SETTINGS)
    new = {"output_path": stored.folder / "new", "reuse_from": stored.output}
    summary = stored.succeed(**SETTINGS, **new)
    assert (summary.rows_reused, summary.rows_generated) == (0, 12)
    assert summary.warnings == [
        "The answers of the first release are not reused, since it sent other prompts."
    ]


def test_a_changed_file_of_the_first_release_is_answered_anew_and_then_counts_for_reuse(stored):
    stored.succeed(**SETTINGS)
    [file] = stored.input.glob("dt=2026-12-02/*")
    write_jsonl(file, questions(7, first=6))
    summary = stored.succeed(**SETTINGS, overwrite=True)
    assert (summary.rows_resumed, summary.rows_reused, summary.rows_generated) == (6, 0, 7)
    assert (
        stored.succeed(**SETTINGS, output_path=stored.folder / "new", reuse_from=stored.output).rows_reused
        == 7
    )


# The first day has published answers, and others that wait for an approval. The second has failed its check.
HELD = {
    "template": "Q: {input}",
    "rows_per_shard": 2,
    "publish": False,
    "checks": [{"type": "share", "where": [["id", "<", 5]], "at_least": 0.5}],
}


@pytest.fixture
def held(job, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format_2"), job.folder, dirs_exist_ok=True)
    monkeypatch.chdir(job.folder)  # the stored paths start with /proc/self/cwd
    return job


@pytest.mark.slow
@pytest.mark.parametrize("first", ["nothing", "a run", "a retry"])
def test_what_was_held_stays_so_until_it_is_published(held, first):
    if first != "nothing":
        summary = held.run(**HELD) if first == "a run" else held.retry()
        assert (summary.error_code, summary.partitions_held) == ("check_failed", 2)
    found = read_partitions(Storage(), str(held.output))
    assert [(one.status, one.check_results[0].value) for one in found] == [("held", 1), ("failed", 0.25)]
    assert main(["publish", str(held.output)]) == 1
    assert [row["response"] for row in held.rows()] == [f"echo: question {number}" for number in range(4)]
    assert main(["publish", str(held.output), "--reason", "known"]) == 0
    assert [row["response"] for row in held.rows()] == [f"echo: Q: question {number}" for number in range(8)]
    assert held.succeed(overwrite=True, partitions="dt=2026-12-01").rows_reused == 4
    assert held.model.answered() == []


# Two texts in three pieces each, and a shard for each text. The first is published, with a list, an empty
# list and an error. The second has its first answer in a chunk.
MANY = {
    "chunk": {"tokens": 3},
    "explode": True,
    "output_schema": {"type": "array", "items": {"type": "string"}},
    "rows_per_shard": 3,
    "max_failed_rows": 1,
}


@pytest.mark.parametrize("how", ["a run", "a retry", "a redo"])
def test_stored_pieces_resume_and_exploded_answers_are_read_back(job, monkeypatch, how):
    shutil.copytree(Path(__file__).with_name("format_2_many_rows"), job.folder, dirs_exist_ok=True)
    monkeypatch.chdir(job.folder)
    job.model.configure(answer='["new"]')  # it has no tokenizer, so nothing can be cut again
    summary = job.run(**MANY) if how == "a run" else job.retry(retry_failed_rows=how == "a redo")
    assert (summary.state, summary.rows_generated) == ("succeeded", 2 + (how == "a redo"))
    names = ("id", "question", "chunk_start", "response_index", "response")
    assert [tuple(map(row.get, names)) for row in job.rows()] == [
        (0, "first ", 0, 0, "a"),
        (0, "first ", 0, 1, "b"),
        (0, "empty ", 6, None, None),
        (0, "wrong", 12, *((0, "new") if how == "a redo" else (None, None))),
        (1, "saved ", 0, 0, "c"),
        (1, "third ", 6, 0, "new"),
        (1, "thing", 12, 0, "new"),
    ]
