"""What AWS and the servers like it each do in their own way."""

import json
import os
import time
from pathlib import Path

import pytest
from botocore import UNSIGNED

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage import s3
from airflow_provider_rayllm.io.storage.proof import prove_conditional_writes
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.storage.store import ABSENT, RefusedError, WriteConflictError
from airflow_provider_rayllm.planner.scans import Scans
from airflow_provider_rayllm.runtime import attempt
from airflow_provider_rayllm.spec.access import AssumedRole, S3Settings
from tests.support.http_server import serve
from tests.support.s3 import KEY_ID, LIMITED_KEY_ID, SECRET, Bucket

pytestmark = pytest.mark.slow


def watched(access, change=lambda headers: None):
    """A store, and the headers that it sends by the name of the call. `change` plays an odd server."""
    store, sent = s3.S3Store(access), {}

    def note(request, event_name, **_):
        sent[event_name.rpartition(".")[2]] = {
            name.lower(): value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
        }
        change(request.headers)

    store._client.meta.events.register("before-send.s3", note)
    return store, sent


def test_jobs_run_under_the_manuals_least_policy(job, seaweed_endpoint):
    bucket = Bucket(seaweed_endpoint, "support")
    bucket.client.create_bucket(Bucket="support")
    page = (Path(__file__).parents[3] / "docs" / "stores.md").read_text()
    policy = json.loads(page.split("### The least policy")[1].split("```")[1].removeprefix("json"))
    policy["Statement"] = [{**statement, "Principal": "*"} for statement in policy["Statement"]]
    policy["Statement"][0]["Resource"].append("arn:aws:s3:::support/*")  # SeaweedFS adds the prefix to it
    bucket.client.put_bucket_policy(Bucket="support", Policy=json.dumps(policy))
    for key in ("tickets/dt=1/a.jsonl", "private/a.jsonl"):
        bucket.client.put_object(Bucket="support", Key=key, Body=b'{"question": "a"}\n')
    access = bucket.access
    access.secrets.aws_access_key_id = LIMITED_KEY_ID

    def run(source, output="replies", **settings):
        paths = {"input_path": f"s3://support/{source}", "output_path": f"s3://support/{output}"}
        return job.run(access=access, **paths, **settings)

    for source, output in [("tickets", "replies"), ("tickets/*/*.jsonl", "replies/glob")]:
        assert (run(source, output).error, run(source, output).rows_resumed) == (None, 1)
    assert run("tickets/dt=1/a.jsonl", "replies/dt=1", overwrite=True, template="Q: {input}").error is None
    assert "There is no input" in run("tickets/dt=2").error
    assert "Check the credentials and the bucket's policy" in run("private").error
    assert "Check the credentials and the bucket's policy" in run("tickets", "tickets/out").error
    with pytest.raises(RefusedError, match="403"):
        Storage(access).stat("s3://support/private/a.jsonl")


@pytest.mark.parametrize("takes_quotes", [False, True])
def test_a_server_may_take_an_etag_only_with_or_only_without_quotes(moto_s3, takes_quotes):
    def compare_as_text(headers):
        if "If-Match" in headers and (b'"' in headers["If-Match"]) != takes_quotes:
            headers["If-Match"] = b"another"

    path = f"{moto_s3.url}/a"
    prove_conditional_writes(watched(moto_s3.access, compare_as_text)[0], moto_s3.url)
    store, _ = watched(moto_s3.access, compare_as_text)
    store.delete(path, store.write(path, b"one"))
    assert store.stat(path) is None


@pytest.mark.parametrize(("header", "plans_slowly"), [("If-Match", False), ("If-None-Match", True)])
def test_a_server_that_ignores_a_condition_is_refused_before_any_engine(
    job, moto_s3, mocker, header, plans_slowly
):
    if plans_slowly:  # engines then start before anything is claimed
        scan = Scans.read
        mocker.patch.object(attempt, "_QUICK_PLAN_SECONDS", 0.01)
        mocker.patch.object(Scans, "read", lambda *given: time.sleep(0.2) or scan(*given))
    store, _ = watched(moto_s3.access, lambda headers: headers.pop(header, None))
    mocker.patch.object(s3, "S3Store", return_value=store)
    job.write(2)
    assert "does not honour conditional writes" in job.fail(output_path=f"{moto_s3.url}/out").error
    assert (job.model.starts(), store.list_tree(moto_s3.url)) == (0, [])


def test_extra_arguments_go_to_the_calls_that_take_them(moto_s3):
    access, path = moto_s3.access, f"{moto_s3.url}/a"
    access.s3.extra_args = {
        "ServerSideEncryption": "aws:kms",
        "SSEKMSKeyId": "alias/replies",
        "ACL": "bucket-owner-full-control",
        "RequestPayer": "requester",
        "ChecksumAlgorithm": "SHA256",
    }
    store, sent = watched(access)
    version = store.write(path, b"one", ABSENT)
    assert store.read(path) == (b"one", version)
    assert moto_s3.client.head_object(Bucket=moto_s3.name, Key="a")["SSEKMSKeyId"] == "alias/replies"
    store.delete(store.list_tree(moto_s3.url)[0].path, version)
    assert [headers["x-amz-request-payer"] for headers in sent.values()] == ["requester"] * 5
    assert {"x-amz-acl", "x-amz-checksum-sha256"} <= sent["PutObject"].keys()
    with pytest.raises(ConfigError, match="SSEKMSKeyId"):
        S3Settings.parse({"extra_args": {"SSECustomerKey": "a secret"}})


def test_config_kwargs_and_boto3s_variables_win_over_our_defaults(moto_s3, monkeypatch):
    monkeypatch.setenv("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_supported")
    access = moto_s3.access
    access.s3.config_kwargs = {"read_timeout": 5, "signature_version": "unsigned"}
    config = s3.S3Store(access)._client.meta.config
    assert (config.read_timeout, config.signature_version) == (5, UNSIGNED)
    assert config.request_checksum_calculation == "when_required"
    assert config.response_checksum_validation == "when_supported"
    access.s3.config_kwargs = {"timeout": 5}
    with pytest.raises(ConfigError, match=r"config_kwargs.*timeout"):
        s3.S3Store(access)


def test_a_file_too_large_for_one_put_goes_in_parts_under_the_same_conditions(seaweed_s3, mocker):
    mocker.patch.multiple(s3, _LARGEST_PUT=5 * 2**20, _PART_BYTES=5 * 2**20)
    (store, sent), path, data = watched(seaweed_s3.access), f"{seaweed_s3.url}/a", os.urandom(6 * 2**20)
    first = store.write(path, data, ABSENT)
    second = store.write(path, data[1:], first)
    for outdated in (ABSENT, first):
        with pytest.raises(WriteConflictError):
            store.write(path, data[2:], outdated)
    assert store.read(path) == (data[1:], second)
    assert "PutObject" not in sent
    assert not seaweed_s3.client.list_multipart_uploads(Bucket=seaweed_s3.name).get("Uploads")


def with_a_role(bucket, seconds_left, sts):
    access = bucket.access
    access.secrets.aws_role = AssumedRole(
        arguments={"RoleArn": "arn:aws:iam::123456789012:role/batch", "RoleSessionName": "test"},
        expires_at=time.time() + seconds_left,
        sts_endpoint_url=sts,
        source_keys={"aws_access_key_id": "source-id", "aws_secret_access_key": SECRET},
    )
    return access


@pytest.mark.parametrize(("seconds_left", "key_id"), [(3000, KEY_ID), (30, "ASIA"), (-30, "ASIA")])
def test_a_roles_keys_are_renewed_before_they_run_out(moto_s3, seconds_left, key_id):
    store, sent = watched(with_a_role(moto_s3, seconds_left, moto_s3.endpoint))
    store.write(f"{moto_s3.url}/a", b"")
    assert f"Credential={key_id}" in sent["PutObject"]["authorization"]
    assert store.options_for(moto_s3.url)["aws_access_key_id"].startswith(key_id)


def test_a_role_that_cannot_be_renewed_is_named(moto_s3):
    denied = b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"
    with serve(lambda _: (403, denied)) as sts, pytest.raises(RefusedError, match="role/batch ran out"):
        Storage(with_a_role(moto_s3, 0, f"http://127.0.0.1:{sts.port}")).stat(f"{moto_s3.url}/a")
