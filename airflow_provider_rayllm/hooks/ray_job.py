"""The connection type ``rayllm``: a Ray dashboard, its token and its TLS settings."""

from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from airflow.providers.common.compat.sdk import BaseHook

from airflow_provider_rayllm.client.cluster.api import Cluster, ClusterError, JobsApi
from airflow_provider_rayllm.client.cluster.submit import check_version
from airflow_provider_rayllm.client.cluster.watch import stop_job
from airflow_provider_rayllm.errors import ConfigError, RayLLMError
from airflow_provider_rayllm.hooks._access import as_flag, get_connection, url_of
from airflow_provider_rayllm.provider_info import FIELD_BEHAVIOUR


class RayJobHook(BaseHook):
    """Look at and stop the jobs of a Ray cluster, over its REST API. Ray need not be installed.

    :param ray_conn_id: A connection of type ``rayllm``.
    """

    conn_name_attr = "ray_conn_id"
    default_conn_name = "rayllm_default"
    conn_type = "rayllm"
    hook_name = "vLLM on Ray"

    def __init__(self, ray_conn_id: str = default_conn_name, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ray_conn_id = ray_conn_id

    @classmethod
    def get_ui_field_behaviour(cls) -> dict[str, Any]:
        """For Airflow 3.1. Later versions read the provider's info."""
        return {name.replace("-", "_"): value for name, value in FIELD_BEHAVIOUR.items()}

    def test_connection(self) -> tuple[bool, str]:
        try:
            with JobsApi(self._cluster) as api:
                version = api.ray_version()
                api.job("rayllm-connection-test")  # a proxy may let anyone ask for the version
            check_version(version)
        except RayLLMError as error:
            return False, str(error)
        return True, f"Connected to Ray {version}."

    def get_job_status(self, submission_id: str) -> str | None:
        """PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED; ``None`` if the cluster does not know the job."""
        with JobsApi(self._cluster) as api:
            job = api.job(submission_id)
        return job.state if job else None

    def get_job_logs(self, submission_id: str) -> str:
        """The whole log, which can be large."""
        with JobsApi(self._cluster) as api:
            job = api.job(submission_id)
            if job is None:
                raise ClusterError(f"The cluster does not know the job {submission_id!r}.")
            return api.whole_log(job)

    def stop_job(self, submission_id: str) -> bool:
        """Stop a job and wait up to half a minute. Returns whether it has ended."""
        with JobsApi(self._cluster) as api:
            job = api.job(submission_id)
            return job is None or stop_job(api, submission_id, job.metadata)

    @cached_property
    def _cluster(self) -> Cluster:
        return cluster_of(self.ray_conn_id)


def cluster_of(conn_id: str) -> Cluster:
    connection = get_connection(conn_id)
    if not connection.host:
        raise ConfigError(f"The connection {conn_id!r} has no host. Give the dashboard's address.")
    extra = {name: value for name, value in connection.extra_dejson.items() if value not in (None, "")}
    verify = as_flag(extra.get("verify", True))
    try:
        timeout = float(extra.get("timeout", Cluster.timeout))
    except (TypeError, ValueError):
        timeout = 0
    if not timeout > 0:
        raise ConfigError(f"The timeout of the connection {conn_id!r} must be a number of seconds.")
    address = url_of(connection, default_port=8265)
    public_address = extra.get("public_url")
    if public_address and urlsplit(public_address).scheme not in ("http", "https"):
        raise ConfigError(f"The public_url of the connection {conn_id!r} must start with http.")
    return Cluster(
        address,
        connection.password or None,
        verify=extra.get("ca_file", True) if verify is True else verify,
        client_cert=extra.get("client_cert"),
        client_key=extra.get("client_key"),
        timeout=timeout,
        python=extra.get("python", Cluster.python),
        public_address=public_address,
    )
