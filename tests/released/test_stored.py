"""What a release stored opens, resumes and is reused, and no answer in it is paid for again.

Each folder of an archive has a `job.json`: the settings, the requests that are still owed, and the rows that
the release itself gave after each action. These tests know nothing of how a checkpoint is laid out.
"""

import json
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest

from tests.released import stored
from tests.support.ray_cluster import connected_to

ARCHIVES = sorted(Path(__file__).parent.glob("stored-*.tar.gz"))


def jobs_in(path):
    with tarfile.open(path) as archive:
        for member in archive:
            if member.name.endswith("/job.json"):
                yield f"{path.name}/{Path(member.name).parent}", json.load(archive.extractfile(member))


JOBS = {name: job for path in ARCHIVES for name, job in jobs_in(path)}


def marks_of(name, action):
    """CI has time for all of the first archive, and for the main ways to read the later ones."""
    job = JOBS[name]
    is_extra = action in ("reuse", "transform") or (
        action == "rewrite" and job["status"]["state"] == "failed"
    )
    if is_extra and not name.startswith("stored-7d99990"):
        return [pytest.mark.slow, pytest.mark.extended]
    return [pytest.mark.slow] if job.get("is_slow") else []


def names(kind, action, chosen=lambda job: True):
    found = [name for name, job in JOBS.items() if f"/{kind}/" in name and chosen(job)]
    assert found, "pytest would skip the test"
    return [pytest.param(name, marks=marks_of(name, action)) for name in found]


def that_can(action):
    return pytest.mark.parametrize("name", names("jobs", action, lambda job: action in job["rows"]))


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for path in ARCHIVES:
        with tarfile.open(path) as archive:
            archive.extractall(folder / path.name, filter="data")
    return folder


@pytest.fixture
def job(name, unpacked, tmp_path, monkeypatch, request):
    shutil.copytree(unpacked / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    if JOBS[name].get("output_table") == "postgres":
        for variable, value in request.getfixturevalue("database").variables.items():
            monkeypatch.setenv(variable, value)
    with stored.surroundings_of(JOBS[name]):
        yield JOBS[name]


def assert_as_released(rows, released):
    """A later release may add columns."""
    assert [{column: row[column] for column in released[0]} for row in rows] == released


def assert_only_what_was_owed_is_paid(job):
    assert not Counter(stored.paid()) - Counter(job["owed"])


def assert_the_table_has_each_row_once(job, rows):
    if table := stored.output_table(job):
        assert_as_released(stored.in_order(table.read().to_pylist()), rows)


@that_can("resume")
def test_it_opens_and_resumes(job):
    status = stored.status()
    assert {key: status[key] for key in job["status"]} == job["status"]
    assert stored.reviews() == job.get("reviews", [])
    assert_as_released(stored.resume(job), job["rows"]["resume"])
    assert (stored.paid(), stored.seeds()) == (job["owed"], job["seeds"])
    assert_the_table_has_each_row_once(job, job["rows"]["resume"])


@that_can("retry")
def test_a_retry_finishes_it_with_the_stored_settings(job):
    assert_as_released(stored.retry(job), job["rows"]["retry"])
    assert (stored.paid(), stored.seeds()) == (job["owed"], job["seeds"])
    assert_the_table_has_each_row_once(job, job["rows"]["retry"])


@that_can("reuse")
def test_a_new_output_reuses_its_answers(job):
    rows = stored.reuse(job)
    assert_only_what_was_owed_is_paid(job)
    assert_as_released(rows, job["rows"]["reuse"])


@that_can("rewrite")
def test_its_answers_outlive_a_rewrite_of_the_input(job):
    rows = stored.rewrite(job)
    assert_only_what_was_owed_is_paid(job)
    assert_as_released(rows, job["rows"]["rewrite"])
    assert_the_table_has_each_row_once(job, job["rows"]["rewrite"])


@that_can("approve")
def test_what_was_held_is_published_by_the_id_that_was_seen(job):
    assert_as_released(stored.approve(job), job["rows"]["approve"])
    assert stored.paid() == []
    assert_the_table_has_each_row_once(job, job["rows"]["approve"])


def is_committed(job):
    return ("table" in job or "output_table" in job) and not (job["owed"] or job.get("held_after"))


@pytest.mark.parametrize("name", names("jobs", "resume", is_committed))
def test_a_commit_that_has_landed_is_not_made_again(job):
    version = stored.output_table(job).version()
    stored.resume(job)
    assert stored.output_table(job).version() == version


@pytest.fixture(scope="module")
def ray(shared_ray):
    with connected_to(shared_ray) as ray:
        yield ray


@pytest.mark.slow
@pytest.mark.parametrize("name", names("transforms", "transform"))
def test_a_transform_resumes_in_any_order(ray, job, tmp_path):
    rows = stored.transform(ray, tmp_path, job["settings"], job["input"][::-1])
    assert (stored.paid(), stored.seeds()) == (job["owed"], job["seeds"])
    assert_as_released(rows, job["rows"])
