"""vLLM's scheduler, changed so that the card need not wait for it on a large batch of structured answers.

With a grammar, its one thread takes longer over an answer's token than the card does, even for an 8B model.
"""

from concurrent.futures import Future
from typing import Any

import xgrammar
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from airflow_provider_rayllm.engines.cores import usable_cores
from airflow_provider_rayllm.engines.vllm.arguments import GRAPH_SIZES

# Two engines on a card have no more each. They hide each other's work, and gain nothing from small steps.
_MANY_ANSWERS = 512
_MOST_MASK_THREADS = 4


class BatchScheduler(AsyncScheduler):  # type: ignore[misc]
    max_num_scheduled_tokens: int

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._most_tokens = self.max_num_scheduled_tokens
        self._paced_tokens = min(self._most_tokens, max(GRAPH_SIZES[-1], 2 * self.max_num_running_reqs))
        self._matchers = xgrammar.BatchGrammarMatcher(max(1, min(_MOST_MASK_THREADS, usable_cores() // 2)))

    def schedule(self, *arguments: Any, **named: Any) -> Any:
        # Prompts that enter all at once leave steps with answers alone, which the card ends before we do.
        answers = sum(one.use_structured_output and one.num_output_tokens > 0 for one in self.running)
        self.max_num_scheduled_tokens = self._paced_tokens if answers > _MANY_ANSWERS else self._most_tokens
        return super().schedule(*arguments, **named)

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        grammars = self.structured_output_manager
        if isinstance(grammars.backend, XgrammarBackend):  # the first grammar decides that
            grammars.fill_bitmask_parallel_batch_size = self.max_num_running_reqs
            grammars._async_submit_fill_bitmask = self._fill_masks
        return super().get_grammar_bitmask(scheduler_output)

    def _fill_masks(self, batch: list[tuple[Any, int, bool]]) -> Future[None]:
        """In one call. vLLM's threads take longer to pass Python's lock around than to fill a mask."""
        grammars, matchers, rows, free = self.structured_output_manager, [], [], []
        for grammar, row, applies in batch:
            if applies and not grammar.is_terminated():
                matchers.append(grammar.matcher)
                rows.append(row)
            else:
                free.append(row)
        self._matchers.batch_fill_next_token_bitmask(matchers, grammars._grammar_bitmask, rows)
        grammars._grammar_bitmask.numpy()[free] = -1
        filled = Future[None]()
        filled.set_result(None)
        return filled
