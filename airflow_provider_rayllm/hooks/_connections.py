"""The connections of one task."""

import re
from collections.abc import Callable
from typing import Any

from airflow.providers.common.compat.sdk import Connection

from airflow_provider_rayllm.client.cluster.prepare import add_local_aws_keys
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.hooks._access import get_connection
from airflow_provider_rayllm.hooks._clouds import add_aws, add_azure, add_google
from airflow_provider_rayllm.hooks._postgres import libpq_parameters
from airflow_provider_rayllm.io.storage.paths import normalize, scheme_of
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.base import Settings, path_text

_READERS = {"aws_conn_id": add_aws, "gcp_conn_id": add_google, "azure_conn_id": add_azure}
_BY_SCHEME = {"s3": "aws_conn_id", "gs": "gcp_conn_id", "abfss": "azure_conn_id"}
# How an ObjectStoragePath prints. In Azure's own container@account.dfs.core.windows.net, the host has dots.
_WITH_A_CONNECTION = re.compile(r"(?!(?:abfs|wasb)s?://[^/]*@[^/@]*\.)(\w+://)([^/@]+)@(.*)")


class StoreConnections(Settings):
    """Names only, so they can be stored with the output."""

    aws_conn_id: str | None = None
    gcp_conn_id: str | None = None
    azure_conn_id: str | None = None

    def take_from(self, paths: Any) -> Any:
        """A path, or a structure of them, as plain text. The connections that they name become ours."""
        if isinstance(paths, dict):
            return {name: self.take_from(path) for name, path in paths.items()}
        if isinstance(paths, list | tuple):
            return [self.take_from(path) for path in paths]
        path = path_text(paths)
        if not (isinstance(path, str) and (match := _WITH_A_CONNECTION.fullmatch(path))):
            return path
        path, conn_id = match[1] + match[3], match[2]
        if field := _BY_SCHEME.get(scheme_of(normalize(path))):
            if (other := getattr(self, field)) not in (None, conn_id):
                raise ConfigError(
                    f"{path} names the connection {conn_id!r}, and {field} or another path names {other!r}. "
                    "A task has one connection for each cloud: use one that reaches both."
                )
            setattr(self, field, conn_id)
        return path

    def store_access(
        self, find: Callable[[str], Connection] = get_connection, keys_of: tuple[str, ...] = (*_READERS,)
    ) -> Access:
        access = Access()
        for field, read in _READERS.items():
            if conn_id := getattr(self, field):
                read(access, find(conn_id), field in keys_of)
        return access

    def storage(self) -> Storage:
        return Storage(self.store_access())


class OutputConnections(StoreConnections):
    """All that publishing takes."""

    postgres_conn_id: str | None = None

    def with_postgres(self, access: Access) -> Access:
        if self.postgres_conn_id:
            access.secrets.postgres = libpq_parameters(get_connection(self.postgres_conn_id))
        return access


class Connections(OutputConnections):
    ray_conn_id: str | None = None
    forward_credentials: bool = False
    forward_aws_credentials: bool = False
    hf_conn_id: str | None = None
    endpoint_conn_id: str | None = None

    def as_origin(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.changed_fields().items()}

    def access(self) -> Access:
        """What the job is given. A cloud's keys leave this machine only on request."""
        if self.forward_credentials or not self.ray_conn_id:
            access = self.store_access()
        else:
            access = self.store_access(keys_of=("aws_conn_id",) if self.forward_aws_credentials else ())
        forwards_aws = self.forward_aws_credentials or (self.forward_credentials and self.aws_conn_id)
        if self.ray_conn_id and forwards_aws and not access.secrets.aws_access_key_id:
            add_local_aws_keys(access.secrets)
        if self.hf_conn_id:
            access.secrets.hf_token = get_connection(self.hf_conn_id).password or None
        if self.endpoint_conn_id:
            access.secrets.endpoint_api_key = get_connection(self.endpoint_conn_id).password or None
        return self.with_postgres(access)
