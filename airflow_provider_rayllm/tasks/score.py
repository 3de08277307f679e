"""A reranker's score for each row's query and input."""

import math
import re
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.protocol import Completion, Request
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.spec.prompts import RawPromptConfig
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.contract import Row, Task

# By the model's type. These were trained on two texts with a separator, and language models on a prompt.
_READS_PAIRS = re.compile(r".*bert.*|mpnet|electra|ernie|new|gte|xlm|xlnet|longformer|big_bird|bart")


class Score(Task):
    pooling = "classify"
    answers_with = "numbers"

    def __init__(self, settings: Step) -> None:
        super().__init__(settings)
        self.refuse_sampling()
        self.require_own_engine("call the server's /score route from a task of your own")
        if not (settings.query_column or settings.template or settings.prompt_config):
            raise ConfigError(
                "task='score' needs query_column, the column with each row's query. For a model that scores "
                "one text, give template instead, or for conversations prompt_config={'type': 'chat'}."
            )
        if settings.query_column and not isinstance(settings.prompt_config, RawPromptConfig | None):
            raise ConfigError(
                "With query_column the model reads a pair of plain texts. Remove prompt_config, or remove "
                "query_column and name that column in the template."
            )

    def settings_from(self, model: ModelConfig) -> dict[str, Any]:
        if "JinaVLForRanking" in (model.values.get("architectures") or ()):
            raise ConfigError(
                f"{model.name} needs a last token that only vLLM's own scorer adds. Use another reranker, or "
                "call the /score route of vllm serve from a task of your own."
            )
        if (head := model.head) is None:
            raise ConfigError(
                f"{model.name} is no reranker: it has no head that gives a score. Use one such as "
                "cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        if len(head) > 1:
            raise ConfigError(f"The head of {model.name} has {len(head)} outputs. Use task='classify'.")
        if self.settings.query_column and not _reads_pairs(model):
            raise ConfigError(
                f"{model.name} reads a query and a document in a prompt of its own, and not as a plain pair. "
                "Remove query_column, and write the prompt from the model's card as template."
            )
        # sentence-transformers 6 saves the activation where vLLM does not look. A sigmoid is the default.
        activation = model.file("config_sentence_transformers.json").get("activation_fn")
        is_known = not activation or activation.rpartition(".")[2] == (model.head_activation or "Sigmoid")
        if is_known or model.values.get("classifier_from_token"):  # that head is vLLM's, not the file's
            return {}
        overrides = {"sentence_transformers": {"activation_fn": activation}}
        return {
            "vllm_kwargs": model.arguments
            | {"hf_overrides": overrides | model.arguments.get("hf_overrides", {})}
        }

    def request(self, row: Row) -> Request:
        column = self.settings.query_column
        if column is None or row.is_a_warm_up:
            return Request(self.settings.sampling_params)
        query = row.cells.get(column)
        if not (isinstance(query, str) and query.strip()):
            found = {str: "is empty", type(None): "is null"}.get(type(query))
            raise RowError(f"The column {column!r} {found or f'holds {type(query).__name__}, not text'}.")
        return Request(self.settings.sampling_params, query=query)

    def columns(self, row_fields: Collection[str]) -> dict[str, pa.DataType]:
        return {self.name: pa.float64()}

    def cells(self, result: Completion, sampling: SamplingParams | None, schema: pa.Schema) -> dict[str, Any]:
        (score,) = result.scores
        return {self.name: score} if math.isfinite(score) else self.not_a_number()


def _reads_pairs(model: ModelConfig) -> bool:
    """vLLM's scorer gives any other model its template, or else joins the two texts with nothing between."""
    if model.reads_messages:
        return False
    family = model.values.get("model_type")
    is_an_encoder = not (family or model.values.get("classifier_from_token")) or _READS_PAIRS.fullmatch(
        str(family)
    )
    return bool(is_an_encoder or model.values.get("use_sep_token"))
