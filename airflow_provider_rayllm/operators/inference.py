"""The operator that answers the rows of some files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.hooks._access import get_connection, url_of
from airflow_provider_rayllm.hooks._connections import Connections
from airflow_provider_rayllm.operators._arguments import (
    also_takes,
    structured,
    templatable,
    with_rendered_numbers,
    with_rendered_version,
    with_templatable_numbers,
    without_empty_values,
)
from airflow_provider_rayllm.operators._base import JobOperator
from airflow_provider_rayllm.operators._columns import (
    are_written_out,
    check_columns,
    rendered_columns,
    templatable_columns,
)
from airflow_provider_rayllm.operators._lineage import lineage
from airflow_provider_rayllm.spec.columns import about
from airflow_provider_rayllm.spec.engine import vLLMEngineConfig, with_the_engine_unpacked
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.row_function import RowFunction

if TYPE_CHECKING:
    from os import PathLike


__all__ = ["VLLMBatchInferenceOperator"]

_WITH_PATHS = {
    *("model", "input_path", "output_path", "reuse_from", "lora_config", "checkpoint_config", "output_table"),
    "proxy",
}
# In these two an empty text can be meant.
_AFTER_RENDERING: dict[str, Callable[[Any], Any]] = {
    "sampling_params": with_rendered_numbers,
    "input_options": with_rendered_version,
    "template_vars": lambda variables: variables,
}


class VLLMBatchInferenceOperator(JobOperator):
    """Answer each row of ``input_path`` with vLLM on Ray, and write the rows to ``output_path``.

    Finished rows are saved as the job goes, so another try does only what is missing. The task returns
    the job's summary. Each of the job's settings (docs/settings.md) is an argument, under the same name as
    in the file of ``rayllm run --config``. ``None`` stands for a setting's default.

    Airflow renders only ``template_fields``. Of ``sampling_params`` it renders the numbers. Prompts and
    ``vllm_kwargs`` reach the job as they are written: ``template_vars`` brings values into a prompt. The same
    holds within each of ``output_columns``.

    :param ray_conn_id: A connection of type ``rayllm``. Left out, a private Ray runs on this worker.
    :param aws_conn_id: S3's endpoint and region, and the keys for a private Ray.
    :param gcp_conn_id: The same for Google Cloud Storage.
    :param azure_conn_id: The same for Azure.
    :param forward_credentials: Send their keys to a remote cluster, which otherwise uses its own.
    :param forward_aws_credentials: Send the AWS keys alone.
    :param postgres_conn_id: The database of an ``output_table`` in Postgres. It is always sent.
    :param hf_conn_id: A connection whose password is a Hugging Face token.
    :param endpoint_conn_id: A connection whose password is the key of ``endpoint``, and whose host is
        its address if ``endpoint`` has none.
    :param deferrable: Free the worker while the job runs. By default, ``[operators] default_deferrable``.
        A task on a private Ray always waits.
    :param poll_interval: Seconds between looks at the job.
    """

    template_fields: Sequence[str] = (
        "model",
        "input_path",
        "input_options",
        "output_path",
        "output_table",
        "partitions",
        "template_vars",
        "sampling_params",
        "output_columns",
        "lora_config",
        "proxy",
        "checkpoint_config",
        "overwrite",
        "reuse_from",
        "filters",
        "limit",
        "sample",
        "max_gpu_hours",
        "max_cost",
        "max_failed_rows",
        "checks",
        "publish",
        "num_workers",
        "gpus_per_worker",
        "accelerator_type",
        "ray_conn_id",
        "aws_conn_id",
        "gcp_conn_id",
        "azure_conn_id",
        "postgres_conn_id",
        "hf_conn_id",
        "endpoint_conn_id",
    )

    input_path: Any
    input_options: Any

    @also_takes(JobSpec.model_fields)
    def __init__(
        self,
        *,
        model: str | PathLike[str] | vLLMEngineConfig,
        input_path: str | PathLike[str] | list[str],
        output_path: str | PathLike[str],
        input_column: str | None = None,
        ray_conn_id: str | None = None,
        aws_conn_id: str | None = None,
        gcp_conn_id: str | None = None,
        azure_conn_id: str | None = None,
        postgres_conn_id: str | None = None,
        forward_credentials: bool = False,
        forward_aws_credentials: bool = False,
        hf_conn_id: str | None = None,
        endpoint_conn_id: str | None = None,
        deferrable: bool | None = None,
        poll_interval: float = 10,
        **kwargs: Any,
    ) -> None:
        settings = {name: kwargs.pop(name, None) for name in JobSpec.model_fields}
        super().__init__(deferrable=deferrable, poll_interval=poll_interval, **kwargs)
        settings.update(
            model=model, input_path=input_path, output_path=output_path, input_column=input_column
        )
        if callable(settings["row_function"]):  # one that cannot travel fails the DAG's import
            RowFunction.of(settings["row_function"])
        # Taken apart here, so that Jinja renders the model and never a chat template among vllm_kwargs.
        for name, value in with_the_engine_unpacked(settings).items():
            setattr(self, name, templatable(value) if name in self.template_fields else value)
        self.sampling_params = with_templatable_numbers(settings["sampling_params"])
        if are_written_out(settings["output_columns"]):
            check_columns(settings)
            self.output_columns = templatable_columns(settings["output_columns"])
        self.ray_conn_id = ray_conn_id
        self.aws_conn_id = aws_conn_id
        self.gcp_conn_id = gcp_conn_id
        self.azure_conn_id = azure_conn_id
        self.postgres_conn_id = postgres_conn_id
        self.forward_credentials = forward_credentials
        self.forward_aws_credentials = forward_aws_credentials
        self.hf_conn_id = hf_conn_id
        self.endpoint_conn_id = endpoint_conn_id

    def get_openlineage_facets_on_start(self) -> Any:
        inputs, options = structured(self.input_path), structured(self.input_options)
        if isinstance(options, dict) and options.get("catalog"):  # a table's name is not a file's
            inputs = []
        return lineage([inputs] if isinstance(inputs, str) else inputs, self.output_path)

    def _resolve(self) -> tuple[JobSpec, Connections]:
        from airflow_provider_rayllm.tasks.prompt import check_prompt  # loads pyarrow

        connections = self._connections()
        settings = {name: getattr(self, name) for name in JobSpec.model_fields}

        def after_rendering(name: str, value: Any) -> Any:
            value = _AFTER_RENDERING.get(name, without_empty_values)(structured(value))
            return connections.take_from(value) if name in _WITH_PATHS else value

        for name in settings.keys() & VLLMBatchInferenceOperator.template_fields:
            settings[name] = after_rendering(name, settings[name])
        if isinstance(settings["checks"], list | tuple):
            settings["checks"] = [_with_a_plain_baseline(check, connections) for check in settings["checks"]]
        if settings["partitions"] == {}:
            settings["partitions"] = None
        columns = {}
        if are_written_out(settings["output_columns"]):
            columns = settings["output_columns"] = rendered_columns(
                settings["output_columns"], after_rendering
            )
        if connections.endpoint_conn_id:
            # It is the job's, unless only some columns have an endpoint.
            owners = [own for own in columns.values() if own.get("endpoint") is not None]
            for owner in owners if owners and settings["endpoint"] is None else [settings]:
                owner["endpoint"] = _with_address(owner["endpoint"], connections.endpoint_conn_id)
        spec = JobSpec.parse(settings)
        if connections.endpoint_conn_id and not spec.endpoint:
            _require_a_column_on_its_server(spec, connections.endpoint_conn_id)
        for step in spec.steps:
            with about(step):
                check_prompt(step)  # refuses here what the cluster would refuse
        return spec, connections


def _with_a_plain_baseline(check: Any, connections: Connections) -> Any:
    is_of_drift = isinstance(check, dict) and check.get("type") == "drift" and "against" in check
    return check | {"against": connections.take_from(check["against"])} if is_of_drift else check


def _require_a_column_on_its_server(spec: JobSpec, conn_id: str) -> None:
    """Or its key would go to the server that the columns name."""
    connection = get_connection(conn_id)
    servers = {urlsplit(step.endpoint.url)[:2] for step in spec.steps if step.endpoint}
    if connection.host and urlsplit(url := url_of(connection))[:2] not in servers:
        raise ConfigError(
            f"The connection {conn_id!r} is for {url}, and the columns name only other servers. Set "
            "endpoint={} on the job, or on the columns that the connection is for."
        )


def _with_address(endpoint: Any, conn_id: str) -> Any:
    if endpoint is not None and not (isinstance(endpoint, dict) and "url" not in endpoint):
        return endpoint
    connection = get_connection(conn_id)
    if not connection.host:
        raise ConfigError(
            f"The connection {conn_id!r} has no host. Give the server's address there or in endpoint."
        )
    return {**(endpoint or {}), "url": url_of(connection)}
