"""Disks whose file locks are missing, or reach only one node."""

import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from airflow_provider_rayllm.engines.models.fetch import local_model
from airflow_provider_rayllm.io.storage import locks
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.storage.store import ABSENT, WriteConflictError


@pytest.mark.parametrize("failure", [OSError(errno.ENOLCK, "No locks"), OSError(errno.ENOSYS, "None"), None])
def test_one_writer_wins_where_a_lock_fails_or_excludes_nobody(tmp_path, mocker, failure):
    replace = os.replace
    mocker.patch.object(fcntl, "flock", side_effect=failure)
    mocker.patch.object(os, "replace", lambda *paths: time.sleep(0.05) or replace(*paths))

    def claim(number):
        with suppress(WriteConflictError):
            return Storage().write(f"{tmp_path}/claim", b"%d" % number, ABSENT)

    with ThreadPoolExecutor(4) as pool:
        assert len(list(filter(None, pool.map(claim, range(4))))) == 1


def test_the_lock_of_a_process_that_died_is_broken(tmp_path, mocker):
    mocker.patch.object(locks, "_ABANDONED_SECONDS", 0.05)
    (tmp_path / ".rayllm.held").touch()
    Storage().write(f"{tmp_path}/a", b"", ABSENT)
    assert sorted(os.listdir(tmp_path)) == [".rayllm.lock", "a"]


def test_workers_fetch_one_model_into_a_cache_without_locks(gcs, tmp_path, mocker):
    mocker.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOLCK, "No locks"))
    Storage(gcs.access).write(f"{gcs.url}/model/config.json", b"{}")
    with ThreadPoolExecutor(4) as pool:
        [folder] = set(pool.map(lambda _: local_model(f"{gcs.url}/model", gcs.access, tmp_path), range(4)))
    assert list(tmp_path.glob("*/*")) == [Path(folder, "config.json")]
