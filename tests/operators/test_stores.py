"""The connections of the three clouds, and Airflow's own kinds of path."""

import json
import sys

import pytest
from airflow.sdk import Asset, ObjectStoragePath

from airflow_provider_rayllm import CheckpointConfig, LoRAConfig
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.hooks import CheckpointHook
from airflow_provider_rayllm.hooks._connections import StoreConnections
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.operators import RetryFailedShardsOperator, VLLMBatchInferenceOperator
from airflow_provider_rayllm.sensors import PartitionCheckpointSensor
from airflow_provider_rayllm.spec.request import SECRETS_FILE
from tests.support.airflow_tasks import TaskRun
from tests.support.azure import ACCOUNT, KEY


def access_of(cloud):
    return StoreConnections(**{f"{cloud}_conn_id": cloud}).store_access()


@pytest.fixture
def no_amazon_provider(monkeypatch):
    monkeypatch.setitem(sys.modules, "airflow.providers.amazon.aws.hooks.base_aws", None)


@pytest.mark.usefixtures("no_amazon_provider")
def test_an_aws_connection_needs_the_amazon_provider_only_for_a_role(set_connection):
    extra = {
        "region_name": "eu-west-1",
        "verify": "false",
        "config_kwargs": {"s3": {"addressing_style": "path"}},
        "service_config": {"s3": {"extra_args": {"ACL": "private"}}},
    }
    set_connection("aws", conn_type="aws", login="id", password="key", extra=extra)
    access = access_of("aws")
    assert access.s3.changed_fields() == {
        "region_name": "eu-west-1",
        "verify": False,
        "config_kwargs": {"s3": {"addressing_style": "path"}},
        "extra_args": {"ACL": "private"},
    }
    assert access.secrets.changed_fields() == {"aws_access_key_id": "id", "aws_secret_access_key": "key"}
    set_connection("aws", conn_type="aws", extra={"role_arn": "arn:aws:iam::123456789012:role/batch"})
    with pytest.raises(ConfigError, match="Install apache-airflow-providers-amazon"):
        access_of("aws")


def test_an_aws_profile_gives_its_keys(set_connection, tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text("[batch]\naws_access_key_id=id\naws_secret_access_key=key\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    set_connection("aws", conn_type="aws", extra={"profile_name": "batch"})
    assert access_of("aws").secrets.aws_secret_access_key == "key"


@pytest.mark.slow
def test_the_amazon_provider_assumes_a_role_and_the_job_renews_it(set_connection, moto_s3):
    pytest.importorskip("airflow.providers.amazon")
    extra = {"role_arn": "arn:aws:iam::123456789012:role/batch", "region_name": "us-east-1"}
    extra["service_config"] = {name: {"endpoint_url": moto_s3.endpoint} for name in ("s3", "sts")}
    set_connection("aws", conn_type="aws", login="hush-id", password="hush-key", extra=extra)
    access = access_of("aws")
    first = Storage(access).options_for(moto_s3.url)["aws_access_key_id"]
    assert first == access.secrets.aws_access_key_id
    access.secrets.aws_role.expires_at -= 3600
    second = Storage(access).options_for(moto_s3.url)["aws_access_key_id"]
    assert (first[:4], second[:4], first == second) == ("ASIA", "ASIA", False)
    assert access.secrets.redact("hush-key") == "***"


def test_a_google_connection_gives_its_key_or_says_what_it_cannot(set_connection, tmp_path):
    key = json.dumps({"private_key": "hush"})
    (tmp_path / "key.json").write_text(key)

    def key_from(**extra):
        set_connection("gcp", conn_type="google_cloud_platform", extra=extra)
        return access_of("gcp").secrets.google_service_account_key

    assert key_from(keyfile_dict=key) == key_from(keyfile_dict=json.loads(key), is_anonymous=False) == key
    assert key_from(extra__google_cloud_platform__key_path=str(tmp_path / "key.json")) == key
    assert key_from(project="p") is None
    with pytest.raises(ConfigError, match="uses impersonation_chain"):
        key_from(keyfile_dict=key, impersonation_chain="other")
    with pytest.raises(ConfigError, match="'gcp' holds credentials of the type external_account"):
        key_from(keyfile_dict={"type": "external_account"})
    with pytest.raises(ConfigError, match=r"Cannot read the JSON key.*absent"):
        key_from(key_path=str(tmp_path / "absent"))


PUBLIC = {"endpoint": "https://acme.blob.core.windows.net"}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"login": "acme", "password": "k=="}, {"account_key": "k=="}),
        ({"host": "acme", "password": "k=="}, {"account_key": "k=="}),
        ({"login": "acme", "extra": {"shared_access_key": "k=="}}, {"account_key": "k=="}),
        ({"login": "acme", "extra": {"shared_access_key": "sv=1&sig=s"}}, {"sas_key": "sv=1&sig=s"}),
        ({"login": "acme", "extra": {"sas_token": "?sig=s"}}, {"sas_key": "sig=s"}),
        ({"extra": {"sas_token": f"{PUBLIC['endpoint']}/c?sig=s"}}, {**PUBLIC, "sas_key": "sig=s"}),
        (
            {"extra": {"connection_string": "AccountName=acme;AccountKey=k=="}},
            {**PUBLIC, "account_key": "k=="},
        ),
        (
            {
                "extra": {
                    "connection_string": f"BlobEndpoint={PUBLIC['endpoint']}/;SharedAccessSignature=sig=s"
                }
            },
            {**PUBLIC, "sas_key": "sig=s"},
        ),
        (
            {
                "host": "acme.dfs.core.windows.net",
                "login": "app",
                "password": "s",
                "extra": {"tenant_id": "t"},
            },
            {**PUBLIC, "tenant_id": "t", "client_id": "app", "client_secret": "s"},
        ),
        ({"host": "acme", "extra": {"managed_identity_client_id": "m"}}, {"client_id": "m"}),
    ],
)
def test_each_way_to_sign_in_to_azure(set_connection, fields, options):
    pytest.importorskip("obstore")
    set_connection("azure", conn_type="wasb", **fields)
    found = Storage(access_of("azure")).options_for("abfss://container/key")
    found = {name.removeprefix("azure_storage_"): value for name, value in found.items()}
    assert found == {"account_name": "acme", "allow_http": "true", **options}


@pytest.fixture
def submit(dashboard, ray_connection, set_connection, gcs):
    set_connection("gcp", conn_type="google_cloud_platform", extra={"keyfile_dict": gcs.key})
    set_connection("azure", conn_type="wasb", host="http://127.0.0.1:9/acme", login="acme", password="hush")

    def submit(**arguments):
        given = {"task_id": "a", "model": "org/m", "input_column": "q", "ray_conn_id": "ray", **arguments}
        run = TaskRun(VLLMBatchInferenceOperator(**given, poll_interval=0.001), ds="2026-12-01")
        run.finish()
        return run, dashboard.job

    return submit


@pytest.mark.parametrize("forward", [False, True])
def test_google_and_azure_keys_leave_only_on_request_and_only_as_secrets(submit, gcs, forward):
    paths = {"input_path": "gs://bucket/in", "output_path": "abfss://container/out"}
    run, job = submit(**paths, gcp_conn_id="gcp", azure_conn_id="azure", forward_credentials=forward)
    sent = set(filter(None, job.files.get(SECRETS_FILE, {}).values()))
    assert sent == ({"hush", gcs.key} if forward else set())
    assert job.request["azure"]["endpoint"] == "http://127.0.0.1:9/acme"
    assert run.xcom["rayllm_run"]["azure_conn_id"] == "azure"
    assert "hush" not in json.dumps([job.body, job.request, run.xcom, run.log.getvalue()])


def test_paths_may_be_airflows_objects_and_bring_their_connections(submit):
    azure = "abfss://container@acme.dfs.core.windows.net"
    _, job = submit(
        input_path=[ObjectStoragePath("gs://gcp@bucket/in") / "dt={{ ds }}", ObjectStoragePath("file:///in")],
        output_path=Asset(f"{azure}/out/dt={{{{ ds }}}}"),
        reuse_from=Asset("old", uri=ObjectStoragePath("abfs://container/old", conn_id="azure")),
        checkpoint_config=CheckpointConfig(ObjectStoragePath("gs://bucket/saved", conn_id="gcp")),
        lora_config=LoRAConfig(ObjectStoragePath("abfss://azure@container/adapter")),
    )
    run = job.request["run"]
    assert run["input_path"] == ["gs://bucket/in/dt=2026-12-01", "/in"]
    assert (run["output_path"], run["reuse_from"]) == (
        f"{azure}/out/dt=2026-12-01",
        ["abfss://container/old"],
    )
    assert run["checkpoint_config"]["path"] == "gs://bucket/saved"
    assert run["lora_config"]["path"] == "abfss://container/adapter"
    assert job.request["origin"].items() >= {"gcp_conn_id": "gcp", "azure_conn_id": "azure"}.items()


def test_a_path_that_leaves_its_place_in_doubt_is_refused(submit):
    with pytest.raises(Exception, match="one connection for each cloud"):
        submit(input_path="gs://other@bucket/in", output_path="gs://gcp@bucket/out")
    with pytest.raises(ConfigError, match="'replies' is only a name"):
        submit(input_path="/in", output_path=Asset("replies"))
    with pytest.raises(ConfigError, match="abfss://CONNECTION@BUCKET/KEY"):  # Airflow misreads this form
        submit(input_path="/in", output_path=ObjectStoragePath("abfss://c@acme.dfs.core.windows.net/out"))


@pytest.mark.usefixtures("ray_connection")
@pytest.mark.parametrize("cloud", ["gcs", pytest.param("azurite", marks=pytest.mark.slow)])
def test_the_sensor_the_hook_and_a_retry_reach_an_output(request, job, dashboard, set_connection, cloud):
    store = request.getfixturevalue(cloud)
    if cloud == "gcs":
        set_connection("store", conn_type="google_cloud_platform", extra={"keyfile_dict": store.key})
        output, argument = ObjectStoragePath("gs://store@bucket/out"), "gcp_conn_id"
    else:
        text = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={store.endpoint}"
        set_connection("store", conn_type="wasb", extra={"connection_string": text})
        output, argument = ObjectStoragePath(f"abfss://store@{store.name}/out"), "azure_conn_id"
    job.write(2)
    job.succeed(access=store.access, output_path=f"{store.url}/out")

    for path, named in [(output, {}), (f"{store.url}/out", {argument: "store"})]:
        sensor = PartitionCheckpointSensor(task_id="wait", output_path=path, **named)
        assert sensor.poke({}).xcom_value["rows_total"] == 2
        assert CheckpointHook(**named).get_partition(path)["state"] == "complete"
    TaskRun(
        RetryFailedShardsOperator(task_id="a", output_path=output, ray_conn_id="ray", poll_interval=0.001)
    ).finish()
    assert dashboard.job.request["origin"][argument] == "store"
