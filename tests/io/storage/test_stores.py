"""Every store keeps the same promises."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_provider_rayllm.engines.models.fetch import local_model
from airflow_provider_rayllm.errors import ConfigError, StorageError
from airflow_provider_rayllm.io.storage.paths import normalize
from airflow_provider_rayllm.io.storage.proof import prove_conditional_writes
from airflow_provider_rayllm.io.storage.router import Storage, map_calls
from airflow_provider_rayllm.io.storage.store import ABSENT, RefusedError, WriteConflictError
from airflow_provider_rayllm.spec.access import Access
from tests.support.s3 import SECRET

SERVERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("seaweed_s3", "azurite")]


@pytest.fixture(params=["disk", "moto_s3", "gcs", *SERVERS])
def store(request, tmp_path):
    if request.param == "disk":
        return SimpleNamespace(access=Access(), url=str(tmp_path / "disk"))
    return request.getfixturevalue(request.param)


@pytest.fixture
def place(store):
    return Storage(store.access), f"{store.url}/some folder"


def test_a_write_holds_only_at_the_expected_version(place):
    storage, path = place[0], f"{place[1]}/a%20b"
    assert storage.read(path) is storage.stat(path) is None
    first = storage.write(path, b"one", ABSENT)
    second = storage.write(path, b"two", first)
    for outdated in (ABSENT, first):
        with pytest.raises(WriteConflictError):
            storage.write(path, b"three", outdated)
    with pytest.raises(WriteConflictError):
        storage.delete(path, first)
    assert storage.read(path) == (b"two", second)
    assert [file.version for file in storage.list_tree(place[1]) if file.path == path] == [second]
    storage.delete(path, second)
    storage.delete(path, second)
    with pytest.raises(WriteConflictError):
        storage.write(path, b"four", second)


@pytest.mark.parametrize("exists", [False, True])
def test_of_racing_writers_exactly_one_wins(place, exists):
    storage, path = place[0], f"{place[1]}/claim"
    version = storage.write(path, b"before") if exists else ABSENT

    def claim(number):
        try:
            return storage.write(path, str(number).encode(), version) and number
        except WriteConflictError:
            return None

    with ThreadPoolExecutor(8) as pool:
        [winner] = filter(None, pool.map(claim, range(1, 9)))
    assert storage.read(path)[0] == str(winner).encode()


def test_listings_and_streams(place):
    storage, root = place
    for name in ("a/1", "a/b/2", "ab"):
        storage.write(f"{root}/{name}", b"0123456789")
    listing = storage.list_folder(f"{root}/a")
    assert ([file.path for file in listing.files], listing.folders) == ([f"{root}/a/1"], [f"{root}/a/b"])
    assert storage.stat(f"{root}/a") is None
    assert storage.list_tree(f"{root}/missing") == []
    with storage.open(f"{root}/ab") as file:
        file.seek(-3, 2)
        assert file.read() == b"789"


def test_odd_names_and_empty_files_come_back_as_written(place):
    storage, root = place
    paths = sorted(f"{root}/{name}" for name in ("dt=1%3A2/é+&.csv", "a#b?c", "[x] y*", "_SUCCESS"))
    for path in paths:
        storage.write(path, b"")
    assert [file.path for file in storage.list_tree(root)] == paths
    for path in paths:
        with storage.open(path) as file:
            assert file.read() == storage.read(path)[0] == b""
        storage.delete(path)
    assert storage.list_tree(root) == []


def test_a_fingerprint_follows_the_content(place):
    storage, path, found = place[0], f"{place[1]}/a", []
    for data in (b"one", b"one", b"two"):
        storage.write(path, data)
        found.append(storage.fingerprint(storage.stat(path)))
    assert found[0] == found[1] != found[2]


def test_a_file_replaced_while_it_is_read_never_gives_a_mix(place):
    storage, path = place[0], f"{place[1]}/a"
    storage.write(path, b"old")
    with storage.open(path) as file, suppress(RefusedError):
        storage.write(path, b"new")
        assert file.read() == b"old"


def test_the_proof_passes_and_leaves_nothing(place):
    prove_conditional_writes(*place)
    assert not [file for file in place[0].list_tree(place[1]) if file.size]


@pytest.mark.slow
def test_a_listing_goes_past_its_first_page(seaweed_s3):
    storage = Storage(seaweed_s3.access)
    paths = [f"{seaweed_s3.url}/many/{number:04d}" for number in range(1010)]
    map_calls(lambda path: storage.write(path, b""), paths)
    assert [file.path for file in storage.list_tree(f"{seaweed_s3.url}/many")] == paths


@pytest.mark.slow
def test_wrong_keys_are_named_as_the_cause_but_not_shown(seaweed_s3):
    access = seaweed_s3.access
    access.secrets.aws_secret_access_key = SECRET + "x"
    with pytest.raises(StorageError, match="Check the credentials") as raised:
        Storage(access).write(f"{seaweed_s3.url}/a", b"")
    assert SECRET not in str(raised.value)


@pytest.mark.slow
def test_a_job_keeps_all_it_has_there_and_stores_no_secret(job, store):
    storage, root = Storage(store.access), store.url
    storage.write(f"{root}/in/dt=1/a.jsonl", b'{"question": "a"}\n{"question": "b"}\n')
    settings = {
        "access": store.access,
        "input_path": f"{root}/in",
        "output_path": f"{root}/out",
        "checkpoint_config": {
            "path": f"{root}/saved",
            "cleanup_checkpoint": False,
            "checkpoint_frequency": 1,
        },
    }
    assert job.succeed(**settings).rows_generated == 2
    assert job.succeed(**settings).rows_resumed == 2
    assert storage.list_tree(f"{root}/saved")
    storage.write(f"{root}/in/dt=1/a.jsonl", b'{"question": "a"}\n{"question": "c"}\n')
    assert job.succeed(**settings, overwrite=True).rows_generated == 1
    stored = b"".join(storage.read(file.path)[0] for file in storage.list_tree(root)).decode("latin-1")
    assert store.access.secrets.redact(stored) == stored


def test_a_model_is_fetched_from_there(store, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYLLM_CACHE", str(tmp_path / "cache"))
    files = {"config.json": b"{}", "model.safetensors": b"weights"}
    for name, data in files.items():
        Storage(store.access).write(f"{store.url}/model/{name}", data)
    folder = Path(local_model(f"{store.url}/model", store.access))
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == files


def test_hadoops_schemes_are_taken_and_others_are_refused():
    assert normalize("s3a://bucket/key/") == "s3://bucket/key"
    assert normalize("wasbs://c@a.blob.core.windows.net/key") == "abfss://c@a.blob.core.windows.net/key"
    with pytest.raises(ConfigError, match="one of s3://, gs://, abfss://"):
        normalize("hdfs://cluster/key")
