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


class Accelerations:
    def __init__(self, setup: EngineSetup, config: VllmConfig) -> None:
        """Adds to ``config`` those that can go there."""
        self._setup = setup
        self._no_attention = why_no_speed_ups(setup) or attention.install(config, setup.settings.vllm_kwargs)

    async def states(self, llm: AsyncLLM) -> dict[str, str]:
        ours = state_of(self._no_attention or await attention.why_off(llm))
        graphs = state_of(why_no_larger_graphs(self._setup))
        return {"cuda_graphs": graphs, "decode_attention": ours, LABEL_TREES: ours}
