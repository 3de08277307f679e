"""A small job on a folder of documents."""

import pyarrow.parquet as pq

from tests.support.documents import write_files
from tests.support.small_job import SmallJob


class DocumentJob(SmallJob):
    def __init__(self, folder):
        super().__init__(folder)
        self.parsed = []

    def settings(self, **settings):
        return super().settings(
            **{"input_column": "text", "input_options": {"format": "documents"}, **settings}
        )

    def write(self, files):
        write_files(self.input, files)

    def cost(self, **settings):
        """The files that a run parses, and how many rows it pays for."""
        self.parsed.clear()
        before = len(self.model.answered())
        self.summary = self.succeed(**settings)
        return sorted(self.parsed), len(self.model.answered()) - before

    def answers(self):
        rows = self.rows()
        assert len({row["path"] for row in rows}) == len(rows)
        return {row["path"]: row["response"] or row["response_error"] for row in rows}

    def stored_texts(self):
        bundles = self.output.glob("**/_rayllm/documents/*.rows")
        return sorted(text for path in bundles for text in pq.read_table(path)["text"].to_pylist())


def notes(*numbers):
    return {f"{number}.txt": f"note {number}" for number in numbers}


def echoes(files):
    return {name: f"echo: {text}" for name, text in files.items()}
