"""Runs a small encoder in the worker's own process, on whole batches."""

import asyncio
import gc
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from airflow_provider_rayllm.engines.protocol import (
    ON,
    Completion,
    EncoderModel,
    EngineDiedError,
    EngineLimits,
    EngineLoad,
    EngineSetup,
    Request,
)
from airflow_provider_rayllm.engines.vllm.arguments import engine_environment
from airflow_provider_rayllm.engines.vllm.install import require_vllm
from airflow_provider_rayllm.errors import RowError, describe

log = logging.getLogger(__name__)

_GPU_ROWS, _CPU_ROWS = 4096, 256
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


class EncoderEngine:
    def __init__(self, setup: EngineSetup, encoder: EncoderModel) -> None:
        require_vllm()  # which brings torch and transformers
        os.environ.update(engine_environment(setup))
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # a batch is large enough to share out
        self._setup, self._encoder = setup, encoder
        self._thread = ThreadPoolExecutor(1, "encoder")
        self.limits, self.load = EngineLimits(max_sequences=1), EngineLoad()

    async def start(self, warm_up: Request) -> None:
        if self.limits.batch_rows:  # it was kept warm
            return
        await asyncio.wrap_future(self._thread.submit(self._load))
        setup = self._setup
        rows = int(setup.settings.vllm_kwargs.get("max_num_seqs") or (_GPU_ROWS if setup.gpus else _CPU_ROWS))
        self.limits = EngineLimits(
            accelerations={"batched_encoder": ON},
            max_sequences=rows,
            max_model_len=self._encoder.max_model_len,
            embedding_size=None if self._encoder.pooling == "head" else self._network.width,
            batch_rows=max(1, rows // 2),
        )
        log.info("%s is a small encoder, so it runs in transformers and not in vLLM.", setup.settings.model)

    def _load(self) -> None:
        from airflow_provider_rayllm.engines.encoder.network import Network

        self._network = Network(self._setup, self._encoder)
        # Rows make so many objects that the search for garbage would take a quarter of the time.
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    async def answer(self, request: Request) -> Completion:
        (result,) = await self.answer_batch([request])
        if isinstance(result, RowError):
            raise result
        return result

    async def answer_batch(self, requests: Sequence[Request]) -> list[Completion | RowError]:
        return await asyncio.wrap_future(self._thread.submit(self._answer, requests))

    def _answer(self, requests: Sequence[Request]) -> list[Completion | RowError]:
        texts = [request.token_ids or [] for request in requests]
        try:
            values = self._network(texts)
        except (RuntimeError, IndexError) as error:  # after most of CUDA's errors, the process is of no use
            raise EngineDiedError(describe(error)) from error
        if self._encoder.pooling == "head":
            pairs = zip(texts, values.tolist(), strict=True)
            results = (Completion(len(ids), scores=scores) for ids, scores in pairs)
        else:  # copies, since a vector that is kept for reuse would keep its whole batch
            pairs = zip(texts, values, strict=True)
            results = (Completion(len(ids), embedding=vector.copy()) for ids, vector in pairs)
        return [_refusal(request) or result for request, result in zip(requests, results, strict=True)]

    def tokens_so_far(self, request: Request) -> int:
        return 0

    async def reset(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._network, [[0]]))

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _refusal(request: Request) -> RowError | None:
    if request.image_sources:
        return RowError("The prompt has an image, but the model takes none. Use a vision model.")
    if request.options.dimensions:
        return RowError(
            "The row sets dimensions, which only a Matryoshka model allows. If this is one, declare it in "
            "vllm_kwargs: {hf_overrides: {is_matryoshka: true}}."
        )
    return None
