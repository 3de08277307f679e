"""Beyond the contract of test_stores.py: keys, errors and folders."""

import json
import os
import sys

import pytest

from airflow_provider_rayllm.errors import ConfigError, StorageError
from airflow_provider_rayllm.io.storage import router
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.storage.store import ABSENT, RefusedError, UnavailableNameError
from airflow_provider_rayllm.spec.access import Access
from tests.support.azure import ACCOUNT, KEY

obstore = pytest.importorskip("obstore")


@pytest.fixture
def no_obstore(mocker, tmp_path):
    """With no keys, the real one would ask a metadata address."""
    mocker.patch.dict(os.environ, {"HOME": str(tmp_path)}, clear=True)
    mocker.patch.object(obstore, "store", None)


@pytest.mark.usefixtures("no_obstore")
@pytest.mark.parametrize(
    ("path", "setting"),
    [("gs://bucket/a", "gcp_conn_id"), ("abfss://c@a.dfs.core.windows.net", "azure_conn_id")],
)
def test_with_no_keys_the_machines_identity_is_used_only_if_allowed(path, setting):
    with pytest.raises(RefusedError, match=f"Set {setting}.*RAYLLM_INSTANCE_METADATA"):
        Storage(Access(use_instance_metadata=False)).list_tree(path)
    assert Storage(Access()).options_for(path)


@pytest.mark.usefixtures("no_obstore")
def test_an_azure_path_or_the_connection_names_the_account():
    with pytest.raises(ConfigError, match="names no storage account"):
        Storage().options_for("abfss://container/a")
    with pytest.raises(ConfigError, match="not a host of Azure Storage"):
        Storage().options_for("abfss://container@ours.dfs.example/a")
    access = Access(azure={"account_name": "ours"}, secrets={"azure_sas_token": "sig=secret"})
    assert Storage(access).options_for("abfss://container/a")["azure_storage_sas_key"] == "sig=secret"
    assert Storage(access).options_for("abfss://container@theirs.dfs.core.chinacloudapi.cn/a") == {
        "azure_storage_account_name": "theirs",
        "azure_storage_endpoint": "https://theirs.blob.core.chinacloudapi.cn",
        "allow_http": "true",
    }


def test_a_node_without_obstore_is_told_to_install_it(gcs, mocker):
    mocker.patch.dict(sys.modules, obstore=None)
    for name in (
        "obstore.store",
        "airflow_provider_rayllm.io.storage.gcs",
        "airflow_provider_rayllm.io.storage.objects",
    ):
        sys.modules.pop(name, None)
    with pytest.raises(ConfigError, match="pip install obstore`"):
        Storage(gcs.access).stat(f"{gcs.url}/a")


def test_an_outage_is_waited_out_and_a_refusal_is_not(gcs, mocker):
    mocker.patch.object(router, "_PAUSES", (0.001,))
    storage, path = Storage(gcs.access, retry_timeout=30), f"{gcs.url}/a"
    for call in (lambda: storage.write(path, b"a", ABSENT), lambda: storage.list_tree(gcs.url)):
        gcs.failures += [429, 500, 503] * 3
        assert call()
    for call in (storage.read, storage.list_tree):
        gcs.failures.append(403)
        with pytest.raises(UnavailableNameError, match=r"answered 403\. Check the credentials"):
            call(path)
    with pytest.raises(RefusedError, match="NoSuchBucket"):
        storage.list_folder("gs://absent")
    with pytest.raises(RefusedError, match="empty path segment"):
        storage.stat(f"{gcs.url}/a//b")


@pytest.mark.usefixtures("no_obstore")
@pytest.mark.parametrize("kind", ["external_account", "impersonated_service_account"])
def test_googles_federated_credentials_are_refused_by_name(job, kind):
    (file := job.folder / "key.json").write_text(json.dumps({"type": kind}))
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(file)
    error = job.fail(input_path="gs://bucket/in", access=Access(use_instance_metadata=False)).error
    assert f"{file} holds credentials of the type {kind}" in error


def test_an_object_that_google_unpacks_is_refused_at_once(job, gcs):
    gcs.objects["in/a.jsonl"] = b'{"question": "a"}\n', "1"
    gcs.unpacked.add("in/a.jsonl")
    access = gcs.access.model_copy(update={"retry_timeout": 600})
    for path in ("gs://bucket/in", "gs://bucket/in/a.jsonl"):
        assert "Content-Encoding: gzip" in job.fail(input_path=path, access=access).error


def test_googles_folder_objects_are_no_files(gcs):
    gcs.objects |= dict.fromkeys(("in/", "in/dt=1/", "in/dt=1/a", "in/dt=2/", "in/dt=2/b/c"), (b"", "1"))
    storage = Storage(gcs.access)
    assert storage.list_folder("gs://bucket/in").files == []
    assert [file.path[12:] for file in storage.list_tree("gs://bucket/in")] == ["in/dt=1/a", "in/dt=2/b/c"]


@pytest.mark.slow
def test_azures_folder_blobs_are_no_files(azurite):
    storage = Storage(azurite.access)
    client, _ = storage._store(azurite.url)._locate(azurite.url)
    for key in ("in", "in/dt=1"):
        obstore.put(client, key, b"", attributes={"hdi_isfolder": "true"})
    storage.write(f"{azurite.url}/in/dt=1/a", b"a")
    assert storage.stat(f"{azurite.url}/in") is None
    assert [file.path for file in storage.list_tree(azurite.url)] == [f"{azurite.url}/in/dt=1/a"]


@pytest.mark.slow
def test_azure_takes_a_signature_and_never_shows_it(azurite, mocker):
    mocker.patch.object(router, "_PAUSES", (0.001,))

    def storage(endpoint=azurite.endpoint, **secrets):
        return Storage(Access(azure={"account_name": ACCOUNT, "endpoint": endpoint}, secrets=secrets))

    path, signed = f"abfss://{azurite.name}/a", storage(azure_sas_token=azurite.sas_token("rwdl"))
    signed.delete(path, signed.write(path, b"a", ABSENT))
    assert signed.list_tree(azurite.url) == []
    for broken, message in [
        (storage(azure_sas_token=azurite.sas_token("rl")), "Check the credentials"),
        (storage(azure_account_key=KEY[4:]), "Check the credentials"),
        (storage(f"https{azurite.endpoint[4:]}", azure_sas_token=azurite.sas_token("rwdl")), "Cannot write"),
    ]:
        with pytest.raises(StorageError, match=message) as raised:
            broken.write(path, b"a")
        assert "sig" not in str(raised.value)
