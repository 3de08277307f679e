"""A label for each row from an endpoint, which tells no probabilities."""

from collections.abc import Collection
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.engines.endpoint.strict import schema_of_labels
from airflow_provider_rayllm.engines.protocol import Completion, Options, Request
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.spec.sampling import SamplingParams, StructuredOutputs
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.contract import Row, Task
from airflow_provider_rayllm.tasks.structured import checked


class ClassifyBySchema(Task):
    def __init__(self, settings: Step) -> None:
        super().__init__(settings)
        self.refuse_sampling(but=["max_tokens"])  # a model may think first
        self.refuse_openai_results()
        if not settings.labels:
            raise ConfigError(
                "On an endpoint, task='classify' needs labels, such as ['billing', 'shipping']."
            )
        self._labels = settings.labels
        structure = StructuredOutputs(json_schema=schema_of_labels(self._labels))
        own = {"temperature": 0.0, "structured_outputs": structure}
        self._sampling = settings.sampling_params.model_copy(update=own)
        self._options = Options(labels=tuple(self._labels), separate_reasoning=True)

    def request(self, row: Row) -> Request:
        return Request(self._sampling, options=self._options)

    def columns(self, row_fields: Collection[str]) -> dict[str, pa.DataType]:
        probabilities = pa.struct(dict.fromkeys(self._labels, pa.float64()))
        return {self.name: pa.string(), f"{self.name}_probabilities": probabilities}

    def cells(self, result: Completion, sampling: SamplingParams | None, schema: pa.Schema) -> dict[str, Any]:
        (choice,) = result.choices
        cells = {f"{self.name}_finish_reason": choice.finish_reason}
        try:
            if choice.tool_calls:
                raise RowError("The model called a tool, and gave no label.")
            return cells | {self.name: checked(choice, self._sampling)["label"]}
        except RowError as error:
            return cells | {f"{self.name}_error": str(error)}
