"""Plays random histories against an oracle that knows the right output, and what may be paid for.

RAYLLM_HISTORIES sets how many, and RAYLLM_HISTORY_SEED which.
"""

import itertools
import json
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.tables.reading.source import TableSource
from tests.support.small_job import SmallJob
from tests.support.tables import Delta

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0 if "RAYLLM_HISTORIES" in os.environ else 600)]

PROMPTS = st.lists(
    st.sampled_from([f"{word} b" for word in "cdefgh"] + ["long a b c", "long d e f"]), min_size=1, max_size=4
)
PICK = st.integers(0, 99)
DAYS, COLUMNS = st.sampled_from("abc"), st.sampled_from(["id", "question", "dt"])
CHANGES = st.one_of(PROMPTS.map(lambda some: {"question": some[0]}), DAYS.map(lambda day: {"dt": day}))
LIMIT = 5  # words, which cuts off the long prompts' echoes under the templates below
ENDINGS = st.one_of(
    st.just(("well", 0)), st.tuples(st.sampled_from(["no engine", "dies", "killed"]), st.integers(0, 30))
)


class Histories(RuleBasedStateMachine):
    """``files`` holds the input's rows, under names that start with their partition."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.job, self.numbers = SmallJob(Path(self.folder.name)), itertools.count()
        self.files, self.paid, self.has_run = {}, Counter(), False
        self.settings = {"template": "A {input}", "output_column": "response", "output_format": "parquet"}
        self.is_settled = self.needs_overwrite = self.follows_a_trial = False

    def teardown(self):
        try:
            if self.files:
                self.run(("well", 0))
        finally:
            self.folder.cleanup()

    def new_rows(self, prompts):
        return [{"id": next(self.numbers), "question": prompt} for prompt in prompts]

    @rule(
        change=st.sampled_from(
            [
                *({"template": f"{word} {{input}}"} for word in "AB"),
                *({"output_column": name} for name in ("response", "reply")),
                *({"output_format": name} for name in ("parquet", "jsonl")),
            ]
        )
    )
    def a_setting_changes(self, change):
        self.needs_overwrite |= "template" in change
        self.settings |= change
        self.is_settled = False

    @precondition(lambda self: not self.has_run)
    @rule(limit=st.integers(1, 4))
    def a_trial(self, limit):
        summary, paid = self.watched(("well", 0), lambda: self.job.run(**self.all_settings(), limit=limit))
        assert summary.state == "succeeded", summary.error
        self.account_for(paid, "well")
        self.follows_a_trial = True  # whose files give way at once

    @rule(ending=ENDINGS)
    def run(self, ending):
        self.has_run, before = True, self.output()
        summary, paid = self.watched(ending, lambda: self.job.run(**self.all_settings()))
        self.account_for(paid, ending[0])
        self.check(summary, ending[0], before)
        self.is_settled = summary.state == "succeeded"
        self.needs_overwrite &= not self.is_settled
        self.follows_a_trial &= not self.is_settled

    @rule(ending=ENDINGS)
    def cut_off_rows_are_redone(self, ending):
        if not self.is_settled:  # no precondition, since after a kill that depends on timing
            return
        before = self.output()
        summary, paid = self.watched(ending, lambda: self.job.retry(truncated_rows=True, max_tokens=9))
        assert all("long" in prompt for prompt in paid)
        self.check(summary, ending[0], before)
        if summary.state != "succeeded":
            summary, paid = self.watched(
                ("well", 0), lambda: self.job.retry(truncated_rows=True, max_tokens=9)
            )
            assert all("long" in prompt for prompt in paid)
            self.check(summary, "well", before)
        assert summary.rows_truncated == 0

    def all_settings(self):
        fixed = {"missing_input": "drop", "rows_per_shard": 2, "sampling_params": {"max_tokens": LIMIT}}
        return {**self.settings, **fixed, "overwrite": self.needs_overwrite, "max_engine_restarts": 0}

    def watched(self, ending, action):
        """The summary, and the prompts that were paid for."""
        kind, after = ending
        self.job.model.configure(
            start_error="no GPU" if kind == "no engine" else None,
            die_after=after % 4 if kind == "dies" else None,
            die_always=True,
        )
        calls, answered = itertools.count(), len(self.job.model.answered())

        def until_killed(method):
            def call(*arguments):
                if kind == "killed" and next(calls) >= after:
                    raise StorageError("killed")
                return method(*arguments)

            return call

        with (
            mock.patch.multiple(
                Storage, write=until_killed(Storage.write), delete=until_killed(Storage.delete)
            ),
            # A killed run leaves its partitions running, and a retry would wait for them to fall silent.
            mock.patch("airflow_provider_rayllm.status.partitions.SILENCE_SECONDS", 0),
        ):
            return action(), Counter(self.job.model.answered()[answered:])

    def wanted(self):
        return Counter(self.prompt_of(row) for rows in self.files.values() for row in rows)

    def prompt_of(self, row):
        return self.settings["template"].format(input=row["question"])

    def account_for(self, paid, ending):
        assert paid <= self.wanted() - self.paid or ending == "killed", "a stored answer was paid for again"
        if ending != "killed":  # which may have lost what it had not saved
            self.paid += paid

    def output(self):
        """By partition, each row's id and answer."""
        found = {}
        for file in self.job.output.glob("*/part-*"):
            is_parquet = file.suffix == ".parquet"
            rows = (
                pq.ParquetFile(file).read().to_pylist()
                if is_parquet
                else map(json.loads, file.read_text().splitlines())
            )
            answers = ((row["id"], row.get("response") or row["reply"]) for row in rows)
            found.setdefault(file.parent.name, []).extend(answers)
        return found

    def check(self, summary, ending, before):
        assert summary.state == "succeeded" or ending != "well", summary.error
        now, right = self.output(), {}
        for name, rows in self.files.items():
            right.setdefault(name.split("/")[0], {}).update(
                {row["id"]: f"echo: {self.prompt_of(row)}" for row in rows}
            )
        for partition in {*now, *right, *before}:
            rows, echoes = now.get(partition, []), right.get(partition, {})
            assert len(dict(rows)) == len(rows), "a row is doubled"
            is_right = dict(rows).keys() == echoes.keys() and all(
                answer.split() in (echoes[row].split(), echoes[row].split()[:LIMIT]) for row, answer in rows
            )
            if summary.state == "succeeded":
                assert is_right
            elif ending != "killed" and not is_right and not self.follows_a_trial:
                assert {*before.get(partition, ())} <= {*rows}, "a run that failed has replaced rows"


class FileHistories(Histories):
    def pick(self, number):
        return sorted(self.files)[number % len(self.files)]

    def put(self, name, rows):
        self.files[name], self.is_settled = rows, False
        self.job.write(rows, name)

    def remove(self, name):
        (self.job.input / name).unlink()
        self.is_settled = False
        return self.files.pop(name)

    def new_name(self, beside):
        return f"{beside.split('/')[0]}/{next(self.numbers)}.jsonl"

    def neighbours(self, name):
        return [other for other in self.files if other != name and other.split("/")[0] == name.split("/")[0]]

    @initialize(first=PROMPTS, second=PROMPTS)
    def begin(self, first, second):
        self.put("dt=a/first.jsonl", self.new_rows(first))
        self.put("dt=b/first.jsonl", self.new_rows(second))

    @rule(file=PICK, prompts=PROMPTS)
    def a_file_arrives(self, file, prompts):
        self.put(self.new_name(self.pick(file)), self.new_rows(prompts))

    @rule(file=PICK, kept=st.integers(0, 3), prompts=PROMPTS)
    def a_file_is_edited(self, file, kept, prompts):
        name = self.pick(file)
        self.put(name, [*self.new_rows(prompts), *self.files[name][:kept]])

    @rule(file=PICK, pieces=st.integers(1, 2), merges=st.booleans())
    def files_are_renamed_split_or_compacted(self, file, pieces, merges):
        name = self.pick(file)
        rows = [row for one in [name, *(self.neighbours(name) if merges else ())] for row in self.remove(one)]
        for piece in filter(None, (rows[start::pieces] for start in range(pieces))):
            self.put(self.new_name(name), piece)

    @rule(file=PICK)
    def a_file_is_deleted(self, file):
        if self.neighbours(name := self.pick(file)):
            self.remove(name)

    @rule(file=PICK)
    def a_partition_is_renamed(self, file):
        if not self.is_settled:  # no precondition, since after a kill that depends on timing
            return
        old, new = self.pick(file).split("/")[0], f"dt=n{next(self.numbers)}"
        shutil.move(self.job.input / old, self.job.input / new)
        self.files = {name.replace(f"{old}/", f"{new}/"): rows for name, rows in self.files.items()}
        self.run(("well", 0))
        self.paid = self.wanted()  # what the old folder had set aside stays there


class TableHistories(Histories):
    """A job that was cut short may go on with its snapshot, so a run is held against the one that it read."""

    def __init__(self):
        super().__init__()
        self.table, self.snapshots, self.unfinished = Delta(self.job.folder), {}, set()
        self.settings |= self.table.as_input

    def teardown(self):
        if self.unfinished:
            self.run(("well", 0))
        super().teardown()

    def rows(self):
        return [row for rows in self.files.values() for row in rows]

    def now_holds(self, rows):
        self.files = {f"dt={row['dt']}": [one for one in rows if one["dt"] == row["dt"]] for row in rows}
        self.snapshots[self.table.version()], self.is_settled = self.files, False

    @initialize(first=PROMPTS, second=PROMPTS)
    def begin(self, first, second):
        self.rows_are_appended("a", first)
        self.rows_are_appended("b", second)

    @rule(day=DAYS, prompts=PROMPTS)
    def rows_are_appended(self, day, prompts):
        rows = [row | {"dt": day} for row in self.new_rows(prompts)]
        self.table.append(pa.Table.from_pylist(rows), ["dt"])
        self.now_holds(self.rows() + rows)

    @rule(row=PICK, column=COLUMNS)
    def rows_are_deleted(self, row, column):
        value = self.rows()[row % len(self.rows())][column]
        if left := [one for one in self.rows() if one[column] != value]:
            self.table.delete(f"{column} = {value!r}")
            self.now_holds(left)

    @rule(row=PICK, column=COLUMNS, change=CHANGES)
    def rows_are_updated(self, row, column, change):
        value = self.rows()[row % len(self.rows())][column]
        self.table.table.update(new_values=change, predicate=f"{column} = {value!r}")
        self.now_holds([one | change if one[column] == value else one for one in self.rows()])

    @rule()
    def the_table_is_compacted(self):
        self.table.compact()
        self.now_holds(self.rows())

    @rule(ending=ENDINGS)
    def run(self, ending):
        newest, real, read = self.table.version(), TableSource.listing, []

        def listing(*arguments):
            found = real(*arguments)
            read.append(found.snapshot.version)
            self.files = self.snapshots[read[-1]]
            return found

        with mock.patch.object(TableSource, "listing", listing):
            super().run(ending)
        assert read[-1] in {newest, *self.unfinished}, "the run has gone back in time"
        self.unfinished = set() if self.is_settled else {read[-1], *self.unfinished}
        self.is_settled &= read[-1] == newest
        self.files = self.snapshots[newest]


def played(histories, count):
    case = seed(int(os.environ.get("RAYLLM_HISTORY_SEED", "1")))(histories).TestCase
    case.settings = settings(
        max_examples=int(os.environ.get("RAYLLM_HISTORIES", count)),
        stateful_step_count=14,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return case


TestFiles, TestTable = played(FileHistories, 11), played(TableHistories, 4)
