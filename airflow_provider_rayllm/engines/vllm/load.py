"""Keeps an `EngineLoad` up to date, as one of vLLM's statistics loggers."""

import time

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from airflow_provider_rayllm.engines.protocol import EngineLoad
from airflow_provider_rayllm.engines.vllm.install import is_untested


def load_recorder(load: EngineLoad) -> type[StatLoggerBase]:
    knows_the_fields = not is_untested()  # vLLM does not promise to keep them

    class LoadRecorder(StatLoggerBase):
        def __init__(self, vllm_config: VllmConfig, engine_index: int = 0) -> None:
            pass

        def record(
            self,
            scheduler_stats: SchedulerStats | None,
            iteration_stats: IterationStats | None,
            *args: object,
            **kwargs: object,
        ) -> None:
            if scheduler_stats is not None and knows_the_fields:
                load.cache_usage = scheduler_stats.kv_cache_usage
            if iteration_stats is not None:
                load.last_progress = time.monotonic()

        def log_engine_initialized(self) -> None:
            pass

    return LoadRecorder
