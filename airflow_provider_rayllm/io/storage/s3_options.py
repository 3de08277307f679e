"""An S3 connection in deltalake's words, which does not go through boto3."""

import os
import re
from pathlib import Path
from typing import Any

from botocore.exceptions import NoCredentialsError

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.store import LACKS_HEADERS
from airflow_provider_rayllm.spec.access import S3Settings

_WITHOUT_AN_OPTION = {"ACL", "SSEKMSEncryptionContext", "StorageClass", "Tagging"}


def options_like(listing: Any, session: Any, settings: S3Settings) -> dict[str, str]:
    """``listing`` is a request of boto3's that the bucket has answered, and so has its address and region."""
    address, extra = listing.url.partition("?")[0].rstrip("/"), settings.extra_args
    signed = re.search(rb"/([^/]+)/[^/]+/aws4_request", listing.headers.get("Authorization", b""))
    options = {
        **_keys(session, settings),
        **_network(settings, address),
        "aws_region": signed[1].decode() if signed else settings.region_name or "us-east-1",
        # With this style the address is taken as it is, wherever it has the bucket's name.
        "aws_virtual_hosted_style_request": "true",
        "aws_endpoint_url": address,
        "aws_endpoint_url_s3": address,  # or the variable of that name would win
        "aws_server_side_encryption": extra.get("ServerSideEncryption"),
        "aws_sse_kms_key_id": extra.get("SSEKMSKeyId"),
        "aws_sse_bucket_key_enabled": extra.get("BucketKeyEnabled") and "true",
        "aws_checksum_algorithm": extra.get("ChecksumAlgorithm") and "sha256",
        "aws_request_payer": extra.get("RequestPayer") and "true",
        "allow_http": "true",
        LACKS_HEADERS: extra.keys() & _WITHOUT_AN_OPTION and "true",
    }
    return {name: value for name, value in options.items() if value}


def _keys(session: Any, settings: S3Settings) -> dict[str, Any]:
    if settings.config_kwargs.get("signature_version") == "unsigned":
        return {"aws_skip_signature": "true"}
    if not (credentials := session.get_credentials()):
        raise NoCredentialsError
    keys = credentials.get_frozen_credentials()
    return {
        "aws_access_key_id": keys.access_key,
        "aws_secret_access_key": keys.secret_key,
        "aws_session_token": keys.token,
    }


def _network(settings: S3Settings, address: str) -> dict[str, Any]:
    config, scheme = settings.config_kwargs, address.partition(":")[0]
    proxy, of_the_proxy = (config.get("proxies") or {}).get(scheme), config.get("proxies_config") or {}
    if config.get("client_cert") or of_the_proxy.get("proxy_client_cert"):
        raise ConfigError(
            "A Delta table on S3 cannot be reached with a client_cert, which deltalake has no option for. "
            "Use an address that asks for none, or an Iceberg table."
        )
    verify = os.environ.get("AWS_CA_BUNDLE") if settings.verify is None else settings.verify
    authority = proxy and of_the_proxy.get("proxy_ca_bundle")
    return {
        "allow_invalid_certificates": verify is False and "true",
        "certificate_path": scheme == "https" and isinstance(verify, str) and verify,
        "proxy_url": proxy,
        "proxy_ca_certificate": authority and Path(authority).read_text(),
    }
