"""vLLM's async engine, behind the engine protocol."""

from __future__ import annotations

import asyncio
import functools
import itertools
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from airflow_provider_rayllm.engines.models.adapters import Adapter
from airflow_provider_rayllm.engines.protocol import (
    ON,
    Completion,
    EngineDiedError,
    EngineLimits,
    EngineLoad,
    EngineSetup,
    Request,
    TokenIds,
    Tokens,
)
from airflow_provider_rayllm.engines.vllm.accelerations import LABEL_TREES, Accelerations
from airflow_provider_rayllm.engines.vllm.arguments import could_use_fp8, engine_environment
from airflow_provider_rayllm.engines.vllm.classifier import Classifier
from airflow_provider_rayllm.engines.vllm.install import is_untested, require_vllm, version_warnings
from airflow_provider_rayllm.engines.vllm.internals import core_process
from airflow_provider_rayllm.engines.vllm.labels import LabelTree
from airflow_provider_rayllm.engines.vllm.launch import engine_config, launch
from airflow_provider_rayllm.engines.vllm.log import ErrorLog
from airflow_provider_rayllm.engines.vllm.nodes import OtherNodes
from airflow_provider_rayllm.engines.vllm.parsers import ReasoningArguments, check_parsers, needs_parsing
from airflow_provider_rayllm.engines.vllm.requests import (
    Generation,
    pooling_params,
    refusals,
    to_completion,
    to_pooled_completion,
)
from airflow_provider_rayllm.errors import ConfigError, RowError

if TYPE_CHECKING:
    from vllm import RequestOutput, SamplingParams
    from vllm.config import VllmConfig
    from vllm.inputs import EngineInput, TokensPrompt
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.async_llm import AsyncLLM

Output = TypeVar("Output")

_ONE_TOKEN = {"max_tokens": 1, "min_tokens": 0, "routed_experts_prompt_start": 0}


class VLLMEngine:
    _llm: AsyncLLM

    def __init__(self, setup: EngineSetup) -> None:
        require_vllm()
        os.environ.update(engine_environment(setup))
        if setup.hub_token:  # as an argument, vLLM would print it with its config
            os.environ["HF_TOKEN"] = setup.hub_token
        self._setup, self._errors, self._is_running = setup, ErrorLog(), False
        if not is_untested():
            core_process.start_importing()
        self.limits = EngineLimits(max_sequences=1, tokenizes_itself=setup.needs.speech)
        self.load = EngineLoad()
        # The prefix cache knows an adapter by its number, so none is used twice.
        self._request_ids, self._lora_ids = itertools.count(), itertools.count(1)
        self._in_flight: dict[int, tuple[str, dict[str, int]]] = {}
        """By ``id(request)``: its name in vLLM, and the tokens last seen of each of its answers."""
        self._adapters: dict[Adapter, asyncio.Future[LoRARequest]] = {}
        self._classifier = functools.lru_cache(maxsize=64)(self._classifier_for)

    async def start(self, warm_up: Request) -> None:
        try:
            if self._is_running:
                await asyncio.to_thread(_check_warm_up, warm_up, self._llm.vllm_config)
            else:
                accelerations = await asyncio.to_thread(self._launch, warm_up)
                self._accelerations = await accelerations.states(self._llm)
            # What vLLM refuses or dies of here, it would for every row.
            sampling = warm_up.sampling.model_copy(update=_ONE_TOKEN)
            ids = TokenIds([0])
            ids.labels = ((0,), (1,)) if warm_up.options.labels else ()
            first = await self.answer(replace(warm_up, sampling=sampling, token_ids=ids))
        except RowError as error:
            raise ConfigError(f"No row can be answered with these settings. {error}") from None
        config = self._llm.vllm_config
        self.limits = replace(
            self.limits,
            max_sequences=config.scheduler_config.max_num_seqs,
            max_model_len=config.model_config.max_model_len,
            cache_tokens=config.cache_config.kv_cache_size_tokens,
            embedding_size=first.dimensions or None,
            could_use_fp8=could_use_fp8(self._setup, config),
            accelerations=self._accelerations,
            warnings=version_warnings(),
        )

    def _launch(self, warm_up: Request) -> Accelerations:
        self._other_nodes = OtherNodes(self._setup)
        self._other_nodes.copy_folder(self._errors.folder)
        config = engine_config(self._setup, self._other_nodes.fetch_model())
        _check_warm_up(warm_up, config)  # before the minutes that a start can take
        accelerations = Accelerations(self._setup, config)
        self._llm = launch(self._setup, config, self.load, self._errors)
        self._model_defaults, self._is_running = config.model_config.get_diff_sampling_param(), True
        return accelerations

    async def answer(self, request: Request) -> Completion:
        if pooling := self._setup.needs.pooling:
            return await self._pool(request, pooling)
        if isinstance(ids := request.token_ids, TokenIds) and ids.labels:
            return await self._classifier(ids.labels).classify(request)
        tokenizer = self._llm.renderer.get_tokenizer()
        generation = Generation(request, self._llm.vllm_config, tokenizer, self._model_defaults)
        output = await self._generate(request, generation.params, reasoning=generation.reasoning)
        if output.prompt_logprobs or output.outputs[0].logprobs:
            completion = await asyncio.to_thread(to_completion, output, tokenizer)
        else:
            completion = to_completion(output, tokenizer)
        if parser := generation.parser:
            completion.warnings = parser.warnings
            for one in output.outputs:
                parser.split(completion.choices[one.index], list(one.token_ids))
        return completion

    def _classifier_for(self, labels: Sequence[Tokens]) -> Classifier:
        tree, longest = LabelTree(labels), self._llm.model_config.max_model_len - 1
        return Classifier(tree, self._generate, longest if self._accelerations[LABEL_TREES] == ON else 0)

    async def _pool(self, request: Request, pooling: str) -> Completion:
        async with self._sending(request) as (prompt, name, lora):
            output = await _last(self._llm.encode(prompt, pooling_params(request, pooling), name, lora))
        return to_pooled_completion(output, pooling)

    async def _generate(
        self,
        request: Request,
        params: SamplingParams,
        priority: int = 0,
        reasoning: ReasoningArguments | None = None,
    ) -> RequestOutput:
        reasoning = reasoning or {}
        async with self._sending(request) as (prompt, name, lora):
            return await _last(
                self._llm.generate(prompt, params, name, lora_request=lora, priority=priority, **reasoning)
            )

    @asynccontextmanager
    async def _sending(self, request: Request) -> AsyncIterator[tuple[EngineInput, str, LoRARequest | None]]:
        """Gives the prompt, a name and the adapter. An error or a cancellation ends the request in vLLM."""
        name = str(next(self._request_ids))
        self._in_flight[id(request)] = name, {}
        try:
            prompt = await self._render(request)
            yield prompt, name, await self._lora_request(request.adapter) if request.adapter else None
        except (Exception, asyncio.CancelledError) as error:
            is_dead = self._llm.errored or type(error).__name__ == "EngineDeadError"
            if not is_dead:  # vLLM aborts a request itself only once it has finished adding it
                await self._llm.abort(name)
            elif isinstance(error, Exception):
                raise EngineDiedError(self._errors.root_cause() or "Its process ended.") from error
            raise
        finally:
            self._in_flight.pop(id(request), None)

    def tokens_so_far(self, request: Request) -> int | None:
        if is_untested():
            return None
        from airflow_provider_rayllm.engines.vllm.internals.progress import generated_tokens

        name, seen = self._in_flight.get(id(request), ("", {}))
        seen |= generated_tokens(self._llm, name)  # the sum must not fall when one of n answers ends
        return sum(seen.values())

    async def _render(self, request: Request) -> EngineInput:
        prompt: TokensPrompt = {"prompt_token_ids": list(request.token_ids or ())}
        if request.images:
            prompt["multi_modal_data"] = {"image": request.images}
        # The renderer prepares images on a thread. Given a plain prompt, the engine would do it on the loop.
        with refusals(Exception if request.images else ValueError):  # image processors raise many kinds
            try:
                return await self._llm.renderer.process_for_engine_async(prompt, time.time())
            finally:
                request.images.clear()  # makes room for those of later rows

    def _lora_request(self, adapter: Adapter) -> asyncio.Future[LoRARequest]:
        if adapter not in self._adapters:
            self._adapters[adapter] = asyncio.ensure_future(self._add_lora(adapter, next(self._lora_ids)))
        return asyncio.shield(self._adapters[adapter])

    async def _add_lora(self, adapter: Adapter, number: int) -> LoRARequest:
        from vllm.lora.request import LoRARequest

        if adapter.is_a_copy:
            await asyncio.to_thread(self._other_nodes.copy_folder, Path(adapter.folder))
        # Here a bad adapter is an exception. On its first use in a batch, it would kill the engine.
        lora = LoRARequest(f"{number}:{adapter.name}", number, adapter.folder)
        with refusals(Exception):  # the core sends back no more than the text
            await self._llm.add_lora(lora)
        return lora

    async def reset(self) -> None:
        while self._in_flight:  # they are cancelled, and each is telling the core so
            await asyncio.sleep(0.01)
        adapters, self._adapters, self._errors = self._adapters, {}, ErrorLog()
        for lora in await asyncio.gather(*adapters.values(), return_exceptions=True):
            if not isinstance(lora, BaseException):
                await self._llm.remove_lora(lora.lora_int_id)
        # These go through the core's loop to each rank, so they also show that those answer.
        await self._llm.reset_mm_cache()
        await self._llm.reset_encoder_cache()

    async def close(self) -> None:
        if self._is_running:
            await asyncio.to_thread(self._llm.shutdown)


def _check_warm_up(warm_up: Request, config: VllmConfig) -> None:
    from vllm.tokenizers import cached_tokenizer_from_config

    if config.model_config.runner_type == "pooling":
        return
    tokenizer = cached_tokenizer_from_config(config.model_config)
    if needs_parsing(warm_up, config) or warm_up.options.tool_parser:
        check_parsers(warm_up, config, tokenizer)
    Generation(warm_up, config, tokenizer, {})


async def _last(outputs: AsyncIterator[Output]) -> Output:
    with refusals(ValueError):
        return [output async for output in outputs][-1]
