"""boto3's session and client for an `Access`."""

import os
from datetime import UTC, datetime
from functools import partial
from typing import Any

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.store import RefusedError
from airflow_provider_rayllm.spec.access import Access, AssumedRole, S3Settings

_CONFIG = {
    # `Storage` does the waiting, since boto3's cannot be cut short.
    "retries": {"mode": "standard", "total_max_attempts": 2},
    "connect_timeout": 10,
    "read_timeout": 60,
    "max_pool_connections": 64,
}
# Many S3-compatible servers reject the newer trailing checksums. Our files carry their own.
_CHECKSUM_MODES = ("request_checksum_calculation", "response_checksum_validation")


def session_for(access: Access) -> Any:
    secrets = access.secrets
    keys = (secrets.aws_access_key_id, secrets.aws_secret_access_key, secrets.aws_session_token)
    core = _core_session(access)
    if role := secrets.aws_role:
        # botocore has no public way to give a session keys that renew themselves.
        core._credentials = RefreshableCredentials(
            *keys,
            expiry_time=datetime.fromtimestamp(role.expires_at, UTC),
            refresh_using=partial(_assume, role, access),
            method="sts-assume-role",
            advisory_timeout=120,
            mandatory_timeout=60,
        )
    elif secrets.aws_access_key_id:
        core.set_credentials(*keys)
    return boto3.Session(botocore_session=core)


def s3_client(session: Any, settings: S3Settings) -> Any:
    checksums = {mode: "when_required" for mode in _CHECKSUM_MODES if f"AWS_{mode.upper()}" not in os.environ}
    config = _CONFIG | checksums | settings.config_kwargs
    if config.get("signature_version") == "unsigned":
        config["signature_version"] = UNSIGNED
    try:
        return session.client(
            "s3",
            endpoint_url=settings.endpoint_url,
            region_name=settings.region_name,
            verify=settings.verify,
            config=Config(**config),
        )
    except (TypeError, ValueError, BotoCoreError) as error:
        raise ConfigError(f"boto3 refuses the S3 settings or config_kwargs: {error}") from None


def _core_session(access: Access) -> Any:
    core = botocore.session.get_session()
    if not access.use_instance_metadata:
        core.get_component("credential_provider").remove("iam-role")
    return core


def _assume(role: AssumedRole, access: Access) -> dict[str, str]:
    sts = _core_session(access).create_client(
        "sts",
        endpoint_url=role.sts_endpoint_url,
        region_name=access.s3.region_name,
        verify=access.s3.verify,
        config=Config(**_CONFIG, proxies=access.s3.config_kwargs.get("proxies")),
        **role.source_keys,
    )
    try:
        keys = sts.assume_role(**role.arguments)["Credentials"]
    except (NoCredentialsError, ClientError) as error:
        if isinstance(error, ClientError) and error.response["ResponseMetadata"]["HTTPStatusCode"] != 403:
            raise
        who = "the connection's keys" if role.source_keys else "this node's own identity"
        raise RefusedError(
            f"The keys of {role.arguments['RoleArn']} ran out, and {who} cannot assume the role again. "
            "The next try resumes with new ones. For an unbroken job, let the role trust the cluster's "
            "identity, or give the connection keys that it trusts."
        ) from None
    return {
        "access_key": keys["AccessKeyId"],
        "secret_key": keys["SecretAccessKey"],
        "token": keys["SessionToken"],
        "expiry_time": keys["Expiration"].isoformat(),
    }
