"""vLLM's async engine, behind the engine protocol."""

import asyncio
import functools
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_provider_rayllm.engines.protocol import (
    VECTOR,
    Completion,
    EngineDiedError,
    EngineLimits,
    EngineLoad,
    EngineSetup,
    PairIds,
    Request,
)
from airflow_provider_rayllm.engines.vllm import attention, process, scheduler
from airflow_provider_rayllm.engines.vllm.arguments import could_use_fp8, engine_arguments, engine_environment
from airflow_provider_rayllm.engines.vllm.gpu_memory import card_bytes, start_lock
from airflow_provider_rayllm.engines.vllm.install import require_vllm
from airflow_provider_rayllm.engines.vllm.labels import LabelTree
from airflow_provider_rayllm.engines.vllm.log import ErrorLog
from airflow_provider_rayllm.engines.vllm.nodes import OtherNodes
from airflow_provider_rayllm.engines.vllm.parser_names import reasoning_parser_for
from airflow_provider_rayllm.engines.vllm.parsers import AnswerParser, check_parsers, needs_parsing
from airflow_provider_rayllm.engines.vllm.requests import (
    check_sampling,
    next_token_arguments,
    sampling_arguments,
    to_completion,
)
from airflow_provider_rayllm.errors import ConfigError, RowError, describe
from airflow_provider_rayllm.models.adapters import Adapter
from airflow_provider_rayllm.spec.sampling import SamplingParams as Sampling


class VLLMEngine:
    def __init__(self, setup: EngineSetup) -> None:
        require_vllm()
        os.environ.update(engine_environment(setup))
        if setup.hub_token:  # as an argument, vLLM would print it with its config
            os.environ["HF_TOKEN"] = setup.hub_token
        self._setup, self._errors = setup, ErrorLog()
        process.start_importing()
        self.limits, self.load = EngineLimits(max_sequences=1), EngineLoad()
        self._llm: Any = None
        # The prefix cache knows an adapter by its number, so none is used twice.
        self._request_ids, self._lora_ids = itertools.count(), itertools.count(1)
        self._in_flight: dict[int, tuple[str, dict[str, int]]] = {}
        """By ``id(request)``: its name in vLLM, and the tokens last seen of each of its answers."""
        self._adapters: dict[Adapter, asyncio.Future[Any]] = {}
        self._label_questions = functools.lru_cache(maxsize=8)(self._questions_for)

    async def start(self, trial: Request) -> None:
        if self._llm is not None:
            return await asyncio.to_thread(_check_trial, trial, self._llm.vllm_config)
        self._llm = await asyncio.to_thread(self._launch, trial)
        config = self._llm.vllm_config
        self._model_defaults = config.model_config.get_diff_sampling_param()
        embedding_size = None
        if self._setup.needs.pooling == VECTOR:
            probe = await self.answer(Request(trial.sampling, token_ids=[0]))
            embedding_size = probe.dimensions
        self.limits = EngineLimits(
            max_sequences=config.scheduler_config.max_num_seqs,
            max_model_len=config.model_config.max_model_len,
            cache_tokens=getattr(config.cache_config, "kv_cache_size_tokens", None),
            embedding_size=embedding_size,
            could_use_fp8=could_use_fp8(self._setup, config),
        )

    def _launch(self, trial: Request) -> Any:
        from vllm import AsyncEngineArgs
        from vllm.config import StructuredOutputsConfig
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        process.use_for_engine_cores()
        setup = self._setup
        shares_a_card = 0 < setup.gpus < 1
        self._other_nodes = OtherNodes(setup)
        self._other_nodes.copy_folder(self._errors.folder)
        model = self._other_nodes.fetch_model()
        arguments = engine_arguments(setup, model, card_bytes() if shares_a_card else None)
        try:
            if options := arguments.get("structured_outputs_config"):
                arguments["structured_outputs_config"] = StructuredOutputsConfig(**options)
            if setup.needs.reasoning:
                arguments["reasoning_parser"] = reasoning_parser_for(setup.needs.reasoning, arguments)
            # Without this context the engine runs 128 sequences at a time, where the LLM class runs 1,024.
            config = AsyncEngineArgs(**arguments).create_engine_config(UsageContext.LLM_CLASS)
        except ConfigError:
            raise
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ConfigError(f"vLLM refused the model or vllm_kwargs. {describe(error)}") from error
        _check_trial(trial, config)
        if config.parallel_config.worker_cls == "vllm.v1.worker.cpu_worker.CPUWorker":
            config.parallel_config.worker_cls = f"{__package__}.cpu_worker.SeededCPUWorker"
        attention.install(config, setup.settings.vllm_kwargs)
        scheduler.install(config, setup.settings.vllm_kwargs)
        if setup.needs.dry:
            from airflow_provider_rayllm.engines.vllm import dry

            dry.install(config)
        with start_lock(not arguments.get("kv_cache_memory_bytes")) if shares_a_card else nullcontext():
            try:
                return AsyncLLM.from_vllm_config(
                    config,
                    usage_context=UsageContext.LLM_CLASS,
                    disable_log_stats=arguments["disable_log_stats"],
                    stat_loggers=[_load_recorder(self.load)],
                )
            except Exception as error:
                raise EngineDiedError(self._errors.root_cause() or describe(error)) from error

    async def answer(self, request: Request) -> Completion:
        if request.options.labels and not self._setup.needs.pooling:
            return await self._weigh_labels(request)
        first, *others = await self._answer_all([request, *request.further])
        first.add_further(others)
        return first

    async def _weigh_labels(self, request: Request) -> Completion:
        tree, questions = self._label_questions(request.options.labels)
        prompt = request.token_ids or []
        # After the first, each question finds the prompt in the cache.
        answers = await self._answer_all(
            [
                replace(request, sampling=sampling, token_ids=prompt + path, images=list(request.images))
                for path, sampling in questions
            ]
        )
        scores = tree.probabilities([answer.scores for answer in answers])
        cached = min(answers[0].cached_tokens, len(prompt))
        return Completion(len(prompt), cached_tokens=cached, warnings=tree.warnings, scores=scores)

    def _questions_for(self, labels: Sequence[str]) -> tuple[LabelTree, list[tuple[list[int], Sampling]]]:
        tokenizer = self._llm.renderer.tokenizer
        tree = LabelTree(labels, lambda label: tokenizer.encode(label, add_special_tokens=False))
        return tree, [(list(path), Sampling(logprob_token_ids=wanted)) for path, wanted in tree.questions]

    async def _answer_all(self, requests: Sequence[Request]) -> list[Completion]:
        if len(requests) == 1:
            return [await self._answer_or_abort(requests[0])]
        tasks = [asyncio.ensure_future(self._answer_or_abort(one)) for one in requests]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _answer_or_abort(self, request: Request) -> Completion:
        name = str(next(self._request_ids))
        self._in_flight[id(request)] = name, {}
        try:
            return await self._answer(request, name)
        except (Exception, asyncio.CancelledError) as error:
            is_dead = self._llm.errored or type(error).__name__ == "EngineDeadError"
            if not is_dead:  # vLLM aborts a request itself only once it has finished adding it
                await self._llm.abort(name)
            elif isinstance(error, Exception):
                raise EngineDiedError(self._errors.root_cause() or "Its process ended.") from error
            raise
        finally:
            self._in_flight.pop(id(request), None)

    def tokens_so_far(self, request: Request) -> int:
        name, seen = self._in_flight.get(id(request), ("", {}))
        outputs = self._llm.output_processor
        # vLLM forgets each of n answers as it ends, and the sum must not fall then.
        for part in outputs.external_req_ids.get(name, ()):
            seen[part] = outputs.request_states[part].stats.num_generation_tokens
        return sum(seen.values())

    async def _answer(self, request: Request, name: str) -> Completion:
        from vllm import PoolingParams, SamplingParams

        prompt: dict[str, Any] = {"prompt_token_ids": list(request.token_ids or ())}
        if request.images:
            prompt["multi_modal_data"] = {"image": request.images}
        # The renderer prepares images on a thread. Given a plain prompt, the engine would do it on the loop.
        with _refusals(Exception if request.images else ValueError):  # image processors raise many kinds
            try:
                rendered = await self._llm.renderer.process_for_engine_async(prompt, time.time())
            finally:
                request.images.clear()  # makes room for those of later rows
        adapter = request.adapter and await self._lora_request(request.adapter)
        if pooling := self._setup.needs.pooling:
            params = PoolingParams(task=pooling, dimensions=request.options.dimensions)
            if isinstance(request.token_ids, PairIds):
                params.extra_kwargs = {"compressed_token_type_ids": request.token_ids.second_at}
            output = await _last(self._llm.encode(rendered, params, name, lora_request=adapter))
            tokens, values = len(output.prompt_token_ids), output.outputs.data.tolist()
            if pooling == VECTOR:
                return Completion(tokens, embedding=values)
            return Completion(tokens, cached_tokens=output.num_cached_tokens or 0, scores=values)
        if request.options.labels:
            wanted = request.sampling.logprob_token_ids or []
            params = SamplingParams(**next_token_arguments(wanted), skip_clone=True)
            output = await _last(self._llm.generate(rendered, params, name, lora_request=adapter))
            (found,) = output.outputs[0].logprobs
            logprobs = [found[token].logprob for token in wanted]
            return Completion(0, cached_tokens=output.num_cached_tokens or 0, scores=logprobs)

        config, tokenizer = self._llm.vllm_config, self._llm.renderer.tokenizer
        check_sampling(request.sampling, config)
        with _refusals(ValueError, TypeError):  # the latter for a field that this vLLM lacks
            arguments = sampling_arguments(request.sampling, self._model_defaults)
            parser = AnswerParser(request, config, tokenizer) if needs_parsing(request, config) else None
            reasoning = parser.adjust(arguments) if parser else {}
            params = SamplingParams(**{**arguments, "seed": request.seed}, skip_clone=True)
        output = await _last(self._llm.generate(rendered, params, name, lora_request=adapter, **reasoning))
        if output.prompt_logprobs or output.outputs[0].logprobs:
            completion = await asyncio.to_thread(to_completion, output, tokenizer)
        else:
            completion = to_completion(output, tokenizer)
        if parser:
            completion.warnings = parser.warnings
            for one in output.outputs:
                parser.split(completion.choices[one.index], list(one.token_ids))
        return completion

    def _lora_request(self, adapter: Adapter) -> asyncio.Future[Any]:
        if adapter not in self._adapters:
            self._adapters[adapter] = asyncio.ensure_future(self._add_lora(adapter, next(self._lora_ids)))
        return asyncio.shield(self._adapters[adapter])

    async def _add_lora(self, adapter: Adapter, number: int) -> Any:
        from vllm.lora.request import LoRARequest

        if adapter.is_a_copy:
            await asyncio.to_thread(self._other_nodes.copy_folder, Path(adapter.folder))
        # Here a bad adapter is an exception. On its first use in a batch, it would kill the engine.
        lora = LoRARequest(f"{number}:{adapter.name}", number, adapter.folder)
        with _refusals(Exception):  # the core sends back no more than the text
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
        if self._llm is not None:
            await asyncio.to_thread(self._llm.shutdown)


def _check_trial(trial: Request, config: Any) -> None:
    from vllm.tokenizers import cached_tokenizer_from_config

    try:
        check_sampling(trial.sampling, config)
    except RowError as error:
        raise ConfigError(f"sampling_params: {error}") from None
    if needs_parsing(trial, config) or trial.options.tool_parser:
        check_parsers(trial, config, cached_tokenizer_from_config(config.model_config))


@contextmanager
def _refusals(*kinds: type[Exception]) -> Iterator[None]:
    """These kinds, and vLLM's own exceptions, are how vLLM refuses one request."""
    try:
        yield
    except Exception as error:
        kind = type(error)
        if kind.__name__ == "EngineDeadError" or not (
            issubclass(kind, kinds) or kind.__module__.startswith("vllm.")
        ):
            raise
        raise RowError(f"vLLM refused the request. {describe(error.__cause__ or error)}") from None


async def _last(outputs: Any) -> Any:
    with _refusals(ValueError):
        return [output async for output in outputs][-1]


def _load_recorder(load: EngineLoad) -> type:
    from vllm.v1.metrics.loggers import StatLoggerBase

    class LoadRecorder(StatLoggerBase):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            pass

        def record(self, scheduler_stats: Any, iteration_stats: Any, *args: Any, **kwargs: Any) -> None:
            if scheduler_stats is not None:
                load.cache_usage = scheduler_stats.kv_cache_usage
            if iteration_stats is not None:
                load.last_progress = time.monotonic()
                load.preemptions += iteration_stats.num_preempted_reqs

        def log_engine_initialized(self) -> None:
            pass

    return LoadRecorder
