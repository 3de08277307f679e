"""Drops a checkpoint once its whole dataset was consumed."""

import logging
import sys
from typing import Any

from airflow_provider_rayllm.errors import describe
from airflow_provider_rayllm.runtime.transform.checkpoint import open_checkpoints
from airflow_provider_rayllm.runtime.transform.plan import Plan

log = logging.getLogger(__name__)


def when_consumed(plans: list[Plan]) -> type:
    """A callback class for Ray Data. Whenever it cannot tell, the checkpoint stays."""
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    class Cleanup(ExecutionCallback):  # type: ignore[misc]
        def after_execution_succeeds(self, executor: Any) -> None:
            # Ray Data also reports success for a consumer that left early. One that reached the end
            # arrives here while the end of the iteration is being handled.
            reached_the_end = isinstance(sys.exception(), StopIteration)
            try:
                if reached_the_end and _gave_every_row(executor, plans[-1].name):
                    for checkpoint in (one for plan in plans for one in open_checkpoints(plan).values()):
                        checkpoint.drop()
            except Exception as error:
                log.warning("The checkpoint was not cleaned up. %s", describe(error))

    return Cleanup


def _gave_every_row(executor: Any, name: str) -> bool:
    ours = [step for step in executor._topology if name in step.name]
    return bool(ours) and not any(map(_is_limited, ours))


def _is_limited(step: Any) -> bool:
    """``take``, ``show`` and ``schema`` add a limit too."""
    return type(step).__name__ == "LimitOperator" or any(map(_is_limited, step.output_dependencies))
