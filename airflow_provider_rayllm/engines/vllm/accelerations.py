"""Which of our speed-ups an engine has, and why it lacks the others."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow_provider_rayllm.engines.protocol import EngineSetup, state_of
from airflow_provider_rayllm.engines.vllm.arguments import why_no_larger_graphs, why_no_speed_ups
from airflow_provider_rayllm.engines.vllm.internals import attention

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine.async_llm import AsyncLLM

LABEL_TREES = "label_trees"
_SCHEDULER = f"{__package__}.internals.scheduler.BatchScheduler"


class Accelerations:
    def __init__(self, setup: EngineSetup, config: VllmConfig) -> None:
        """Adds to ``config`` those that can go there."""
        self._setup = setup
        self._no_worker = why_no_speed_ups(setup) or attention.install(config, setup.settings.vllm_kwargs)
        self._no_scheduler = self._no_worker or _install_the_scheduler(config)

    async def states(self, llm: AsyncLLM) -> dict[str, str]:
        no_attention = no_scheduler = self._no_worker
        if not self._no_worker:
            obstacles: list[tuple[str | None, str | None]] = await llm.collective_rpc("obstacles")
            no_attention, no_scheduler = obstacles[0]
        return {
            "batch_scheduler": state_of(self._no_scheduler or no_scheduler),
            "cuda_graphs": state_of(why_no_larger_graphs(self._setup)),
            "decode_attention": state_of(no_attention),
            LABEL_TREES: state_of(no_attention),
        }


def _install_the_scheduler(config: VllmConfig) -> str | None:
    steps = config.scheduler_config
    if steps.scheduler_cls:
        return "the model or vllm_kwargs chooses another scheduler"
    if not steps.async_scheduling:
        return "it needs async_scheduling"
    steps.scheduler_cls = _SCHEDULER
    return None
