"""What a client does to a request before it submits it."""

import os

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.absolute import make_paths_absolute
from airflow_provider_rayllm.io.storage.paths import normalize
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.access import Access, Secrets
from airflow_provider_rayllm.spec.request import JobRequest


def with_absolute_paths(request: JobRequest) -> JobRequest:
    request = request.model_copy(deep=True)
    if request.retry:
        request.retry.output_path = normalize(request.retry.output_path)
    if request.run:
        make_paths_absolute(request.run)
    return request


def for_embedded_ray(request: JobRequest, secrets: Secrets) -> JobRequest:
    """Also makes the driver's check now, so that a slip does not wait for Ray's start."""
    request = request.model_copy(deep=True)
    request.fixed_cluster = True
    # The cloud is asked for this machine's role only if the user says so.
    request.use_instance_metadata = (
        os.environ.get("RAYLLM_INSTANCE_METADATA", "").lower() == "true"
        or os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false"
    )
    if request.run:
        from airflow_provider_rayllm.planner.preflight import check_run  # loads pyarrow

        access = Access.of(request, secrets)
        check_run(Storage(access), request.run.as_job(), access, request.task_run)
    return request


def secrets_from_environment() -> Secrets:
    token, key = os.environ.get("HF_TOKEN"), os.environ.get("RAYLLM_ENDPOINT_API_KEY")
    return Secrets(hf_token=token or None, endpoint_api_key=key or None)


def add_local_aws_keys(secrets: Secrets, profile: str | None = None) -> None:
    """Fill in the keys that boto3 finds on this machine, for a job that would not find them itself."""
    import boto3
    from botocore.exceptions import BotoCoreError

    try:
        credentials = boto3.Session(profile_name=profile).get_credentials()
        keys = credentials and credentials.get_frozen_credentials()
    except BotoCoreError as error:
        raise ConfigError(f"Cannot get this machine's AWS keys: {error}") from None
    if not keys:
        raise ConfigError("The job is to use this machine's AWS keys, but boto3 finds none.")
    secrets.aws_access_key_id = keys.access_key
    secrets.aws_secret_access_key = keys.secret_key
    secrets.aws_session_token = keys.token
