"""A dataset's block as a shard: its rows travel with its leases, and its answers with the reports."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, replace

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import ROW, totals_of
from airflow_provider_rayllm.engines.protocol import EngineLimits
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.runtime.messages import ShardFailure
from airflow_provider_rayllm.runtime.transform.checkpoint import KEY, open_checkpoint
from airflow_provider_rayllm.runtime.transform.plan import Plan
from airflow_provider_rayllm.runtime.transform.rows import rows_of
from airflow_provider_rayllm.runtime.work import Finished, LoadedShard, Saved, Work
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.answers import answer_table
from airflow_provider_rayllm.tasks.contract import Asked
from airflow_provider_rayllm.tasks.prompt import PromptBuilder

# Blocks that end within this time share one write.
_GATHER_SECONDS = 1.0


@dataclass(frozen=True)
class Block:
    key: str
    rows: pa.Table
    """The columns that requests are made from, and `KEY`."""
    answer_schema: pa.Schema
    answered: frozenset[int] = frozenset()


class BlockAccount:
    """The scheduler's `Account`."""

    partition, saved_rows, is_taken_over = None, 0, False

    def __init__(self, block: Block, has_answers: bool) -> None:
        self.shard, self.name, self.rows = block, "a block", block.rows.num_rows
        self.has_answers, self.quarantined = has_answers, list[int]()
        self._answers: list[pa.Table] = []
        self.result: Future[tuple[pa.Table, EngineLimits]] = Future()

    def mark_running(self) -> None: ...

    def mark_interrupted(self) -> None: ...

    def add_saved(self, saved: Saved) -> None:
        assert saved.answers is not None
        self._answers.append(saved.answers)
        self.shard = replace(self.shard, answered=self.shard.answered.union(saved.answers[ROW].to_pylist()))

    def mark_published(self, result: EngineLimits) -> None:
        answers = pa.concat_tables(self._answers).sort_by(ROW)
        self.result.set_result((answers.select(self.shard.answer_schema.names), result))

    def mark_failed(self, failure: ShardFailure) -> None:
        self.result.set_exception(RayLLMError(failure.cause, code=failure.code))


class BlockWork(Work):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.spec, plan.spec, plan.spec.checkpoint_config, plan.model.access)
        self._plan, self._saved_at = plan, 0.0

    def load(self, storage: Store, block: Block) -> LoadedShard:
        return self.requests_of(block)

    def requests_of(self, block: Block) -> LoadedShard:
        builder = PromptBuilder(
            self.step, block.answer_schema.names, block.rows.drop_columns(KEY).column_names
        )
        rows, names = rows_of(block.rows, builder.columns), block.rows[KEY].to_pylist()

        def build(row: int) -> Asked:
            return builder.build(rows[row], names[row].hex(), key=builder.keys.of(rows[row], True))

        return LoadedShard(block.rows, build, builder.warnings)

    def saved_rows(self, storage: Store, block: Block) -> set[int]:
        return set(block.answered)

    def save(self, storage: Store, finished: list[Finished]) -> list[Saved]:
        tables = [answer_table(task_of(self.step), one.shard.answer_schema, one.outcomes) for one in finished]
        if checkpoint := open_checkpoint(self._plan):
            keyed = pa.concat_tables(
                table.select(one.shard.answer_schema.names).append_column(
                    KEY, one.shard.rows[KEY].take(table[ROW])
                )
                for one, table in zip(finished, tables, strict=True)
            )
            checkpoint.save(keyed)
            if keyed.num_rows < self.checkpoints.checkpoint_frequency / 2:
                time.sleep(max(0, self._saved_at + _GATHER_SECONDS - time.monotonic()))
            self._saved_at = time.monotonic()
        return [
            Saved(one.shard.key, totals_of(table), table) for one, table in zip(finished, tables, strict=True)
        ]

    def publish(
        self, storage: Store, block: Block, loaded: LoadedShard | None, limits: EngineLimits
    ) -> EngineLimits:
        return limits
