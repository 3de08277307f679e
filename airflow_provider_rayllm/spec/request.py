"""What a client asks of the job's driver."""

from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator

from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.spec.access import StoreSettings
from airflow_provider_rayllm.spec.base import Effect, Settings
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.row_function import GivenFunction, RowFunction
from airflow_provider_rayllm.spec.runtime_env import RuntimeEnv

# The driver finds these in its working folder. Ray shows variables and metadata to every API client.
REQUEST_FILE = "rayllm-request.json"
SECRETS_FILE = "rayllm-secrets.json"
FUNCTION_OF = "row_function of "
"""In a plan's ``origin``, before the name of a column."""

# The rest of what steers a run says which rows go where, and a retry takes that from the stored plan.
RETRY_OVERRIDES = (
    *JobSpec.fields_with(Effect.SIZES_THE_ENGINE),
    *("vllm_kwargs", "timeouts", "max_engine_restarts", "max_failed_rows", "max_gpu_hours", "max_cost"),
)


class RetrySpec(Settings):
    """Run the failed shards of an output again, with the settings stored beside it."""

    output_path: str = Field(min_length=1)
    shards: list[str] | None = None
    """Shards or whole partitions, as the report names them. By default, all that is not finished."""
    overwrite: bool = False
    """Take the input as it is now, and pay only for the requests that are new."""
    retry_failed_rows: bool = False
    truncated_rows: bool = False
    max_tokens: PositiveInt | None = None
    """For the rows that ``truncated_rows`` redoes. The stored settings stay as they are."""
    row_function: GivenFunction | None = None
    column_functions: dict[str, GivenFunction] = Field(default_factory=dict)
    """Those of ``output_columns``, by their columns."""
    runtime_env: RuntimeEnv = Field(default_factory=dict)
    """Like the function, it is never taken from the output, and must be that of the job."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Settings that change no answer. ``vllm_kwargs`` are merged into the stored ones."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.truncated_rows != (self.max_tokens is not None):
            raise ValueError(
                "truncated_rows and max_tokens go together: give the limit to redo those rows with"
            )
        if self.shards:  # a pasted list has empty lines, and spaces round its names
            lines = (line.strip() for text in self.shards for line in text.splitlines())
            self.shards = list(filter(None, lines)) or None
        self.overrides = {name: value for name, value in self.overrides.items() if value is not None}
        for name in self.overrides:
            if name not in RETRY_OVERRIDES:
                raise ValueError(f"a retry cannot change {name!r}. {did_you_mean(name, RETRY_OVERRIDES)}")
        return self

    def find_the_function(self, origin: dict[str, str]) -> None:
        """On this machine, by the name that the last run gave it. So too those of ``output_columns``."""
        if self.row_function is None and (name := origin.get("row_function")):
            self.row_function = _function_named(name)
        for key, name in origin.items():
            if key.startswith(FUNCTION_OF):
                given = self.row_function if self.row_function and self.row_function.name == name else None
                self.column_functions[key.removeprefix(FUNCTION_OF)] = given or _function_named(name)


def _function_named(name: str) -> RowFunction:
    try:
        return RowFunction.find(name)
    except ConfigError as error:
        raise ConfigError(
            f"This output was made by the row function {name}. Code is never taken from an output, "
            f"so a retry needs it here, or as row_function (--row-function). {error}"
        ) from None


class JobRequest(StoreSettings):
    """One submission: either ``run`` or ``retry``."""

    run: JobSpec | None = None
    retry: RetrySpec | None = None
    deadline: float | None = None
    """Unix time at which the job stops itself, even if no client is left to stop it."""
    task_run: str | None = None
    """The same for all tries of one task run, which share ``max_gpu_hours`` and ``max_cost``."""
    job_name: str | None = None
    """Unique to this submission. The sensor and the report find the record of a task's job by it."""
    fixed_cluster: bool = False
    """The cluster cannot grow, so a job that does not fit fails at once."""
    origin: dict[str, str] = Field(default_factory=dict)
    """Names of the connections used, stored with the plan so that a retry needs only the output path."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.run is None) == (self.retry is None):
            raise ValueError("give either run or retry")
        return self

    @property
    def work(self) -> JobSpec | RetrySpec:
        work = self.run or self.retry
        assert work is not None
        return work

    @property
    def output_path(self) -> str:
        return self.work.output_path
