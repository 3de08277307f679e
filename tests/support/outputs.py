"""Outputs in any state, written by the real checkpoint code with no engine behind it."""

import json
import time
from pathlib import Path

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.answers import as_saved, totals_of
from airflow_provider_rayllm.checkpoint.commit import publish
from airflow_provider_rayllm.checkpoint.documents import Progress, State, Totals
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.plan import decode_schema
from airflow_provider_rayllm.errors import Cause
from airflow_provider_rayllm.io.sinks.contract import MadeBy
from airflow_provider_rayllm.io.sources.contract import source_of
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.inputs import find_input
from airflow_provider_rayllm.planner.planner import Planner
from airflow_provider_rayllm.planner.wanted import Wanted
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.status.runs import Run
from airflow_provider_rayllm.status.summary import Summary


def write_questions(folder, partitions, rows=4, name="questions.jsonl"):
    """``rows`` is a count, or the questions themselves."""
    questions = [f"question {number}" for number in range(rows)] if isinstance(rows, int) else rows
    for partition in partitions:
        path = Path(folder, partition, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            "".join(json.dumps({"id": n, "question": one}) + "\n" for n, one in enumerate(questions))
        )
    return str(folder)


class Attempt:
    """Making one plans and claims, as a job does. The test then plays the job's part, step by step."""

    def __init__(self, input_path, output_path, storage=None, origin=None, **settings):
        self.storage = storage or Storage()
        self.started_at = time.time()
        defaults = {"model": "some/model", "input_column": "question", "rows_per_shard": 1}
        self.spec = JobSpec.parse(
            {"input_path": str(input_path), "output_path": str(output_path), **defaults, **settings}
        )
        job = self.spec.as_job()
        planner = Planner(self.storage, job, Wanted({"model": self.spec.model}, {}), origin or {})
        self._work = {work.name: work for work in planner.plan(find_input(self.storage, job))}
        self._failed = {name: set() for name in self._work}

    def answer(self, partition, shards=None, error_of=lambda question: None):
        """Publish these shards, by default all. An answer is its question, echoed."""
        work = self._work[partition]
        for file, shard in work.plan.shards():
            if shards is not None and shard.number not in shards:
                continue
            schema = decode_schema(work.plan.input_schema)
            source = source_of(self.storage, file.dialect)
            records = source.read(file.path, file.dialect, shard.slice.model_dump(), schema, ["question"], {})
            rows = [_answer(row["question"], error_of(row["question"])) for row in records.rows]
            answers = pa.Table.from_pylist(rows, decode_schema(work.plan.answer_schema))
            data = work.plan.sink.encode(records.table, answers, MadeBy(self.spec.model))
            totals = totals_of(as_saved(answers, range(len(rows))))
            totals.cached_tokens = len(rows)
            work.done[shard.number] = publish(
                work.claim.fence, shard, work.plan.part_name(shard), data, totals
            )
        return self.refresh(partition)

    def fail_shard(self, partition, number, cause, code=None):
        work = self._work[partition]
        work.claim.record_failure(
            next(one for _, one in work.plan.shards() if one.number == number), Cause(cause, code)
        )
        self._failed[partition].add(number)
        return self.refresh(partition)

    def refresh(self, partition, **progress):
        self._work[partition].claim.update(progress=self._progress(partition).model_copy(update=progress))
        return self

    def complete(self, *partitions, **how):
        for partition in partitions or [name for name, work in self._work.items() if work.claim]:
            self.answer(partition, **how)
            self._work[partition].claim.complete(self._progress(partition), keep_chunks=False)
        return self

    def give_up(self, partition, status, error=None, code=None, **progress):
        self._work[partition].claim.give_up(
            status, self._progress(partition).model_copy(update=progress), Cause(error, code)
        )
        return self

    def record_run(self, gpu_hour_price=None, timeline=(), phase="", **summary):
        run = Run(
            started_at=self.started_at,
            summary=Summary(output_path=self.spec.output_path, **summary),
            model=self.spec.model,
            gpu_hour_price=gpu_hour_price,
            timeline=list(timeline),
            partitions=list(self._work),
            phase=phase,
        )
        self.storage.write(
            f"{Layout(self.spec.output_path).runs}/{int(self.started_at * 1000):015d}.run", run.sealed()
        )
        return self

    def _progress(self, partition):
        work = self._work[partition]
        totals = Totals.sum(marker.totals for marker in work.done.values())
        return Progress(
            rows_total=work.plan.rows,
            rows_published=totals.rows,
            shards_total=sum(1 for _ in work.plan.shards()),
            shards_done=len(work.done),
            shards_failed=len(self._failed[partition]),
            totals=totals,
        )


def _answer(question, error):
    if error:
        return {"response_error": error}
    text = f"echo: {question}"
    return {
        "response": text,
        "response_finish_reason": "stop",
        "response_prompt_tokens": 3,
        "response_generated_tokens": 5,
        "response_choices": [{"text": text, "finish_reason": "stop", "generated_tokens": 5}],
    }


def age(folder, seconds):
    """As if the partition's job had last been heard of that long ago."""
    storage, path = Storage(), Layout(str(folder)).state
    state = State.load(storage, path)
    state.updated_at -= seconds
    storage.write(path, state.sealed())


class CountingStorage:
    def __init__(self, storage=None):
        self._storage, self.calls = storage or Storage(), []

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append(name)
            return getattr(self._storage, name)(*arguments)

        return call
