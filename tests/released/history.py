"""The steps by which a stored job comes about."""

import contextlib

from stored import INPUT, MODEL, OUTPUT, ROOT, write_input

from tests.support.fake_engine import FakeModel
from tests.support.jobs import questions, run_job


def job_of(rows=None, name="a.jsonl", files=None, **settings):
    files = files or {name: rows or questions(6)}
    for file, its_rows in files.items():
        write_input(its_rows, file)
    paths = {"model": str(MODEL), "input_path": str(INPUT), "output_path": str(OUTPUT)}
    return {
        "settings": {**paths, "input_column": "question", "rows_per_shard": 3, **settings},
        "input": files,
    }


def finished(job, **changes):
    summary = run_job(**job["settings"] | changes)
    assert summary.state == "succeeded", summary.error
    return job


@contextlib.contextmanager
def engine_that(**behaviour):
    FakeModel(MODEL, **behaviour)
    yield
    FakeModel(MODEL, **dict.fromkeys(behaviour))


def cut_short(job, answers=5):
    # The delay lets a row function return its last result before the engine dies.
    with engine_that(die_after=answers, die_always=True, max_sequences=1, delay=0.2):
        assert run_job(**job["settings"], max_engine_restarts=0).state == "failed"
    assert list(ROOT.rglob("*.chunk"))
    return job


def with_cells(**cells):
    return [row | {name: cell(row["id"]) for name, cell in cells.items()} for row in questions(6)]


def days(rows=6):
    return {f"dt=2026-12-0{day + 1}/a.jsonl": questions(rows, day * rows) for day in range(2)}
