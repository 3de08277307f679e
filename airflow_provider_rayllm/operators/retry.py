"""The operator that runs the failed shards of an output again."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.hooks._connections import Connections
from airflow_provider_rayllm.io.storage.paths import normalize
from airflow_provider_rayllm.operators._arguments import also_takes, optional, structured, templatable
from airflow_provider_rayllm.operators._base import JobOperator
from airflow_provider_rayllm.operators._lineage import lineage
from airflow_provider_rayllm.spec.request import RETRY_OVERRIDES, RetrySpec
from airflow_provider_rayllm.status.partitions import read_origin

__all__ = ["RetryFailedShardsOperator"]


class RetryFailedShardsOperator(JobOperator):
    """Run the unfinished shards of an output again, with the settings that are stored beside it.

    A setting or a connection that is left out, or that renders empty, is that of the output's last run.
    Reading those from a bucket takes its cloud's connection, unless this worker's own identity may.

    :param output_path: The output of an earlier task, or of ``rayllm run``.
    :param shards: Only these shards or partitions: a list, or text with commas or line breaks.
    :param overwrite: Take the input as it is now. Of changed files, only new requests are paid for.
    :param retry_failed_rows: Also redo the rows that have an error, in finished shards too.
    :param truncated_rows: Also redo the answers that were cut off, with ``max_tokens`` as their limit.
    :param row_function: That of the job. By default, the one of its name that this worker can import.
    :param runtime_env: That of the job, if it had one. An output holds neither.
    :param vllm_kwargs: Merged into the stored ones. Only those that change no answer are accepted.

    The other arguments are those of `VLLMBatchInferenceOperator`.
    """

    template_fields: Sequence[str] = (
        "output_path",
        "shards",
        "overwrite",
        "retry_failed_rows",
        "truncated_rows",
        "max_tokens",
        *RETRY_OVERRIDES,
        "ray_conn_id",
        "aws_conn_id",
        "gcp_conn_id",
        "azure_conn_id",
        "postgres_conn_id",
        "hf_conn_id",
        "endpoint_conn_id",
    )

    @also_takes(RETRY_OVERRIDES)
    def __init__(
        self,
        *,
        output_path: str | PathLike[str],
        shards: str | list[str] | None = None,
        overwrite: bool | str = False,
        retry_failed_rows: bool | str = False,
        truncated_rows: bool | str = False,
        max_tokens: int | str | None = None,
        row_function: Callable[..., Any] | str | None = None,
        runtime_env: dict[str, Any] | None = None,
        ray_conn_id: str | None = None,
        aws_conn_id: str | None = None,
        gcp_conn_id: str | None = None,
        azure_conn_id: str | None = None,
        postgres_conn_id: str | None = None,
        forward_credentials: bool | None = None,
        forward_aws_credentials: bool | None = None,
        hf_conn_id: str | None = None,
        endpoint_conn_id: str | None = None,
        deferrable: bool | None = None,
        poll_interval: float = 10,
        **kwargs: Any,
    ) -> None:
        overrides = {name: kwargs.pop(name, None) for name in RETRY_OVERRIDES}
        super().__init__(deferrable=deferrable, poll_interval=poll_interval, **kwargs)
        self.output_path = templatable(output_path)
        self.shards = shards
        self.overwrite = overwrite
        self.retry_failed_rows = retry_failed_rows
        self.truncated_rows = truncated_rows
        self.max_tokens = max_tokens
        self.row_function = row_function
        self.runtime_env = runtime_env
        for name, value in overrides.items():
            setattr(self, name, templatable(value))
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
        return lineage([], self.output_path)

    def _resolve(self) -> tuple[RetrySpec, Connections]:
        shards = structured(self.shards)
        if shards == []:
            raise ConfigError("shards is an empty list. Name some, or leave it out to retry all that failed.")
        given = self._connections()
        work = RetrySpec.parse(
            {
                "output_path": given.take_from(optional(self.output_path)),
                "shards": shards.split(",") if isinstance(shards, str) else shards,
                "overwrite": optional(self.overwrite) or False,
                "retry_failed_rows": optional(self.retry_failed_rows) or False,
                "truncated_rows": optional(self.truncated_rows) or False,
                "max_tokens": optional(self.max_tokens),
                "row_function": self.row_function,
                "runtime_env": self.runtime_env or {},
                "overrides": {name: structured(getattr(self, name)) for name in RETRY_OVERRIDES},
            }
        )
        origin = read_origin(given.storage(), normalize(work.output_path))
        work.find_the_function(origin)
        connections = self._connections(fallback=origin | given.as_origin())
        if "ray_address" in origin and not connections.ray_conn_id:
            raise ConfigError(
                f"This output was made by `rayllm run` on {origin['ray_address']}. "
                "Give ray_conn_id, the connection to that cluster."
            )
        self.log.info("Connections of this retry: %s", connections.as_origin() or "none")
        return work, connections
