"""Google Cloud Storage."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import obstore.store

from airflow_provider_rayllm.io.storage.objects import ObjectStore
from airflow_provider_rayllm.io.storage.store import FileInfo, no_credentials
from airflow_provider_rayllm.spec.access import check_google_key

_KEY_FILE_VARIABLES = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_APPLICATION_CREDENTIALS",
)
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"


class GCSStore(ObjectStore):
    def _config(self, bucket: str) -> dict[str, str]:
        if key := self._access.secrets.google_service_account_key:
            check_google_key(key, "The Google connection")
            return {"google_service_account_key": key}
        if not (_finds_keys() or self._access.use_instance_metadata):
            raise no_credentials(bucket, "gcp_conn_id or GOOGLE_APPLICATION_CREDENTIALS")
        return {}

    def _connect(self, bucket: str, **options: Any) -> Any:
        return obstore.store.GCSStore(bucket.removeprefix("gs://"), **options)

    def fingerprint(self, info: FileInfo) -> str:
        return info.version


def _finds_keys() -> bool:
    """Where obstore looks for them. It raises if they are of a kind that obstore cannot use."""
    if os.environ.get("GOOGLE_BEARER_TOKEN"):
        return True
    if key := os.environ.get("GOOGLE_SERVICE_ACCOUNT_KEY"):
        check_google_key(key, "GOOGLE_SERVICE_ACCOUNT_KEY")
        return True
    named = next(filter(None, map(os.environ.get, _KEY_FILE_VARIABLES)), None)
    file = Path(named or os.path.expanduser(_GCLOUD_LOGIN))
    with suppress(OSError):  # obstore names a file that it cannot read
        check_google_key(file.read_text(errors="replace"), str(file), "authorized_user")
    return bool(named) or os.path.exists(file)
