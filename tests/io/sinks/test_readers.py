"""The next task, and the readers that the manual names, take an output as it is."""

import re
from pathlib import Path

import duckdb
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from tests.support.inputs import write

MANUAL = Path(__file__).parents[3] / "docs" / "output.md"


def test_the_manuals_lines_read_an_output_with_an_empty_day(job, monkeypatch):
    readers = {name: pytest.importorskip(name) for name in ("pandas", "polars")}
    write(job.input / "dt=1/a.json", "[]")
    job.write(3, "dt=2/a.jsonl")
    job.succeed(output_path=job.folder / "replies")
    monkeypatch.chdir(job.folder)
    lines = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.S)[1].splitlines()
    assert len(lines) == 4
    for line in lines:
        table = pyarrow.table(eval(line, {**readers, "duckdb": duckdb, "pyarrow": pyarrow}))
        assert table["response"].to_pylist() == [f"echo: question {number}" for number in range(3)], line
        assert {"id", "dt"} < set(table.column_names), line


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["parquet", "jsonl"])
@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "id,question\n"), ("a.json", "[]"), ("part-00000-1f-c000.json", "")]
)
def test_the_next_task_runs_on_an_empty_day(job, output_format, name, content):
    def both(**settings):
        job.succeed(output_format=output_format, **settings)
        then = {"input_path": job.output, "output_path": job.folder / "next", "output_column": "summary"}
        job.succeed(**then, input_column="response", keep_columns=["id"], **settings)
        return pq.read_table(job.folder / "next")

    write(job.input / name, content)
    empty = both()
    assert (empty.num_rows, "summary" in empty.column_names, job.model.starts()) == (0, True, 0)
    assert (job.folder / "next/_SUCCESS").exists()
    job.write(1, "late.jsonl")
    assert both()["summary"].to_pylist() == ["echo: echo: question 0"]


def test_the_file_of_an_empty_day_goes_once_there_are_rows(job):
    write(job.input / "a.csv", "id,question\n")
    settings = {"filters": [("id", "=", 1)], "rows_per_shard": 1}
    job.succeed(**settings)
    assert pq.read_table(job.output).column_names[:3] == ["id", "question", "response"]
    job.write(2)
    job.succeed(**settings)
    assert [path.name for path in job.output.glob("part-*")] == ["part-000001.rayllm.parquet"]
