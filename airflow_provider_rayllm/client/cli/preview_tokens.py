"""Token counts for ``rayllm preview``. They need the model's tokenizer and config, but not its weights."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.models.fetch import without_weights
from airflow_provider_rayllm.engines.models.identity import identify
from airflow_provider_rayllm.engines.protocol import EngineSetup, Request
from airflow_provider_rayllm.engines.vllm.install import check_arguments
from airflow_provider_rayllm.errors import ConfigError, RayLLMError, RowError, describe
from airflow_provider_rayllm.planner.model import fit_to_the_model
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.model_prompt import default_prompt
from airflow_provider_rayllm.tasks.renderer import Renderer, TransformersRenderer
from airflow_provider_rayllm.tasks.tokenize import PromptTokenizer


class Count(NamedTuple):
    tokens: int | None
    is_too_long: bool
    max_generated_tokens: int
    error: str | None


class TokenCounter:
    def __init__(self, spec: JobSpec, tokenizer: PromptTokenizer, max_model_len: int | None) -> None:
        self.tokenizer, self.max_model_len = tokenizer, max_model_len
        self._generates = not task_of(spec).pooling

    def text_of(self, request: Request) -> str | None:
        """What the model reads: after the chat template, and after any cut."""
        (ids,) = self.tokenizer.encode([request], self.max_model_len)
        return None if isinstance(ids, RowError) else self.tokenizer.text_of(request, ids)

    def count(self, requests: Sequence[Request]) -> list[Count]:
        encoded = self.tokenizer.encode(requests, self.max_model_len)
        return [self._count(request, ids) for request, ids in zip(requests, encoded, strict=True)]

    def _count(self, request: Request, ids: list[int] | RowError) -> Count:
        if isinstance(ids, RowError):
            (unchecked,) = self.tokenizer.encode([request])
            tokens = None if isinstance(unchecked, RowError) else len(unchecked)
            return Count(tokens, bool(tokens), 0, str(ids))
        limits = (request.sampling.max_tokens, self.max_model_len and self.max_model_len - len(ids))
        most = min(filter(None, limits), default=0) * request.sampling.n if self._generates else 0
        return Count(len(ids), False, most, None)


def load_counter(spec: JobSpec, access: Access, *, required: bool) -> TokenCounter | None:
    if importlib.util.find_spec("transformers") is None:
        message = "Counting tokens needs a tokenizer. Run: pip install transformers jinja2"
        if required:
            raise ConfigError(message)
        print(message, file=sys.stderr)
        return None
    check_arguments(spec.vllm_kwargs)
    identity = identify(spec.model, access, spec.vllm_kwargs.get("revision"))
    (spec, encoder), revision = fit_to_the_model(spec, identity, access), identity.revision
    if task_of(spec).hears:
        return None
    setup = EngineSetup(spec, access, task_of(spec).needs(()), revision=revision, encoder=encoder)
    with without_weights(spec.model, access) as source:
        try:
            kind = TransformersRenderer if encoder else _renderer_class()
            config = ModelConfig(spec, identity, access)
            prompt, length = default_prompt(spec, config), (encoder or config).max_model_len
            renderer = kind(setup, source, spec.has_own_chat_template)
            tokenizer = PromptTokenizer(renderer, spec, spec.model, prompt)
        except RayLLMError:
            raise
        except Exception as error:  # transformers raises whatever its loaders do
            raise ConfigError(f"Cannot load the tokenizer of {spec.model}. {describe(error)}") from None
    return TokenCounter(spec, tokenizer, length)


def _renderer_class() -> type[Renderer]:
    if importlib.util.find_spec("vllm") is None:
        print("vLLM is not installed here, so a job's prompts may differ from these.", file=sys.stderr)
        return TransformersRenderer
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"  # standard output is for the rows
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    return Renderer
