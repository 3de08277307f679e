"""A label for each row, with the probability of every label."""

import itertools
import math
import os
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.engines.models.config import WITH_HEAD, ModelConfig
from airflow_provider_rayllm.engines.protocol import Completion, Options, Request
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.contract import Row, Task

_LEAST_SHARE = 0.001
_UNLIKELY = (
    "The model would hardly ever start its answer with one of the labels, so their probabilities say "
    "little. Name the labels in the prompt, ask for the label alone, and spell them as the model would."
)


class Classify(Task):
    answers_with = "a label"

    def __init__(self, settings: Step) -> None:
        super().__init__(settings)
        self.refuse_sampling()
        self.refuse_openai_results()
        self._labels = settings.labels or []
        self._arguments = settings.vllm_kwargs
        if WITH_HEAD.items() <= self._arguments.items():  # `settings_from` has put it there
            self.pooling = "classify"
        # Room in the context for the tokens that labels share, and one more. A token has at least one byte.
        pairs = itertools.pairwise(sorted(self._labels))
        shared = max((len(os.path.commonprefix(pair).encode()) for pair in pairs), default=0)  # noqa: RUF071
        self._sampling = SamplingParams(temperature=0, max_tokens=shared + 1)
        self._options = Options(labels=tuple(self._labels))

    def settings_from(self, model: ModelConfig) -> dict[str, Any]:
        head, given = model.head, self._labels
        if head is None:
            if not given:
                raise ConfigError(
                    f"{model.name} has no classification head, so task='classify' needs labels, such as "
                    "labels=['billing', 'shipping']."
                )
            return {}
        if len(head) < 2 or model.values.get("problem_type") == "regression":
            raise ConfigError(f"The head of {model.name} gives a number and no label. Use task='score'.")
        if len(set(head)) < len(head):
            raise ConfigError(f"The head of {model.name} repeats a name. Mend id2label in its config.json.")
        spelled = {label.casefold(): label for label in given}
        if given and sorted(spelled) == sorted(name.casefold() for name in head):
            head = [spelled[name.casefold()] for name in head]
        elif len(given) == len(head) and all(name.startswith("LABEL_") for name in head):
            head = given
        elif given:
            raise ConfigError(
                f"{model.name} was trained for the labels {head!r:.300}, and knows no others. Remove labels, "
                "or use a generative model."
            )
        arguments = self._arguments | WITH_HEAD
        if model.head_activation and not model.values.get("problem_type"):  # it would give logits
            one_label = {"problem_type": "single_label_classification"}
            arguments["hf_overrides"] = {**arguments.get("hf_overrides", {}), **one_label}
        return {"labels": head, "vllm_kwargs": arguments}

    def request(self, row: Row) -> Request:
        # A batch line's sampling has no bearing on a probability.
        return Request(self._sampling, options=self._options)

    def columns(self, row_fields: Collection[str]) -> dict[str, pa.DataType]:
        probabilities = pa.struct(dict.fromkeys(self._labels, pa.float64()))
        return {self.name: pa.string(), f"{self.name}_probabilities": probabilities}

    def cells(self, result: Completion, sampling: SamplingParams | None, schema: pa.Schema) -> dict[str, Any]:
        if not all(map(math.isfinite, result.scores)):
            return self.not_a_number()
        probabilities = dict(zip(self._labels, result.scores, strict=True))
        label = max(probabilities, key=probabilities.__getitem__)
        error = {f"{self.name}_error": _UNLIKELY} if result.label_share < _LEAST_SHARE else {}
        return {self.name: label, f"{self.name}_probabilities": probabilities, **error}
