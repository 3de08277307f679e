"""Plays random histories of columns against an oracle that knows the output, and what may be paid for.

RAYLLM_HISTORIES sets how many, and RAYLLM_HISTORY_SEED which.
"""

import itertools
import os
import random
from collections import Counter
from dataclasses import fields
from unittest import mock

import pytest

from airflow_provider_rayllm.engines.protocol import Completion
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.runtime import fleet, worker
from airflow_provider_rayllm.runtime.file_work import FileWork
from tests.support.fake_engine import FakeEngine
from tests.support.jobs import LocalBackend, read_output

FIRST = int(os.environ.get("RAYLLM_HISTORY_SEED", "1"))
# Each column's variants. The fake model's label is the one that the prompt names most, or else the first.
VARIANTS = {
    "topic": [
        {"task": "classify", "labels": ["x", "y"], "template": f"{word} {{input}}"} for word in ("T", "T y")
    ],
    "plain": [{"template": f"{word} {{input}}"} for word in "PQ"],
    "summary": [{"template": "S {input} {topic}", "when": when} for when in (None, [("topic", "=", "x")])],
    "other": [
        {"template": f"{word} {{input}}", "input_column": "summary", "model": "other"} for word in "OR"
    ],
}
USES = {"summary": "topic", "other": "summary"}


def expected(row, columns):
    """The row's answers, and the prompts behind them."""
    cells, prompts = dict(row), []
    for name, column in columns.items():
        text = cells[column.get("input_column", "question")]
        if text is None or (column.get("when") and cells["topic"] != "x"):
            cells[name] = None
            continue
        prompts.append(prompt := column["template"].format(input=text, **cells))
        cells[name] = max("xy", key=prompt.count) if name == "topic" else f"echo: {prompt}"
    return cells, prompts


class History:
    def __init__(self, job, other, seed):
        self.job, self.other, self.random = job, other, random.Random(seed)
        self.chosen, self.files, self.ids = {"topic": 0, "summary": 1}, {}, itertools.count()
        self.stored, self.published = set(), {}
        for day in "ab":
            self.a_file_arrives_or_is_edited(f"dt={day}/0.jsonl")

    def a_file_arrives_or_is_edited(self, name=None):
        name = name or f"dt={self.random.choice('ab')}/{self.random.randrange(2)}.jsonl"
        ids = [next(self.ids) for _ in range(self.random.randint(1, 3))]
        new = [{"id": one, "question": f"{one} {self.random.choice(['x', 'x x', 'y', 'z'])}"} for one in ids]
        self.files[name] = [*new, *self.files.get(name, [])[:2]]
        self.job.write(self.files[name], name)

    def a_column_is_added_or_changed(self):
        name = self.random.choice(list(VARIANTS))
        if name not in USES or USES[name] in self.chosen:
            self.chosen[name] = 1 - self.chosen.get(name, self.random.randrange(2))

    def a_column_is_removed(self):
        name = self.random.choice(
            [one for one in self.chosen if all(USES.get(other) != one for other in self.chosen)]
        )
        if len(self.chosen) > 1:
            del self.chosen[name]

    def run(self, ending):
        columns = {name: VARIANTS[name][self.chosen[name]] for name in VARIANTS if name in self.chosen}
        right = {day: {} for day in ("dt=a", "dt=b")}
        wanted = set()
        for name, row in ((name, row) for name, rows in self.files.items() for row in rows):
            right[name[:4]][row["id"]], prompts = expected(row, columns)
            wanted.update(prompts)
        summary, paid, saved = self.watched(columns, ending)
        assert summary.state == "succeeded" or ending != "well", summary.error
        assert paid.keys() <= wanted - self.stored, "a stored answer was paid for again"
        assert ending != "well" or set(paid.values()) <= {1}
        self.stored |= saved
        for day, rows in right.items():
            if not (self.job.output / day / "_SUCCESS").exists():
                assert summary.state != "succeeded"
                continue
            names = ["id", "question", *VARIANTS]
            now = sorted(read_output(self.job.output / day), key=lambda row: row["id"])
            now = [{name: row[name] for name in names if name in row} for row in now]
            is_right = now == [rows[one] for one in sorted(rows)]
            assert is_right or (summary.state != "succeeded" and now == self.published.get(day))
            self.published[day] = now

    def watched(self, columns, ending):
        """The summary, the prompts that were paid for, and those of them whose answers were saved."""
        models, calls, limit, saved = (
            (self.job.model, self.other),
            itertools.count(),
            self.random.randrange(50),
            set(),
        )
        self.random.choice(models).configure(
            die_after=limit % 5 if ending == "dies" else None, die_always=True
        )
        before, save = [len(model.answered()) for model in models], FileWork.save

        def until_killed(method):
            def call(*arguments):
                if ending == "killed" and next(calls) >= limit:
                    raise StorageError("killed")
                return method(*arguments)

            return call

        def noting(work, storage, finished):
            found = save(work, storage, finished)
            saved.update(
                one.result.prompt
                for some in finished
                for _, one in some.outcomes
                if hasattr(one.result, "prompt")
            )
            return found

        settings = {
            name: one | {"model": self.other.path} if "model" in one else one for name, one in columns.items()
        }
        with (
            mock.patch.multiple(
                Storage, write=until_killed(Storage.write), delete=until_killed(Storage.delete)
            ),
            mock.patch.object(FileWork, "save", noting),
        ):
            backend = LocalBackend(room=self.random.randint(1, 2))
            fixed = {"overwrite": True, "rows_per_shard": 2, "max_engine_restarts": 0}
            summary = self.job.run(backend=backend, output_columns=settings, **fixed)
        for model in models:
            model.configure(die_after=None)
        paid = Counter(one for model, at in zip(models, before, strict=True) for one in model.answered()[at:])
        return summary, paid, saved


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("RAYLLM_HISTORIES", "2"))))
def test_no_saved_answer_is_paid_for_again_and_the_output_is_whole(job, encoder, monkeypatch, seed):
    class Noted(Completion):
        """It knows its prompt."""

    def noted(engine, request, prompt, complete=FakeEngine._completion):
        plain = complete(engine, request, prompt)
        found = Noted(**{field.name: getattr(plain, field.name) for field in fields(plain)})
        found.prompt = prompt
        return found

    monkeypatch.setattr(FakeEngine, "_completion", noted)
    monkeypatch.setattr(worker, "_REPORT_SECONDS", 0.02)
    monkeypatch.setattr(fleet, "_PLACED_WITHIN_SECONDS", 0.02)
    history = History(job, encoder, seed)
    changes = [
        history.a_file_arrives_or_is_edited,
        history.a_column_is_removed,
        *[history.a_column_is_added_or_changed] * 3,
    ]
    for _ in range(8):
        for change in history.random.choices(changes, k=history.random.randrange(3)):
            change()
        history.run(history.random.choice(["well", "dies", "killed", "killed"]))
    history.run("well")
