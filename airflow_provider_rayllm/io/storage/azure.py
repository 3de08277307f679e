"""Azure Blob Storage and Data Lake Storage: ``abfss://container@account.dfs.core.windows.net/key``."""

import hashlib
import os
import re
from typing import Any

import obstore.store

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.objects import ObjectStore
from airflow_provider_rayllm.io.storage.store import FileInfo, no_credentials

_KEY_VARIABLES = (
    *(f"AZURE_STORAGE_{name}" for name in ("ACCOUNT_KEY", "ACCESS_KEY", "SAS_KEY", "SAS_TOKEN", "TOKEN")),
    *("AZURE_CLIENT_SECRET", "AZURE_STORAGE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"),
    "AZURE_USE_AZURE_CLI",
)
_HOST = re.compile(
    r"(\w+)\.(?:dfs|blob)\.(core\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)|fabric\.microsoft\.com)"
)
_HASHED_AT_ONCE = 16 * 2**20


class AzureStore(ObjectStore):
    def _config(self, bucket: str) -> dict[str, str]:
        settings, secrets, host = self._access.azure, self._access.secrets, bucket.partition("@")[2]
        named = _HOST.fullmatch(host)
        if host and not named:  # a row can name an adapter's path, and the host would get our token
            raise ConfigError(f"{host} is not a host of Azure Storage. Give another in the connection.")
        account = named[1] if named else settings.account_name or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
        if not account:
            raise ConfigError(
                f"{bucket} names no storage account. Write {bucket}@ACCOUNT.dfs.core.windows.net, or name it "
                "in the connection or in AZURE_STORAGE_ACCOUNT_NAME."
            )
        config = {"account_name": account, "tenant_id": settings.tenant_id, "client_id": settings.client_id}
        keys = {"client_secret": secrets.azure_client_secret}
        if named and named[2] != "core.windows.net":
            config["endpoint"] = f"https://{account}.blob.{named[2]}"
        if settings.account_name in (None, account):  # one account's keys are never shown to another
            keys |= {"account_key": secrets.azure_account_key, "sas_key": secrets.azure_sas_token}
            config["endpoint"] = settings.endpoint or config.get("endpoint")
        if not any(
            [*keys.values(), *map(os.environ.get, _KEY_VARIABLES), self._access.use_instance_metadata]
        ):
            raise no_credentials(bucket, f"azure_conn_id or AZURE_STORAGE_ACCOUNT_KEY for {account}")
        return {f"azure_storage_{name}": value for name, value in (config | keys).items() if value}

    def _connect(self, bucket: str, **options: Any) -> Any:
        return obstore.store.AzureStore(bucket.removeprefix("abfss://").partition("@")[0], **options)

    def fingerprint(self, info: FileInfo) -> str:
        """Azure's ETag changes with every write, even of the same bytes."""
        digest = hashlib.sha256()
        with self.open(info.path) as file:
            while piece := file.read(_HASHED_AT_ONCE):
                digest.update(piece)
        return digest.hexdigest()
