"""A dataset's block as a shard: its rows travel with its leases, and its answers with the reports."""

import time
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ROW, totals_of
from airflow_provider_rayllm.engines.protocol import EngineLimits
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.runtime.messages import ShardFailure
from airflow_provider_rayllm.runtime.transform.checkpoint import KEY, open_checkpoints
from airflow_provider_rayllm.runtime.transform.plan import Plan
from airflow_provider_rayllm.runtime.transform.rows import rows_of
from airflow_provider_rayllm.runtime.work import Finished, LoadedShard, Saved, Work
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.answers import answer_table
from airflow_provider_rayllm.tasks.contract import Asked
from airflow_provider_rayllm.tasks.prompt import PromptBuilder

# Blocks that end within this time share one write.
_GATHER_SECONDS = 1.0


class BlockStep(NamedTuple):
    rows: pa.Table
    """The columns that its requests are made from."""
    keys: list[bytes]
    answer_schema: pa.Schema


@dataclass(frozen=True)
class Block:
    key: str
    steps: dict[int, BlockStep]
    answered: frozenset[int] = frozenset()
    """Places in `LoadedShard.requests`."""


class BlockAccount:
    """The scheduler's `Account`."""

    partition, is_taken_over = None, False

    def __init__(self, block: Block, has_answers: bool) -> None:
        self.shard, self.name, self.saved_rows = block, "a block", len(block.answered)
        self.rows = sum(len(step.keys) for step in block.steps.values())
        self.has_answers, self.quarantined = has_answers, list[int]()
        self._answers: dict[int, list[pa.Table]] = {number: [] for number in block.steps}
        self.result: Future[tuple[dict[int, list[pa.Table]], EngineLimits]] = Future()

    def mark_running(self) -> None: ...

    def mark_interrupted(self) -> None: ...

    def add_saved(self, saved: Saved) -> None:
        assert saved.answers is not None
        self._answers[saved.step].append(saved.answers)
        steps = list(self.shard.steps)
        places = (row * len(steps) + steps.index(saved.step) for row in saved.answers[ROW].to_pylist())
        self.shard = replace(self.shard, answered=self.shard.answered.union(places))

    def mark_published(self, result: EngineLimits) -> None:
        self.result.set_result((self._answers, result))

    def mark_failed(self, failure: ShardFailure) -> None:
        self.result.set_exception(RayLLMError(failure.cause, code=failure.code))


class BlockWork(Work):
    def __init__(self, plan: Plan) -> None:
        steps = {number: model.step for number, model in plan.models.items()}
        super().__init__(steps, plan.group.pool, plan.spec.checkpoint_config, plan.model.access)
        self._plan, self._saved_at = plan, 0.0

    def load(self, storage: Store, block: Block) -> LoadedShard:
        return self.requests_of(block)

    def requests_of(self, block: Block) -> LoadedShard:
        def build(builder: PromptBuilder, rows: list[dict[str, Any]], names: list[bytes], row: int) -> Asked:
            return builder.build(rows[row], names[row].hex(), key=builder.keys.of(rows[row], True))

        builds, warnings = {}, []
        for number, (table, keys, answer_schema) in block.steps.items():
            builder = PromptBuilder(self.steps[number], answer_schema.names, table.column_names)
            builds[number] = partial(build, builder, rows_of(table, builder.columns), keys)
            warnings.append(builder.warnings)
        return LoadedShard(table, builds, warnings)

    def saved_rows(self, storage: Store, block: Block) -> set[int]:
        return set(block.answered)

    def save(self, storage: Store, finished: list[Finished]) -> list[Saved]:
        saved, keyed, checkpoints = [], defaultdict[int, list[pa.Table]](list), open_checkpoints(self._plan)
        for one in finished:
            for number, outcomes in one.by_step(list(one.shard.steps)):
                _, keys, schema = one.shard.steps[number]
                table = answer_table(task_of(self.steps[number]), schema, outcomes)
                saved.append(Saved(one.shard.key, totals_of(table), number, table))
                own = pa.array([keys[row] for row, _ in outcomes], pa.binary())
                keyed[number].append(table.select(schema.names).append_column(KEY, own))
        if checkpoints:
            for number, tables in keyed.items():
                checkpoints[number].save(pa.concat_tables(tables))
            if sum(one.totals.rows for one in saved) < self.checkpoints.checkpoint_frequency / 2:
                time.sleep(max(0, self._saved_at + _GATHER_SECONDS - time.monotonic()))
            self._saved_at = time.monotonic()
        return saved

    def publish(
        self, storage: Store, block: Block, loaded: LoadedShard | None, limits: EngineLimits
    ) -> EngineLimits:
        return limits
