"""Each cloud's connection, read as its own provider reads it. That provider need not be installed."""

import json
import re
import time
from pathlib import Path
from typing import Any

from airflow.providers.common.compat.sdk import Connection

from airflow_provider_rayllm.client.cluster.prepare import add_local_aws_keys
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.hooks._access import as_flag, url_of
from airflow_provider_rayllm.spec.access import (
    Access,
    AssumedRole,
    AzureSettings,
    S3Settings,
    Secrets,
    check_google_key,
)

_AzureLogin = tuple[AzureSettings, dict[str, str | None]]
_AWS_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_OTHER_GOOGLE_LOGINS = (
    *("impersonation_chain", "key_secret_name", "credential_config_file", "idp_issuer_url", "is_anonymous"),
)


def add_aws(access: Access, connection: Connection, with_keys: bool) -> None:
    """Whatever the connection leaves out, boto3 finds where it runs."""
    extra = connection.extra_dejson
    for_s3 = _service_config(extra, "s3")
    access.s3 = S3Settings.parse(
        {
            "endpoint_url": for_s3.get("endpoint_url") or extra.get("endpoint_url") or None,
            "region_name": extra.get("region_name") or None,
            "verify": as_flag(extra.get("verify")),
            "config_kwargs": extra.get("config_kwargs") or {},
            "extra_args": for_s3.get("extra_args") or {},
        }
    )
    if not with_keys:
        return
    secrets = access.secrets
    for name in _AWS_KEYS:
        setattr(secrets, name, extra.get(name) or None)
    if connection.login and connection.password:
        secrets.aws_access_key_id, secrets.aws_secret_access_key = connection.login, connection.password
    if not secrets.aws_access_key_id and extra.get("profile_name"):
        add_local_aws_keys(secrets, extra["profile_name"])
    if extra.get("role_arn"):
        _assume_role(secrets, connection.conn_id, extra)


def _service_config(extra: dict[str, Any], service: str) -> dict[str, Any]:
    return (extra.get("service_config") or {}).get(service) or {}


def _assume_role(secrets: Secrets, conn_id: str, extra: dict[str, Any]) -> None:
    try:
        from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
    except ImportError:
        raise ConfigError(
            f"The connection {conn_id!r} names a role. Install apache-airflow-providers-amazon to assume it."
        ) from None
    if extra.get("assume_role_method") in (None, "", "assume_role"):
        arguments = {"RoleSessionName": "rayllm", **(extra.get("assume_role_kwargs") or {})}
        secrets.aws_role = AssumedRole(
            arguments={**arguments, "RoleArn": extra["role_arn"]},
            expires_at=time.time() + arguments.get("DurationSeconds", 3600),
            sts_endpoint_url=_service_config(extra, "sts").get("endpoint_url"),
            source_keys=secrets.model_dump(include=set(_AWS_KEYS), exclude_none=True),
        )
    keys = AwsBaseHook(aws_conn_id=conn_id, client_type="s3").get_credentials()
    secrets.aws_access_key_id, secrets.aws_secret_access_key = keys.access_key, keys.secret_key
    secrets.aws_session_token = keys.token


def add_google(access: Access, connection: Connection, with_keys: bool) -> None:
    if not with_keys:
        return
    extra, name = _extras(connection), repr(connection.conn_id)
    for field in _OTHER_GOOGLE_LOGINS:
        if as_flag(extra.get(field)):
            raise ConfigError(
                f"The connection {name} uses {field}, which a job cannot. Give it keyfile_dict or key_path, "
                "or give the cluster that identity and forward no credentials."
            )
    try:
        key = extra.get("keyfile_dict") or (extra.get("key_path") and Path(extra["key_path"]).read_text())
        if key:
            access.secrets.google_service_account_key = json.dumps(
                json.loads(key) if isinstance(key, str) else key
            )
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the JSON key of the connection {name}: {error}") from None
    if key := access.secrets.google_service_account_key:
        check_google_key(key, f"The connection {name}")


def add_azure(access: Access, connection: Connection, with_keys: bool) -> None:
    extra = _extras(connection)
    read = _from_connection_string if "connection_string" in extra else _from_azure_fields
    settings, keys = read(connection, extra)
    if endpoint := settings.endpoint:
        endpoint = endpoint if "://" in endpoint else f"https://{endpoint}"
        settings.endpoint = endpoint.replace(".dfs.", ".blob.", 1).rstrip("/")
        if named := re.search(r"://(\w+)\.(\w+\.)?blob\.", settings.endpoint):
            settings.account_name = named[1]
    access.azure = settings
    if with_keys:
        for name, value in keys.items():
            setattr(access.secrets, f"azure_{name}", value or None)
    elif settings.tenant_id:  # without its secret, the principal's id would only hide the cluster's own
        settings.tenant_id = settings.client_id = None


def _from_connection_string(connection: Connection, extra: dict[str, Any]) -> _AzureLogin:
    parts = {name.lower(): value for name, value in re.findall(r"(\w+)=([^;]*)", extra["connection_string"])}
    account, suffix = parts.get("accountname"), parts.get("endpointsuffix", "core.windows.net")
    endpoint = parts.get("blobendpoint") or (account and f"{account}.blob.{suffix}")
    keys = {"account_key": parts.get("accountkey"), "sas_token": parts.get("sharedaccesssignature")}
    if not any(keys.values()):
        raise ConfigError(
            f"The connection string of {connection.conn_id!r} has no AccountKey or SharedAccessSignature."
        )
    return AzureSettings(account_name=account, endpoint=endpoint), keys


def _from_azure_fields(connection: Connection, extra: dict[str, Any]) -> _AzureLogin:
    login, password, host = connection.login or None, connection.password, connection.host or ""
    address, _, token = extra.get("sas_token", "").rpartition("?")
    settings = AzureSettings(
        account_name=extra.get("account_name"),
        endpoint="/".join(address.split("/")[:3]) or extra.get("account_url"),
    )
    if "." in host or "://" in host:
        settings.endpoint = settings.endpoint or (url_of(connection) if "://" in host else host)
    else:
        settings.account_name = settings.account_name or host or None
    if "tenant_id" in extra:
        settings.tenant_id, settings.client_id = extra["tenant_id"], login
        return settings, {"client_secret": password}
    settings.account_name = settings.account_name or login
    settings.client_id = extra.get("managed_identity_client_id")
    key = extra.get("shared_access_key") or token or password or extra.get("account_key") or ""
    return settings, {"sas_token" if "sig=" in key else "account_key": key}  # people put either in each field


def _extras(connection: Connection) -> dict[str, Any]:
    """Older forms stored each as ``extra__TYPE__name``."""
    return {name.rpartition("__")[2]: value for name, value in connection.extra_dejson.items() if value}
