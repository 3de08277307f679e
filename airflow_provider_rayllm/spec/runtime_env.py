"""Ray's runtime environment for a job. Ray checks its fields."""

import difflib
import hashlib
import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from airflow_provider_rayllm.spec.base import Answers, Settings
from airflow_provider_rayllm.spec.engine import CREDENTIAL

_FIELDS = {"pip", "uv", "conda", "env_vars", "py_modules", "py_executable", "image_uri", "config"}


def _checked(environment: dict[str, Any]) -> dict[str, Any]:
    if "working_dir" in environment:
        raise ValueError("the job has a working_dir of its own. Give the packages' folders as py_modules.")
    for name in environment.keys() & {"image_uri", "container"}:
        raise ValueError(
            f"Ray cannot bring the job's code into the container that {name} names. Start the cluster's "
            "nodes from that image, or list the packages under pip or uv."
        )
    for name in environment.keys() - _FIELDS:  # Ray would take it for a plugin's, and say nothing
        if meant := difflib.get_close_matches(name, _FIELDS, n=1, cutoff=0.8):
            raise ValueError(f"Ray knows no {name!r}. Did you mean {meant[0]!r}?")
    variables = environment.get("env_vars", {})
    if not (isinstance(variables, dict) and all(isinstance(value, str) for value in variables.values())):
        raise ValueError("env_vars maps names to text. Put numbers in quotes.")
    if not isinstance(environment.get("py_modules", []), list | tuple):
        raise ValueError("py_modules is a list of folders, Python files and URIs.")
    environment = dict(json.loads(json.dumps(environment, default=_path_as_text)))
    for installer in ("pip", "uv"):
        if isinstance(file := environment.get(installer), str):  # the cluster cannot read it
            try:
                lines = Path(file).expanduser().read_text("utf-8-sig").splitlines()
            except (OSError, UnicodeError) as error:
                raise ValueError(f"{installer} is a list of packages, or a file of them: {error}") from None
            environment[installer] = [line.strip() for line in lines if line.partition("#")[0].strip()]
    return environment


def _path_as_text(value: object) -> str:
    if not isinstance(value, Path):
        raise ValueError(f"values travel to the cluster as JSON, so use plain ones and no {value!r:.60}")
    return str(value)


RuntimeEnv = Annotated[dict[str, Any], AfterValidator(_checked)]


def names_a_secret(variable: str) -> bool:
    return bool(CREDENTIAL.search(variable)) or variable.upper().endswith(("_TOKEN", "_KEY"))


def digests(environment: dict[str, Any]) -> dict[str, str]:
    """All that is stored of it, since it can name code and hold secrets. A secret changes no answer."""
    parts = {name: value for name, value in environment.items() if name not in ("env_vars", "config")}
    for name, value in environment.get("env_vars", {}).items():
        if not names_a_secret(name):
            parts[f"env_vars.{name}"] = value
    return {
        name: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
        for name, value in parts.items()
    }


class Environment(Settings):
    runtime_env: Answers[RuntimeEnv] = Field(default_factory=dict)
    """Ray's runtime environment for the job, such as packages and variables. It changes answers
    only for a row function. See docs/workloads/row-functions.md#packages-and-variables."""
