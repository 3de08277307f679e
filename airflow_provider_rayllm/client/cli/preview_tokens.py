"""Token counts for ``rayllm preview``. They need the model's tokenizer and config, but not its weights."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from airflow_provider_rayllm.engines.models.config import ModelConfig
from airflow_provider_rayllm.engines.models.identity import identify
from airflow_provider_rayllm.engines.protocol import Request
from airflow_provider_rayllm.engines.vllm.install import check_arguments
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.planner.model import fit_to_the_model
from airflow_provider_rayllm.planner.tokenizer import load_tokenizer, require_transformers
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.tasks import task_of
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
    try:
        require_transformers("Counting tokens needs a tokenizer.")
    except ConfigError as error:
        if required:
            raise
        print(error, file=sys.stderr)
        return None
    check_arguments(spec.vllm_kwargs)
    identity = identify(spec.model, access, spec.vllm_kwargs.get("revision"))
    spec, encoder = fit_to_the_model(spec, identity, access)
    if task_of(spec).hears:
        return None
    kind = TransformersRenderer if encoder else _renderer_class()
    tokenizer = load_tokenizer(spec, identity, access, encoder, kind)
    return TokenCounter(spec, tokenizer, (encoder or ModelConfig(spec, identity, access)).max_model_len)


def _renderer_class() -> type[Renderer]:
    if importlib.util.find_spec("vllm") is None:
        print("vLLM is not installed here, so a job's prompts may differ from these.", file=sys.stderr)
        return TransformersRenderer
    os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"  # standard output is for the rows
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    return Renderer
