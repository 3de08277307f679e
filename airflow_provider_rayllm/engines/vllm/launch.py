"""From a job's settings to a running ``AsyncLLM``."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

from airflow_provider_rayllm.engines.protocol import EngineDiedError, EngineLoad, EngineSetup
from airflow_provider_rayllm.engines.vllm.arguments import engine_arguments
from airflow_provider_rayllm.engines.vllm.gpu_memory import gpu_bytes, start_lock
from airflow_provider_rayllm.engines.vllm.install import is_untested
from airflow_provider_rayllm.engines.vllm.internals import core_process
from airflow_provider_rayllm.engines.vllm.log import ErrorLog
from airflow_provider_rayllm.engines.vllm.parser_names import reasoning_parser_for
from airflow_provider_rayllm.errors import ConfigError, describe

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine.async_llm import AsyncLLM


def engine_config(setup: EngineSetup, model: str) -> VllmConfig:
    from vllm.config import StructuredOutputsConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    arguments = engine_arguments(setup, model, gpu_bytes() if 0 < setup.gpus < 1 else None)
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
    if setup.needs.dry:
        from airflow_provider_rayllm.engines.vllm import dry

        dry.install(config)
    return config


def launch(setup: EngineSetup, config: VllmConfig, load: EngineLoad, errors: ErrorLog) -> AsyncLLM:
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    from airflow_provider_rayllm.engines.vllm.load import load_recorder

    if not is_untested():
        core_process.use_for_engine_cores()
        if config.parallel_config.worker_cls == "vllm.v1.worker.cpu_worker.CPUWorker":
            config.parallel_config.worker_cls = f"{__package__}.internals.cpu_worker.MendedCPUWorker"
    measures_memory = not config.cache_config.kv_cache_memory_bytes
    with start_lock(measures_memory) if 0 < setup.gpus < 1 else nullcontext():
        try:
            return AsyncLLM.from_vllm_config(
                config,
                usage_context=UsageContext.LLM_CLASS,
                disable_log_stats=setup.settings.vllm_kwargs.get("disable_log_stats", True),
                stat_loggers=[load_recorder(load)],
            )
        except Exception as error:
            raise EngineDiedError(errors.root_cause() or describe(error)) from error
