"""The flags, the YAML file and the variables that several commands share."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_provider_rayllm.errors import ConfigError

if TYPE_CHECKING:
    from airflow_provider_rayllm.client.cluster.api import Cluster
    from airflow_provider_rayllm.spec.access import Access

_SETTING_OF_FLAG = {
    "model": "model",
    "input": "input_path",
    "output": "output_path",
    "input_column": "input_column",
    "output_column": "output_column",
    "row_function": "row_function",
    "overwrite": "overwrite",
    "num_workers": "num_workers",
}


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        action="append",
        metavar="PATH",
        help="a file, folder or glob, local or in a bucket; may be repeated",
    )
    parser.add_argument("--input-column", metavar="NAME")
    parser.add_argument(
        "--row-function", metavar="MODULE:NAME", help="a Python function for each row; or FILE.py:NAME"
    )
    parser.add_argument("--template", help="the prompt, with {input} and {any_column}")


def add_cluster_flags(parser: argparse.ArgumentParser, default_cluster: str = "local") -> None:
    parser.add_argument(
        "--ray-address",
        metavar="URL",
        help="a Ray dashboard, with its token in RAY_AUTH_TOKEN, or `local` for a private Ray on this "
        f"machine; by default, {default_cluster}",
    )
    parser.add_argument(
        "--forward-aws-credentials",
        action="store_true",
        help="send this machine's AWS keys to that cluster, which otherwise uses its own",
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON, and nothing else")


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these flags that have a value."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def load_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The job settings in the file of ``--config``, with the flags that were given on top."""
    flags = {name: value for name, value in vars(args).items() if value is not None and value is not False}
    settings = read_yaml(flags["config"]) if "config" in flags else {}
    if isinstance(flags.get("input"), list) and len(flags["input"]) == 1:
        flags["input"] = flags["input"][0]
    if "model" in flags and isinstance(settings.get("model"), dict):
        flags["model"] = {**settings["model"], "model": flags["model"]}
    settings.update({setting: flags[flag] for flag, setting in _SETTING_OF_FLAG.items() if flag in flags})
    if "template" in flags:
        holder = settings["prompt_config"] if isinstance(settings.get("prompt_config"), dict) else settings
        holder["template"] = flags["template"]
    sampling = given(args, "max_tokens", "temperature")
    if sampling and isinstance(settings.get("sampling_params") or {}, dict):
        settings["sampling_params"] = {**(settings.get("sampling_params") or {}), **sampling}
    return settings


def require(settings: dict[str, Any], *names: str) -> None:
    from airflow_provider_rayllm.spec.job import JobSpec

    missing = {name for name in names if settings.get(name) is None}
    if settings.get("row_function") or settings.get("output_columns"):
        missing.discard("input_column")
    # A name that the spec does not know may be a misspelling of a missing one, and has the better message.
    if missing and settings.keys() <= JobSpec.model_fields.keys():
        flags = (f"--{flag.replace('_', '-')}" for flag, name in _SETTING_OF_FLAG.items() if name in missing)
        raise ConfigError(f"Give {', '.join(flags)}, as flags or in the file of --config.")


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    import yaml

    from airflow_provider_rayllm.client.yaml_text import load_yaml

    try:
        settings = load_yaml(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read the settings in {path}: {error}") from None
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{path} must hold settings by name, such as `model: ...`.")
    return settings or {}


def access_from_environment() -> Access:
    """AWS keys are not in it: boto3 finds them, in its variables or its files."""
    from airflow_provider_rayllm.client.cluster.prepare import secrets_from_environment
    from airflow_provider_rayllm.spec.access import Access, S3Settings

    variable = os.environ.get
    try:
        extra_args = json.loads(variable("RAYLLM_S3_EXTRA_ARGS") or "{}")
    except ValueError as error:
        raise ConfigError(
            f'RAYLLM_S3_EXTRA_ARGS must be JSON, such as {{"ACL": "private"}}: {error}'
        ) from None
    s3 = {
        "endpoint_url": variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL") or None,
        "region_name": variable("AWS_REGION") or variable("AWS_DEFAULT_REGION") or None,
        "extra_args": extra_args,
    }
    return Access(s3=S3Settings.parse(s3), secrets=secrets_from_environment())


def cluster_from(args: argparse.Namespace) -> Cluster | None:
    from airflow_provider_rayllm.client.cluster.api import Cluster

    if args.ray_address in (None, "", "local"):
        return None
    return Cluster(args.ray_address, _ray_token())


def _ray_token() -> str | None:
    """From the places where Ray's own commands look."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    try:
        return Path(named or "~/.ray/auth_token").expanduser().read_text().strip()
    except OSError as error:
        if named:
            raise ConfigError(f"Cannot read RAY_AUTH_TOKEN_PATH: {error}") from None
        return None
