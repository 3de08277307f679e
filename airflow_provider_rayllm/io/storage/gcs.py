"""Google Cloud Storage."""

import os
from typing import Any

import obstore.store

from airflow_provider_rayllm.io.storage.objects import ObjectStore
from airflow_provider_rayllm.io.storage.store import FileInfo, no_credentials

_KEY_VARIABLES = (
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH"),
    *("GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_BEARER_TOKEN"),
)
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"


class GCSStore(ObjectStore):
    def _config(self, bucket: str) -> dict[str, str]:
        if key := self._access.secrets.google_service_account_key:
            return {"google_service_account_key": key}
        has_keys = any(map(os.environ.get, _KEY_VARIABLES)) or os.path.exists(
            os.path.expanduser(_GCLOUD_LOGIN)
        )
        if not (has_keys or self._access.use_instance_metadata):
            raise no_credentials(bucket, "gcp_conn_id or GOOGLE_APPLICATION_CREDENTIALS")
        return {}

    def _connect(self, bucket: str, **options: Any) -> Any:
        return obstore.store.GCSStore(bucket.removeprefix("gs://"), **options)

    def fingerprint(self, info: FileInfo) -> str:
        return info.version
