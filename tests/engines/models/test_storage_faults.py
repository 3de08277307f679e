"""A store that fails is not the fault of the row that named an image or an adapter in it."""

import asyncio
import errno
import os
from unittest import mock

import pytest
from botocore.exceptions import ClientError, EndpointConnectionError

from airflow_provider_rayllm.engines.models.adapters import AdapterLoader
from airflow_provider_rayllm.engines.models.fetch import local_model
from airflow_provider_rayllm.errors import RowError, StorageError
from airflow_provider_rayllm.io.media.files import FolderReader
from airflow_provider_rayllm.io.media.sizes import SizeLimit
from airflow_provider_rayllm.io.storage import local, router, s3
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.engine import EngineSettings, LoRAConfig
from tests.support import fake_engine


def read_an_image():
    FolderReader(["/store"], Storage()).open("a", SizeLimit("max_image_bytes", 100))


def load_an_adapter():
    config = LoRAConfig(column="c", root="/store")
    asyncio.run(AdapterLoader(config, EngineSettings(model="m"), Access(), None, 8).load("a"))


@pytest.mark.parametrize("use", [read_an_image, load_an_adapter])
@pytest.mark.parametrize(
    ("store", "cause", "kind"),
    [
        (local, OSError(errno.EIO, "I/O error"), StorageError),
        (local, OSError(errno.EACCES, "Permission denied"), RowError),
        (s3, ClientError({"Error": {"Code": "503"}}, "HeadObject"), StorageError),
        (s3, EndpointConnectionError(endpoint_url="http://127.0.0.1"), StorageError),
        (s3, ClientError({"Error": {"Code": "403"}}, "HeadObject"), RowError),
    ],
)
def test_only_what_is_missing_or_forbidden_is_an_error_row(use, store, cause, kind):
    def stat(path):
        with store._explained("read", path):
            raise cause

    with mock.patch.object(Storage, "stat", side_effect=stat), pytest.raises(kind):
        use()


def test_a_worker_waits_for_a_model_or_an_adapter_as_long_as_for_all_else(job, gcs, tmp_path, mocker):
    mocker.patch.object(router, "_PAUSES", (0.001,))
    mocker.patch.dict(os.environ, RAYLLM_CACHE=str(tmp_path / "cache"))
    created = mocker.spy(fake_engine.FakeEngine, "__init__")
    job.write(1)
    job.succeed(access=gcs.access, timeouts={"storage": 30})
    access = created.call_args.args[1].access
    Storage(access).write(f"{gcs.url}/model/config.json", b"{}")

    gcs.failures += [503] * 20
    assert os.listdir(local_model(f"{gcs.url}/model", access)) == ["config.json"]
    gcs.failures += [503] * 20
    loader = AdapterLoader(LoRAConfig(column="c", root=gcs.url), EngineSettings(model="m"), access, None, 8)
    with pytest.raises(RowError, match="there is no adapter_config"):
        asyncio.run(loader.load("model"))
