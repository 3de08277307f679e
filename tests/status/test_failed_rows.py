import base64
import csv
import io
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.overview import read_overview
from airflow_provider_rayllm.status.report.failed_rows import read_failed_rows
from airflow_provider_rayllm.status.report.page import render_report
from tests.support.outputs import Attempt, write_questions

GOOD, BAD = '{"id": "a", "question": "fine"}\n', '{"id": "b", "question": null}\n'


def failed_rows(output):
    return list(read_failed_rows(Storage(), read_overview(Storage(), str(output))))


def places(output):
    return [(Path(row.file).name, row.line, row.row) for row in failed_rows(output)]


@pytest.mark.parametrize(
    ("name", "text", "settings", "expected"),
    [
        ("a.jsonl", f"{GOOD}\n\n{BAD}{GOOD}{{broken\n", {}, [(4, 2), (6, 4)]),
        ("a.jsonl", GOOD * 2 + BAD, {"output_format": "openai"}, [(3, 3)]),
        ("a.jsonl", GOOD * 3 + BAD, {"output_format": "jsonl", "filters": [("id", "=", "b")]}, [(4, 4)]),
        ("a.csv", 'id,question\r\n1,"two\r\nlines"\r\n2,fine\r\n3,\r\n', {}, [(5, 3)]),
    ],
)
def test_a_row_is_named_by_its_line_even_after_the_input_is_gone(job, name, text, settings, expected):
    job.input.mkdir()
    (job.input / name).write_text(text, newline="")
    job.fail(max_failed_rows=0, rows_per_shard=2, **settings)
    (job.input / name).unlink()
    assert places(job.output) == [(name, *place) for place in expected]


def test_a_row_of_parquet_is_named_by_its_number(job):
    job.input.mkdir()
    pq.write_table(pa.table({"question": ["a", "b", None]}), job.input / "a.parquet")
    job.succeed(rows_per_shard=2)
    assert places(job.output) == [("a.parquet", None, 3)]


def test_an_output_that_stored_no_places_still_gives_row_numbers(tmp_path):
    attempt = Attempt(write_questions(tmp_path / "in", [""]), tmp_path / "out", rows_per_shard=2)
    attempt.complete(error_of=lambda question: "no" if question.endswith("3") else None)
    assert places(tmp_path / "out") == [("questions.jsonl", None, 4)]


def test_a_file_that_cannot_be_read_is_not_left_out_in_silence(tmp_path):
    Attempt(write_questions(tmp_path / "in", [""], 1), tmp_path / "out").complete(error_of=lambda _: "no")
    next((tmp_path / "out").glob("*.parquet")).write_text("cut off")
    assert "which cannot be read" in failed_rows(tmp_path / "out")[0].error


def test_the_download_has_every_row_and_no_spreadsheet_runs_one(tmp_path):
    formulas = ["=1+1", "+cmd", "-2", "@SUM(A1)", "\t=1", " =1"]
    texts = ['é 日本, "quoted"\r\nand on', *(f"row {number}" for number in range(40))]
    attempt = Attempt(
        write_questions(tmp_path / "in", [""], formulas + texts), tmp_path / "out", rows_per_shard=50
    )
    attempt.complete(error_of=lambda question: question)

    page = render_report(Storage(), str(tmp_path / "out"))

    data = base64.b64decode(re.search(r'href="data:text/csv;base64,([^"]*)"', page)[1])
    assert data.startswith(b'\xef\xbb\xbf"file","line","row","error","input"')
    rows = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))
    expected = [*(f"'{text}" for text in formulas), *texts]
    assert [row["input"] for row in rows] == [row["error"] for row in rows] == expected
    assert "25 of 47" in page


@pytest.mark.slow
def test_a_row_function_that_reads_an_output_shows_the_column_that_it_asked_about(job):
    job.write([{"id": "a", "question": "Where is it?", "country": "de"}])
    job.succeed(output_column="priority")
    code = job.folder / "second_step.py"
    code.write_text("async def reply(row, llm) -> str:\n    raise ValueError(len(row['question']))\n")
    second = {"input_path": str(job.output), "output_path": str(job.folder / "second"), "input_column": None}

    job.run(**second, row_function=f"{code}:reply")

    assert [row.input for row in failed_rows(job.folder / "second")] == ["Where is it?"]


def test_a_row_whose_input_is_not_kept_is_shown_by_a_column_that_is(job):
    job.write([{"id": "a", "question": None}])
    job.fail(keep_columns=["id"])
    assert [row.input for row in failed_rows(job.output)] == ["a"]
