"""Failures that pass are waited out, and others are not."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage import local, router
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.storage.store import ABSENT, RefusedError, WriteConflictError
from tests.support.flaky_s3 import FAILURES, flaky_s3
from tests.support.s3 import Bucket


@pytest.fixture(autouse=True)
def short_pauses(mocker):
    mocker.patch.object(router, "_PAUSES", (0.01,))
    mocker.patch.object(router, "_LEAST_REMOTE_TRIES", 1)
    mocker.patch("botocore.retries.standard.ExponentialBackoff.delay_amount", return_value=0)


def os_error(code):
    return OSError(code, os.strerror(code))


@pytest.mark.slow
@pytest.mark.parametrize("failure", [*FAILURES, "broken body"])
def test_every_call_waits_out_an_outage_of_s3(moto_s3, failure):
    path, data = f"{moto_s3.url}/a", os.urandom(5 * 2**20)
    with flaky_s3(moto_s3.endpoint) as proxy:
        storage = Storage(Bucket(proxy.endpoint, moto_s3.name).access, retry_timeout=30)

        def in_an_outage(call, *arguments):
            proxy.fail(failure, 0.1)
            return call(*arguments)

        version = in_an_outage(storage.write, path, data, ABSENT)
        assert in_an_outage(storage.read, path) == (data, version)
        assert in_an_outage(storage.list_tree, moto_s3.url) == [in_an_outage(storage.stat, path)]
        with in_an_outage(storage.open, path) as file:
            assert file.read(100) + in_an_outage(file.read, len(data)) == data
        in_an_outage(storage.delete, path, version)
        assert storage.stat(path) is None
        assert proxy.failed


def test_a_missing_bucket_or_a_lack_of_rights_fails_at_once(moto_s3, tmp_path, mocker):
    storage, started = Storage(moto_s3.access, retry_timeout=60), time.monotonic()
    with pytest.raises(RefusedError, match="NoSuchBucket"):
        storage.write("s3://no-such-bucket/a", b"", ABSENT)
    mocker.patch.object(os, "replace", side_effect=os_error(errno.EACCES))
    with pytest.raises(RefusedError, match="Permission denied"):
        storage.write(f"{tmp_path}/a", b"")
    assert time.monotonic() - started < 30


def test_a_full_disk_is_tried_until_the_time_is_up_or_the_process_stops(tmp_path, mocker):
    replace = mocker.patch.object(os, "replace", side_effect=os_error(errno.ENOSPC))
    started = time.monotonic()
    with pytest.raises(StorageError, match="No space left"):
        Storage(retry_timeout=0.1).write(f"{tmp_path}/a", b"")
    assert time.monotonic() - started >= 0.1
    assert replace.call_count > 1

    storage = Storage(retry_timeout=60)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(storage.write, f"{tmp_path}/a", b"")
        storage.stop_waiting()
        assert "No space left" in str(waiting.exception(timeout=10))


def test_a_conditional_write_that_landed_and_then_failed_is_no_conflict(tmp_path, mocker):
    storage, path = Storage(retry_timeout=10), f"{tmp_path}/a"
    mocker.patch.object(local, "_sync_folder", side_effect=os_error(errno.EIO))
    version = storage.write(path, b"ours", ABSENT)
    assert storage.read(path) == (b"ours", version)
    with pytest.raises(WriteConflictError):
        storage.write(path, b"ours", ABSENT)
