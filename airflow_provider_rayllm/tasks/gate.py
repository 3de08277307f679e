"""Which rows a step asks, by its ``when`` and by the earlier answers that it uses."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.earlier import Earlier
from airflow_provider_rayllm.errors import ConfigError, NotAskedError, RowError
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.sources.filters import Filters
from airflow_provider_rayllm.spec.columns import about
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.placeholders import Placeholders


class Gate:
    def __init__(self, step: Step, known: pa.Schema, uses: Collection[str]) -> None:
        """``known`` has the input's columns and ``uses``. Raises for a condition on another."""
        self._step, self._when, self._uses = step, Filters(step.conditions, known, "when"), list(uses)
        self.columns = self._when.columns
        names = Placeholders(step, known.names).columns if uses else ()
        self._spelled = {name: real for name in names if (real := find_column(name, self._uses))}
        # A function can do without an answer, and a prompt cannot.
        self._in_requests, self._in_conditions = (
            set(() if step.row_function else self._spelled.values()),
            {*self.columns},
        )

    def of_the_input(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not find_column(name, self._uses)]

    def cells(self, of_the_input: dict[str, Any], earlier: Earlier) -> dict[str, Any]:
        return (
            of_the_input | earlier.cells | {name: earlier.cells[real] for name, real in self._spelled.items()}
        )

    def refusal(self, cells: Mapping[str, Any], earlier: Earlier) -> RowError | None:
        """A condition on an answer that has failed decides nothing, so the row fails too."""
        try:
            is_left_out = self._in_conditions.isdisjoint(earlier.failed) and not self._when.passes(cells)
        except ConfigError:
            with about(self._step):
                raise
        if is_left_out or not self._in_requests.isdisjoint(earlier.skipped):
            return NotAskedError()
        return (
            RowError(f"It needs {earlier.failed[0]}, which has failed for this row.")
            if earlier.failed
            else None
        )
