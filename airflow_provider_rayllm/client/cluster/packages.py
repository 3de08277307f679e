"""What is uploaded for a job, so that the cluster needs no install of this package."""

import functools
import hashlib
import io
import uuid
import zipfile
from pathlib import Path
from typing import Any

from airflow_provider_rayllm.client.cluster.api import JobsApi
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.access import Secrets
from airflow_provider_rayllm.spec.request import REQUEST_FILE, SECRETS_FILE, JobRequest

_PACKAGE = Path(__file__).parents[2]
# The driver needs up to 20 s to save finished rows, and Ray would kill it after 3.
_STOP_WAIT_SECONDS = 25


def upload_job(api: JobsApi, request: JobRequest, secrets: Secrets) -> dict[str, Any]:
    """Upload the code and the request, and return the job's runtime environment."""
    if not request.fixed_cluster:  # the report names the cluster in the command that retries what failed
        request = request.model_copy(
            update={"origin": {**request.origin, "ray_address": api.cluster.address}}
        )
    request = request.model_copy(deep=True)
    own = request.work.runtime_env
    if "py_modules" in own:  # in the request too, so that other content is another setting
        own["py_modules"] = [one if "://" in one else _upload_module(api, one) for one in own["py_modules"]]
    files = {REQUEST_FILE: request.model_dump_json().encode()}
    if secrets.changed_fields():
        files[SECRETS_FILE] = secrets.model_dump_json().encode()
    variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_WAIT_SECONDS), **api.cluster.job_environment}
    return {
        **own,
        "py_modules": [upload_code(api), *own.get("py_modules", ())],
        # Every client can read the name, and a hash would let it test guesses of the secrets.
        "working_dir": api.upload(f"_ray_pkg_{uuid.uuid4().hex}.zip", _archive(files)),
        "env_vars": variables | own.get("env_vars", {}),
    }


def upload_code(api: JobsApi) -> str:
    return _upload(api, _code_archive())


def python_of(api: JobsApi, runtime_env: dict[str, Any]) -> str:
    """Ray puts an environment that it has built first on the path."""
    return "python" if runtime_env.keys() & {"pip", "uv", "conda"} else api.cluster.python


def _upload(api: JobsApi, archive: bytes) -> str:
    return api.upload(f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:32]}.zip", archive)


def _upload_module(api: JobsApi, place: str) -> str:
    """A package's folder or a module's file, as Ray's own client would."""
    path = Path(place).expanduser().resolve()
    if not (path.is_dir() or (path.suffix == ".py" and path.is_file())):
        raise ConfigError(f"runtime_env.py_modules takes folders, Python files and URIs, and {path} is none.")
    names = (file.relative_to(path.parent) for file in (path, *sorted(path.rglob("*"))) if file.is_file())
    wanted = (
        name for name in names if not any(step[0] == "." or step == "__pycache__" for step in name.parts)
    )
    return _upload(api, _archive({name.as_posix(): (path.parent / name).read_bytes() for name in wanted}))


@functools.cache
def _code_archive() -> bytes:
    sources = sorted(_PACKAGE.rglob("*.py"))
    return _archive({path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in sources})


def _archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            # A ZipInfo carries no clock time, so the same code gives the same archive and is uploaded once.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
