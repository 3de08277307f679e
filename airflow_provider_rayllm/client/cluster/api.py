"""The Ray Jobs REST API. Ray's own client has no timeouts, and would need Ray on every Airflow worker."""

import ssl
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import urlsplit

import httpx
from pydantic import BaseModel, BeforeValidator, Field

from airflow_provider_rayllm.errors import ConfigError, RayLLMError

_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class ClusterError(RayLLMError):
    """The dashboard did not answer, or could not do what was asked."""


class ClusterRefusedError(ClusterError):
    """The dashboard turned down our token or our request, and would do so again."""

    retryable = False


@dataclass(frozen=True)
class Cluster:
    """How to reach a Ray dashboard, and how to start a driver there."""

    address: str
    token: str | None = field(default=None, repr=False)
    verify: bool | str = True
    """Whether to check the server's certificate, or the file of the authority to check it against."""
    client_cert: str | None = None
    client_key: str | None = None
    timeout: float = 30.0
    python: str = "python"
    job_environment: dict[str, str] = field(default_factory=dict)
    """Variables for the job. Every client of the dashboard can read them."""
    public_address: str | None = None
    """The dashboard as a browser reaches it, for links."""

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.address)
            is_http = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_http = False
        if "@" in self.address:
            raise ConfigError(
                "The Ray address would be logged with its password. Give a token apart from it."
            )
        if not is_http:
            raise ConfigError(
                f"Cannot use {self.address!r} as a Ray address. Give the dashboard's, such as "
                "http://ray-head:8265, and not that of ray:// or the GCS."
            )
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise ConfigError("The Ray token holds a line break or another character that HTTP cannot carry.")

    def job_url(self, submission_id: str) -> str:
        return f"{(self.public_address or self.address).rstrip('/')}/#/jobs/{submission_id}"


class RayJob(BaseModel, defer_build=True):
    """What Ray knows of a submission."""

    submission_id: str
    state: str = Field(alias="status")
    metadata: Annotated[dict[str, str], BeforeValidator(lambda given: given or {})] = {}
    message: str | None = None
    error_type: str | None = None
    exit_code: int | None = Field(None, alias="driver_exit_code")
    driver_node_id: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ("SUCCEEDED", "FAILED", "STOPPED")


class JobsApi(httpx.Client):
    """Each call has a timeout, and raises `ClusterError` if it fails."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        super().__init__(
            base_url=cluster.address,
            headers={"Authorization": f"Bearer {cluster.token.strip()}"} if cluster.token else {},
            verify=_tls_context(cluster),
            timeout=httpx.Timeout(cluster.timeout, connect=min(cluster.timeout, 10)),
            # A proxy from the environment must not see a token that is meant for this machine.
            trust_env=urlsplit(cluster.address).hostname not in _LOOPBACK,
        )

    def ray_version(self) -> str:
        return str(self._json(self._call("GET", "/api/version"), dict, "ray_version")["ray_version"])

    def jobs(self) -> list[RayJob]:
        listed = self._json(self._call("GET", "/api/jobs/"), list)
        return [RayJob.model_validate(job) for job in listed if job.get("submission_id")]

    def job(self, submission_id: str) -> RayJob | None:
        # A proxy also says 404, while the head behind it is down. Only Ray's own words mean "no such job".
        response = self._call("GET", f"/api/jobs/{submission_id}", expected="does not exist")
        return RayJob.model_validate(self._json(response, dict, "status")) if response.is_success else None

    def submit(
        self, submission_id: str, entrypoint: str, runtime_env: dict[str, Any], metadata: dict[str, str]
    ) -> bool:
        """False if the id is taken."""
        body = {
            "submission_id": submission_id,
            "entrypoint": entrypoint,
            "runtime_env": runtime_env,
            "metadata": metadata,
        }
        return self._call("POST", "/api/jobs/", json=body, expected="already exists").is_success

    def stop(self, submission_id: str) -> None:
        self._call("POST", f"/api/jobs/{submission_id}/stop", expected="does not exist")

    def upload(self, name: str, archive: bytes) -> str:
        """Store a zip file in the cluster unless it is there, and return its URI."""
        path = f"/api/packages/gcs/{name}"
        if not self._call("GET", path, expected="does not exist").is_success:
            self._call("PUT", path, content=archive)
        return f"gcs://{name}"

    def log_tail(self, job: RayJob, lines: int) -> str:
        query = {
            "node_id": job.driver_node_id,
            "filename": f"job-driver-{job.submission_id}.log",
            "lines": lines,
        }
        return self._call("GET", "/api/v0/logs/file", params=query).content.decode(errors="replace")

    def whole_log(self, job: RayJob) -> str:
        return str(self._json(self._call("GET", f"/api/jobs/{job.submission_id}/logs"), dict, "logs")["logs"])

    def _call(self, method: str, path: str, *, expected: str | None = None, **options: Any) -> httpx.Response:
        """A successful response, or a failed one whose text holds ``expected``."""
        dashboard = f"The Ray dashboard at {self.cluster.address}"
        try:
            response = self.request(method, path, **options)
            if response.status_code == 401 and "Authorization" in self.headers:
                response = self._without_the_token(method, path, **options) or response
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise ClusterRefusedError(
                    f"{dashboard} has a certificate that is not trusted ({error}). Give its authority's file."
                ) from None
            raise ClusterError(f"{dashboard} does not answer ({type(error).__name__}: {error}).") from None
        if response.status_code in (401, 403):
            problem = "refused the token" if self.cluster.token else "needs a token"
            raise ClusterRefusedError(
                f"{dashboard} {problem}. Put the cluster's token in the connection, or for the "
                "rayllm command in RAY_AUTH_TOKEN."
            )
        if response.is_success or (expected and expected in response.text):
            return response
        if response.text.lstrip().startswith("<"):  # Ray itself answers in plain text
            raise ClusterError(
                f"{dashboard} was not reached: a proxy before it answered {method} {path} with "
                f"{response.status_code} {response.reason_phrase}. Check that the cluster's head is up."
            )
        cause = (response.text.strip().splitlines() or [response.reason_phrase])[-1][:500]
        kind = ClusterRefusedError if response.status_code == 400 else ClusterError
        raise kind(f"{dashboard} answered {method} {path} with {response.status_code}: {cause}")

    def _without_the_token(self, method: str, path: str, **options: Any) -> httpx.Response | None:
        """A Ray that takes no tokens refuses any, and ``ray.init()`` leaves one in the home folder."""
        request = self.build_request(method, path, **options)
        del request.headers["Authorization"]
        if (response := self.send(request)).status_code in (401, 403):
            return None
        self.headers.pop("Authorization", None)
        return response

    def _json(self, response: httpx.Response, kind: type, key: str | None = None) -> Any:
        try:
            data: Any = response.json()
        except ValueError:
            data = None
        is_of_kind = isinstance(data, kind)
        if not is_of_kind or (key and key not in data):
            raise ClusterError(f"{self.cluster.address} answers, but not as a Ray dashboard does.")
        return data


def _tls_context(cluster: Cluster) -> ssl.SSLContext | bool:
    if not cluster.address.lower().startswith("https"):
        return False  # spares loading the system's certificates
    authority = cluster.verify if isinstance(cluster.verify, str) else None
    try:
        context = ssl.create_default_context(cafile=authority)
        if cluster.client_cert:
            context.load_cert_chain(cluster.client_cert, cluster.client_key)
    except OSError as error:
        files = filter(None, (authority, cluster.client_cert, cluster.client_key))
        raise ConfigError(f"Cannot load the TLS files {', '.join(files)}: {error}") from None
    if cluster.verify is False:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
