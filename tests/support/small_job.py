"""A job on the fake engine, with its input and output in a temporary folder."""

import pytest

from tests.support.fake_engine import FakeModel
from tests.support.jobs import questions, read_output, retry_job, run_job, write_jsonl


class SmallJob:
    def __init__(self, folder):
        self.folder, self.input, self.output = folder, folder / "in", folder / "out"
        self.model = FakeModel(folder / "model")

    def write(self, rows, name="a.jsonl", first=0):
        return write_jsonl(self.input / name, questions(rows, first) if isinstance(rows, int) else rows)

    def settings(self, **settings):
        paths = {"input_path": str(self.input), "output_path": str(self.output)}
        return {"model": self.model.path, "input_column": "question", **paths, **settings}

    def run(self, **settings):
        return run_job(**self.settings(**settings))

    def succeed(self, **settings):
        summary = self.run(**settings)
        assert summary.state == "succeeded", summary.error
        return summary

    def fail(self, **settings):
        summary = self.run(**settings)
        assert summary.state == "failed"
        return summary

    def retry(self, **settings):
        return retry_job(self.output, **settings)

    def rows(self):
        return read_output(self.output)

    def published(self):
        """The content of each file that a reader sees, by its name."""
        files = (path for path in self.output.rglob("*") if path.is_file() and "_rayllm" not in path.parts)
        return {
            str(path.relative_to(self.output)): path.read_bytes() for path in files if path.name[0] != "."
        }

    def assert_each_row_once(self, count):
        assert [(row["id"], row["response"]) for row in self.rows()] == [
            (number, f"echo: question {number}") for number in range(count)
        ]


@pytest.fixture
def job(tmp_path):
    return SmallJob(tmp_path)
