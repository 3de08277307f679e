"""Whole jobs on the fake engine, whose answers a test chooses."""

import pytest

from airflow_provider_rayllm.errors import RowError
from tests.support.fake_engine import FakeEngine, FakeModel
from tests.support.jobs import run_job, write_jsonl


class Runs:
    def __init__(self, folder, monkeypatch):
        self.folder, self.model, self.answer_of = folder, FakeModel(folder / "model", log=False), None
        complete = FakeEngine._completion

        def scripted(engine, request, prompt):
            if self.answer_of:
                if (answer := self.answer_of(prompt)) is None:
                    raise RowError(f"No answer to {prompt}")
                engine.behaviour["answer"] = answer
            return complete(engine, request, prompt)

        monkeypatch.setattr(FakeEngine, "_completion", scripted)

    def run(self, name, rows=None, answer_of=None, *, state="succeeded", access=None, **settings):
        """``rows`` may be a mapping of partitions. ``answer_of(prompt)`` gives ``None`` for an error."""
        source = self.folder / "in" / name
        for partition, some in (rows if isinstance(rows, dict) else {"": rows} if rows else {}).items():
            records = [{"id": at, "q": one} if isinstance(one, str) else one for at, one in enumerate(some)]
            write_jsonl(source / partition / "rows.jsonl", records)
        paths = {"input_path": str(source), "output_path": str(self.folder / name)}
        usual = {"model": self.model.path, "input_column": "q", "max_failed_rows": 1.0, **paths}
        self.answer_of = answer_of
        summary = run_job(access, **usual | settings)
        assert summary.state == state, summary.error
        return summary.output_path


@pytest.fixture
def runs(tmp_path, monkeypatch):
    return Runs(tmp_path, monkeypatch)
