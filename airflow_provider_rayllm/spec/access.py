"""How a job reaches its stores, the model hub, an endpoint and Postgres. Unlike the spec, never stored."""

import json
from typing import Any, Literal, Self

from pydantic import Field

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.base import Settings

S3Argument = Literal[
    "ACL",
    "BucketKeyEnabled",
    "ChecksumAlgorithm",
    "ChecksumMode",
    "ExpectedBucketOwner",
    "RequestPayer",
    "ServerSideEncryption",
    "SSEKMSEncryptionContext",
    "SSEKMSKeyId",
    "StorageClass",
    "Tagging",
]


class S3Settings(Settings):
    """What is left out comes from boto3's own configuration."""

    endpoint_url: str | None = None
    region_name: str | None = None
    verify: bool | str | None = None
    config_kwargs: dict[str, Any] = Field(default_factory=dict)
    """For botocore's ``Config``."""
    extra_args: dict[S3Argument, str | bool] = Field(default_factory=dict)
    """Each goes to the calls that take it."""


class AzureSettings(Settings):
    """What is left out comes from the path, or from the ``AZURE_*`` variables."""

    account_name: str | None = None
    endpoint: str | None = None
    tenant_id: str | None = None
    client_id: str | None = None


class StoreSettings(Settings):
    """The part of `Access` that is not secret."""

    s3: S3Settings = Field(default_factory=S3Settings)
    azure: AzureSettings = Field(default_factory=AzureSettings)
    use_instance_metadata: bool = True
    """Whether the cloud's metadata address may be asked for keys when there are no others."""

    def store_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in StoreSettings.model_fields}


class AssumedRole(Settings):
    """How to renew temporary AWS keys."""

    arguments: dict[str, Any]
    """Of STS's AssumeRole."""
    expires_at: float
    sts_endpoint_url: str | None = None
    source_keys: dict[str, str] = Field(default_factory=dict, repr=False)
    """Who assumes the role. With none, it is the node's own identity."""


class Secrets(Settings):
    """Never logged and never stored with the output."""

    aws_access_key_id: str | None = Field(None, repr=False)
    aws_secret_access_key: str | None = Field(None, repr=False)
    aws_session_token: str | None = Field(None, repr=False)
    aws_role: AssumedRole | None = None
    google_service_account_key: str | None = Field(None, repr=False)
    azure_account_key: str | None = Field(None, repr=False)
    azure_sas_token: str | None = Field(None, repr=False)
    azure_client_secret: str | None = Field(None, repr=False)
    hf_token: str | None = Field(None, repr=False)
    endpoint_api_key: str | None = Field(None, repr=False)
    postgres: dict[str, str] = Field(default_factory=dict, repr=False)
    """libpq's parameters, of which several can be secret."""

    def redact(self, text: str) -> str:
        role = self.aws_role.source_keys.values() if self.aws_role else ()
        login = (one for name, one in self.postgres.items() if name.endswith(("password", "secret", "_key")))
        for secret in [*dict(self).values(), *role, *login]:
            if secret and isinstance(secret, str):
                text = text.replace(secret, "***")
        return text


def check_google_key(key: str, where: str, *other_types: str) -> None:
    """obstore and deltalake know no federated or impersonated identity."""
    try:
        kind = json.loads(key).get("type", "service_account")
    except (ValueError, AttributeError):
        raise ConfigError(f"{where} is not a JSON key of Google's.") from None
    if kind not in ("service_account", *other_types):
        raise ConfigError(
            f"{where} holds credentials of the type {kind}, which a job cannot use. Give it the key of a "
            "service account, or none on machines that have an identity of their own."
        )


class Access(StoreSettings):
    secrets: Secrets = Field(default_factory=Secrets)
    retry_timeout: float = 0
    """Seconds for which a call waits out an outage. A job sets it to ``timeouts.storage``."""

    @classmethod
    def of(cls, settings: StoreSettings, secrets: Secrets) -> Self:
        return cls(**settings.store_settings(), secrets=secrets)
