"""A block between the intake and the worker, and how one step sees it."""

from dataclasses import dataclass

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import as_saved
from airflow_provider_rayllm.checkpoint.earlier import Earlier, earlier_cells
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.keys import short_hash
from airflow_provider_rayllm.runtime.transform.checkpoint import KEY
from airflow_provider_rayllm.runtime.transform.plan import Plan
from airflow_provider_rayllm.runtime.transform.rows import rows_of
from airflow_provider_rayllm.tasks.columns import answer_schema, earlier_answers, with_earlier_columns
from airflow_provider_rayllm.tasks.gate import Gate
from airflow_provider_rayllm.tasks.placeholders import Placeholders


def key_column(step: int) -> str:
    return f"{KEY}.{step}"


def found_by(step: int) -> str:
    """The column with the keys that the intake has looked up, before all earlier answers were known."""
    return f"{key_column(step)}.found"


@dataclass
class Wide:
    """A block's input columns, the answer columns of each step, and its keys."""

    inputs: pa.Table
    answers: dict[int, pa.Table]
    keys: dict[str, pa.Array]

    @classmethod
    def of(cls, block: pa.Table, plan: Plan, steps: frozenset[int]) -> "Wide":
        """``steps`` are those whose columns it has."""
        keys = {name: block[name] for name in block.column_names if name.startswith(KEY)}
        block, numbers = block.drop_columns(list(keys)), {plan.steps[one].output_column: one for one in steps}
        starts = [at for at, name in enumerate(block.column_names) if name in numbers]
        ends = [*starts, block.num_columns]
        answers = {
            numbers[block.column_names[at]]: block.select(range(at, end))
            for at, end in zip(starts, ends[1:], strict=True)
        }
        return cls(block.select(range(ends[0])), answers, keys)

    def table(self) -> pa.Table:
        parts = [self.inputs, *(self.answers[step] for step in sorted(self.answers))]
        columns = [*(column for part in parts for column in part.columns), *self.keys.values()]
        return pa.table(columns, [*(name for part in parts for name in part.column_names), *self.keys])


class StepView:
    def __init__(self, plan: Plan, number: int, inputs: pa.Schema) -> None:
        self.step, self._uses = plan.steps[number], earlier_answers(plan.steps)[number]
        fields = (field for step in plan.steps[:number] for field in answer_schema(step))
        self.known = with_earlier_columns(inputs, fields, self._uses)
        self.gate = Gate(self.step, self.known, self._uses)
        self.has_a_gate = bool(self._uses or self.step.conditions)

    def earlier(self, wide: Wide) -> list[Earlier]:
        rows, used = wide.inputs.num_rows, dict.fromkeys(self._uses.values())
        saved = {step: as_saved(wide.answers[step], range(rows)) for step in used}
        return list(filter(None, earlier_cells(self._uses, saved, rows)))

    def refusals(self, wide: Wide, earlier: list[Earlier]) -> list[tuple[int, RowError]]:
        names = self.gate.of_the_input(self.gate.columns)
        rows = rows_of(wide.inputs, names) if names else [{}] * len(earlier)
        found = (
            self.gate.refusal(self.gate.cells(row, one), one) for row, one in zip(rows, earlier, strict=True)
        )
        return [(row, refusal) for row, refusal in enumerate(found) if refusal]

    def keys(self, of_the_input: list[bytes], earlier: list[Earlier]) -> list[bytes]:
        """A saved answer counts only beside the earlier answers that it was made from."""
        if not self._uses:
            return of_the_input
        return [short_hash(key + one.basis) for key, one in zip(of_the_input, earlier, strict=True)]

    def table(self, wide: Wide) -> pa.Table:
        """The `known` columns."""
        columns = (
            wide.answers[self._uses[name]][name] if name in self._uses else wide.inputs[name]
            for name in self.known.names
        )
        return pa.table(list(columns), self.known.names)


def input_columns_behind(plan: Plan, number: int, inputs: pa.Schema) -> list[str]:
    """Those that a step's requests are made from, also through earlier answers. They tell its rows apart."""
    uses, behind, names = earlier_answers(plan.steps), {number}, list[str]()
    for one in (one for one in range(number, -1, -1) if one in behind):
        behind.update(uses[one].values())
        view = StepView(plan, one, inputs)
        names += view.gate.of_the_input(Placeholders(view.step, view.known.names).columns)
    return names
