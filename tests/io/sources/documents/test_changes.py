"""Documents that change or go while a run is at work, fails or is held."""

import shutil

import pytest

from airflow_provider_rayllm.io.sources.documents import packing
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.documents import bundling
from tests.support.document_job import echoes, notes

pytestmark = pytest.mark.slow  # parsers are processes

DROP = {"missing_input": "drop"}


def paths(job):
    return sorted(job.answers()) if list(job.output.rglob("part-*")) else []


def before_parsing(monkeypatch, change):
    """Once, between a run's listing and its parsing."""
    waiting = [change]

    def pack(*arguments):
        while waiting:
            waiting.pop()()
        return packing.pack(*arguments)

    monkeypatch.setattr(bundling, "pack", pack)


@pytest.mark.parametrize("settings", [{}, {"partitions": ["a"]}])
def test_the_last_document_of_the_input_is_dropped_and_may_come_back(job, settings):
    name = "team=a/1.txt" if "partitions" in settings else "1.txt"
    job.write({name: "secret"})
    job.succeed(**settings)
    shutil.rmtree(job.input)
    assert "leave an empty folder there" in job.fail(**settings, **DROP).error
    job.write({"other.xlsx": "x"})
    job.fail(**settings)
    assert paths(job) == [name]
    for _ in range(2):
        job.succeed(**settings, **DROP)
        assert (paths(job), job.stored_texts()) == ([], [])
    job.write({name: "secret"})
    assert (job.cost(**settings, **DROP)[1], paths(job)) == (0, [name])


def test_what_never_had_documents_is_still_missing(job):
    job.write({"dt=1/a.txt": "a"})
    job.succeed(**DROP)
    (empty := job.folder / "empty").mkdir()
    assert "no files for the partition dt=2" in job.fail(**DROP, partitions=["dt=1", "dt=2"]).error
    for given in (str(empty), [str(job.input), str(empty)]):
        assert "no input at" in job.fail(**DROP, input_path=given).error
    assert paths(job) == ["dt=1/a.txt"]


@pytest.mark.parametrize("gone", ["a.txt", "team=b/b.txt"])
def test_documents_beside_partitions_are_dropped_too(job, gone):
    job.write(files := {"a.txt": "a", "team=b/b.txt": "b"})
    job.succeed()
    (job.input / gone).unlink()
    for _ in range(2):
        assert (job.cost(**DROP), {*paths(job)}) == (([], 0), files.keys() - {gone})


def test_a_drop_that_was_held_back_is_finished_by_the_next_run(job):
    job.write({"team=a/1.txt": "secret", "team=b/2.txt": "stays"})
    job.succeed()
    (job.input / "team=a/1.txt").unlink()
    job.run(**DROP, publish=False)
    assert len(paths(job)) == 2
    job.succeed(**DROP)
    assert (paths(job), job.stored_texts()) == (["team=b/2.txt"], ["stays"])


def test_with_drop_a_renamed_partition_costs_nothing(job):
    job.write({"dt=1/a.txt": "a", "dt=2/b.txt": "b"})
    job.succeed()
    (job.input / "dt=1").rename(job.input / "dt=3")
    assert (job.cost(**DROP), paths(job)) == (([], 0), ["dt=2/b.txt", "dt=3/a.txt"])
    assert any("The rows of dt=1 move to" in warning for warning in job.summary.warnings)


@pytest.mark.parametrize("missing_input", ["drop", "keep"])
@pytest.mark.parametrize("obstacle", [{"publish": False}, {"max_failed_rows": 0}])
def test_a_change_that_was_not_published_is_undone_for_nothing(job, obstacle, missing_input):
    job.write(files := notes(1, 2, 3))
    job.succeed()
    before = job.published()
    (job.input / "3.txt").unlink()
    job.write({"1.txt": "edited", "bad.pdf": b"%PDF-"})
    job.run(**{"max_failed_rows": 1} | obstacle, missing_input=missing_input)
    assert job.published() == before
    (job.input / "bad.pdf").unlink()
    job.write(files)
    assert (job.cost(missing_input=missing_input), job.answers()) == (([], 0), echoes(files))
    assert job.stored_texts() == sorted(files.values())


def test_a_run_that_ends_while_it_parses_keeps_what_it_has_parsed(job, monkeypatch):
    def write_once(*arguments):
        monkeypatch.setattr(packing, "write_bundle", None)
        return write(*arguments)

    write = packing.write_bundle
    monkeypatch.setattr(packing, "write_bundle", write_once)
    job.write(notes(1, 2, 3, 4))
    job.fail(rows_per_shard=2)
    monkeypatch.setattr(packing, "write_bundle", write)
    job.write({"2.txt": "edited"})
    assert job.cost(rows_per_shard=2) == (["2.txt", "3.txt", "4.txt"], 4)
    assert job.stored_texts() == ["edited", "note 1", "note 3", "note 4"]


def test_a_run_that_completes_while_another_parses_costs_no_row_twice(job, monkeypatch):
    job.write(notes(1))
    job.succeed()
    job.write(notes(2))
    before_parsing(monkeypatch, lambda: (job.write({"1.txt": "edited"}), job.succeed()))
    job.run()
    assert (job.cost()[1], job.answers()) == (0, echoes(notes(2) | {"1.txt": "edited"}))


@pytest.mark.parametrize("change", ["write", "delete"])
def test_a_file_that_changes_after_the_listing_and_back_is_read_again(job, moto_s3, monkeypatch, change):
    storage, root = Storage(moto_s3.access), moto_s3.url
    settings = {"access": moto_s3.access, "input_path": f"{root}/in", "max_failed_rows": 1}
    storage.write(f"{root}/in/2.txt", b"note 2")
    storage.write(path := f"{root}/in/1.txt", b"note 1")
    before_parsing(
        monkeypatch, lambda: storage.write(path, b"draft") if change == "write" else storage.delete(path)
    )
    job.succeed(**settings)
    storage.write(path, b"note 1")
    assert (job.cost(**settings), job.answers()) == ((["1.txt"], 1), echoes(notes(1, 2)))
