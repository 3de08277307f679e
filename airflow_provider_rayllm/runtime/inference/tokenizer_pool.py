"""Tokenizes away from the engine's event loop."""

import asyncio
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from airflow_provider_rayllm.engines.cores import usable_cores
from airflow_provider_rayllm.engines.models.fetch import local_model
from airflow_provider_rayllm.engines.protocol import EngineSetup, Request
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.renderer import Renderer, TransformersRenderer
from airflow_provider_rayllm.tasks.tokenize import PromptTokenizer

Encoded = list[list[int] | RowError]


class TokenizerPool(Protocol):
    original: PromptTokenizer
    """For what is asked once."""

    async def encode(self, requests: Sequence[Request], max_model_len: int | None) -> Encoded: ...

    def close(self) -> None: ...


def open_pool(setup: EngineSetup, spec: Step) -> TokenizerPool:
    """Blocks until one tokenizer has loaded, so that a wrong chat template shows before the engine starts."""
    config = spec.tokenizer_config
    # The engine needs about three cores of its own. Only long prompts keep more than four threads busy.
    size = config.size or max(2, min(8, usable_cores() // 2))
    first = _load(setup, spec)
    return _ActorPool(first, setup, spec, size) if config.pool == "actors" else _ThreadPool(first, size)


def _load(setup: EngineSetup, spec: Step) -> PromptTokenizer:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the pool is the parallelism
    model = local_model(setup.settings.model, setup.access)
    kind = TransformersRenderer if setup.encoder else Renderer
    renderer = kind(setup, model, spec.has_own_chat_template)
    return PromptTokenizer(renderer, spec, setup.settings.model, setup.default_prompt)


class _ThreadPool:
    def __init__(self, original: PromptTokenizer, size: int) -> None:
        self.original, self._threads = original, ThreadPoolExecutor(size, "tokenize")
        self._threads.submit(original.prepare)  # while the engine starts

    async def encode(self, requests: Sequence[Request], max_model_len: int | None) -> Encoded:
        return await asyncio.wrap_future(self._threads.submit(self.original.encode, requests, max_model_len))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class _TokenizerActor:
    def __init__(self, setup: EngineSetup, spec: Step) -> None:
        self._tokenizer = _load(setup, spec)

    def encode(self, requests: Sequence[Request], max_model_len: int | None) -> Encoded:
        return self._tokenizer.encode(requests, max_model_len)


class _ActorPool:
    """For tokenizers and templates that are slow in Python, which threads cannot run side by side."""

    def __init__(self, original: PromptTokenizer, setup: EngineSetup, spec: Step, size: int) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.original = original
        # They reserve no CPU, since waiting for one on a full node would hang the job.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor_class = ray.remote(num_cpus=0, scheduling_strategy=here)(_TokenizerActor)
        self._actors: list[Any] = [actor_class.remote(setup, spec) for _ in range(size)]
        self._next = itertools.cycle(self._actors)

    async def encode(self, requests: Sequence[Request], max_model_len: int | None) -> Encoded:
        encoded: Encoded = await next(self._next).encode.remote(requests, max_model_len)
        return encoded

    def close(self) -> None:
        import ray

        for actor in self._actors:
            ray.kill(actor)
