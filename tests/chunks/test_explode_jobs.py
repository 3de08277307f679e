"""Whole jobs with explode, on the fake engine."""

import json
from dataclasses import replace

import pytest
from pydantic import BaseModel

from airflow_provider_rayllm.checkpoint.envelope import GATED_FORMAT
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.status.answers.deadline import Background, Deadline
from airflow_provider_rayllm.status.answers.finding import find_rows
from airflow_provider_rayllm.status.answers.query import Query
from airflow_provider_rayllm.status.compare.comparison import compare
from airflow_provider_rayllm.status.overview import read_overview
from airflow_provider_rayllm.status.report.failed_rows import read_failed_rows
from airflow_provider_rayllm.status.report.page import render_report
from tests.support.engines import EMBEDDING_MODEL
from tests.support.fake_engine import FakeEngine
from tests.support.jobs import job_status
from tests.support.pieces import prose, with_a_tokenizer
from tests.support.tables import Delta

WORDS = {"type": ["array", "null"], "items": {"type": ["string", "null"]}}
LISTS = ['["a", "b", "c"]', "[]", "fail", '["d"]', "null", "[null]", '["e", "f"]']
SAMPLES = {"n": 3, "temperature": 1, "max_tokens": 50}


class Names(BaseModel):
    language: str
    names: list[str]


@pytest.fixture
def job(job, monkeypatch):
    """Its model answers with the prompt's last line, where # stands for the sample's number."""
    complete = FakeEngine._completion

    def scripted(engine, request, prompt):
        if (answer := prompt.splitlines()[-1]) == "fail":
            raise RowError("No answer.")
        if engine.setup.needs.pooling:
            return complete(engine, request, prompt)
        choices = []
        for number in range(request.sampling.n):
            engine.behaviour["answer"] = answer.replace("#", str(number)).replace("+", " more" * 2 * number)
            choices.append((whole := complete(engine, request, prompt)).choices[0])
        return replace(whole, choices=choices)

    monkeypatch.setattr(FakeEngine, "_completion", scripted)
    job.ask = lambda texts, name="a.jsonl": job.write(
        [{"id": at, "question": one} for at, one in enumerate(texts)], name
    )
    return job


def cells(job, *names):
    return [tuple(row[name] for name in names) for row in job.rows()]


def test_each_sample_is_a_row_with_its_own_counts(job):
    job.ask(["a#+", "fail"])
    summary = job.succeed(explode=True, sampling_params=SAMPLES | {"max_tokens": 4}, max_failed_rows=1)
    parts = [
        f"response{part}" for part in ("_index", "", "_finish_reason", "_prompt_tokens", "_generated_tokens")
    ]
    assert cells(job, "id", *parts) == [
        (0, 0, "a0", "stop", 1, 1),
        (0, 1, "a1 more more", "stop", 0, 3),
        (0, 2, "a2 more more more", "length", 0, 4),
        (1, None, None, None, 0, 0),
    ]
    assert "response_choices" not in job.rows()[0]
    assert (summary.rows_total, summary.rows_exploded, summary.rows_failed, summary.generated_tokens) == (
        2,
        4,
        1,
        8,
    )
    header = next(job.output.glob("_rayllm/*.plan")).read_text().partition("\n")[0]
    assert json.loads(header)["rayllm_format"] == GATED_FORMAT


def test_each_item_is_a_row_and_no_row_vanishes(job):
    job.ask(LISTS)
    summary = job.succeed(explode=True, output_schema=WORDS, max_failed_rows=1, rows_per_shard=3)
    assert cells(job, "id", "response_index", "response") == [
        *[(0, 0, "a"), (0, 1, "b"), (0, 2, "c"), (1, None, None), (2, None, None), (3, 0, "d")],
        *[(4, None, None), (5, 0, None), (6, 0, "e"), (6, 1, "f")],
    ]
    assert (summary.rows_total, summary.rows_exploded, summary.rows_empty, summary.rows_failed) == (
        7,
        10,
        2,
        1,
    )
    assert sum(row["response_generated_tokens"] for row in job.rows()) == summary.generated_tokens
    assert read_overview(Storage(), str(job.output)).summary.rows_exploded == 10


CASES = {
    "samples": (["a#+", "fail", "a#+", "b#"], {"sampling_params": SAMPLES | {"logprobs": 1}}),
    "typed samples": (['["a#"]', "[#]", "[]"], {"sampling_params": SAMPLES, "output_schema": WORDS}),
    "a list": (LISTS, {"output_schema": WORDS}),
    "only failures": (["fail", "[]"], {"output_schema": WORDS}),
    "a field": (
        ['{"language": "en", "names": ["A", "B"]}', '{"language": "de", "names": []}', "fail"],
        {"output_schema": Names},
    ),
    "structs": (
        [json.dumps([{"language": "en", "names": ["A"]}] * 2), "[null]", "[null]", "[]"],
        {"output_schema": WORDS | {"items": Names.model_json_schema() | {"type": ["object", "null"]}}},
    ),
    "parsed": (LISTS, {"typed_output": True, "sampling_params": {"structured_outputs": {"json": WORDS}}}),
    "columns": (LISTS, {"output_columns": {"vector": {"task": "embed"}, "words": {"output_schema": WORDS}}}),
}


@pytest.mark.parametrize("output_format", ["parquet", "jsonl"])
@pytest.mark.parametrize("case", CASES)
def test_turning_it_on_and_off_pays_for_no_answer_again(job, case, output_format):
    texts, asked = CASES[case]
    job.ask(texts)
    asked = asked | {"max_failed_rows": 1.0}
    plain, rows = job.succeed(**asked), job.rows()
    exploded = job.succeed(**asked, explode=True, output_format=output_format)
    back = job.succeed(**asked)
    assert job.rows() == rows
    assert (exploded.rows_generated, back.rows_generated, back.rows_exploded) == (0, 0, 0)
    assert exploded.generated_tokens == plain.generated_tokens == back.generated_tokens


def test_typed_samples_and_a_list_in_a_struct_keep_their_types(job):
    job.ask(['["a#"]'])
    job.succeed(explode=True, sampling_params=SAMPLES, output_schema=WORDS)
    assert cells(job, "response", "response_text") == [([f"a{at}"], f'["a{at}"]') for at in range(3)]
    job.ask(CASES["a field"][0][:2])
    job.succeed(explode=True, output_schema=Names, overwrite=True)
    assert [tuple(one.values()) for (one,) in cells(job, "response")] == [
        ("en", "A"),
        ("en", "B"),
        ("de", None),
    ]


def test_a_first_sample_of_null_leaves_the_others_their_values(job, monkeypatch):
    scripted = FakeEngine._completion

    def with_null_first(engine, request, prompt):
        whole = scripted(engine, request, prompt)
        return replace(whole, choices=[replace(whole.choices[0], text="null"), *whole.choices[1:]])

    monkeypatch.setattr(FakeEngine, "_completion", with_null_first)
    job.ask(['["a#"]'])
    job.succeed(explode=True, sampling_params=SAMPLES, output_schema=WORDS)
    assert cells(job, "response") == [(None,), (["a1"],), (["a2"],)]


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("column", ["response", "response_parsed"])
def test_a_later_sample_that_overflows_its_type_fails_its_row(job, column, is_stored):
    job.ask(["#.0e30", "#"])
    asked = {"sampling_params": SAMPLES, "output_schema": {"type": "integer"}}
    if column == "response_parsed":
        structured = {"structured_outputs": {"json": {"type": "integer"}}}
        asked = {"sampling_params": SAMPLES | structured, "typed_output": True}
    if is_stored:
        job.succeed(**asked)
    assert job.fail(**asked, explode=True, max_failed_rows=0).rows_failed == 1
    assert job.succeed(**asked, explode=True, max_failed_rows=1).rows_failed == 1
    found = [
        (value, "does not fit" in (error or "")) for value, error in cells(job, column, "response_error")
    ]
    assert found == [(0, True), (None, True), (None, True), (0, False), (1, False), (2, False)]
    assert len(job.model.answered()) == 2
    assert (job.retry(retry_failed_rows=True).rows_failed, len(job.model.answered())) == (1, 3)


def test_a_redo_asks_only_for_the_cut_off_answer(job):
    job.ask(["a#+", "b#"])
    job.succeed(explode=True, sampling_params=SAMPLES | {"max_tokens": 4})
    assert job.retry(truncated_rows=True, max_tokens=9).rows_generated == 1
    assert [one for (one,) in cells(job, "response")][2:] == ["a2 more more more more", "b0", "b1", "b2"]


def test_checks_and_the_table_get_the_items(job):
    job.ask(['["a", "b", "a"]', '["a"]'])
    check = {"type": "share", "where": [("response", "=", "a")], "at_least": 0.9}
    table = Delta(job.folder)
    asked = {"explode": True, "output_schema": WORDS, "output_table": table.as_output}
    held = job_status(**job.settings(**asked, checks=[check]))
    assert (held.summary.state, held.summary.checks[0].value) == ("failed", 0.75)
    assert "` b `" in held.review
    assert job.succeed(**asked).rows_generated == 0
    assert table.read()["response_index"].to_pylist() == [0, 1, 2, 0]


def test_the_report_finds_every_written_row_and_each_failure_once(job):
    for day in (1, 2):
        job.ask(['["a", "b", "c"]', "[]", "[1]"], f"dt={day}/a.jsonl")
    job.succeed(explode=True, output_schema=WORDS, max_failed_rows=1, rows_per_shard=2)
    overview = read_overview(storage := Storage(), str(job.output))

    def found(**query):
        return find_rows(storage, overview.partitions, Query(**query), 50, Deadline(Background(), 9)).rows

    assert [(one.position, one.row.answer) for one in found()] == list(
        enumerate(["a", "b", "c", None, None] * 2)
    )
    assert [[one.position for one in found(only=only)] for only in ("empty", "error")] == [[3, 8], [4, 9]]
    assert [one.position for one in found(start=7, search="c")][:1] == [7]
    assert "Rows after explode" in render_report(storage, str(job.output))
    job.succeed(explode=True, sampling_params=SAMPLES, output_schema=WORDS, max_failed_rows=1, overwrite=True)
    assert [one.row for one in read_failed_rows(storage, read_overview(storage, str(job.output)))] == [3, 3]


def test_items_are_compared_with_another_output_and_with_those_that_they_replace(job):
    job.ask(['["a", "b"]', "[]", '["c"]'])
    asked, other = {"explode": True, "output_schema": WORDS}, str(job.folder / "other")
    job.succeed(**asked)
    job.succeed(**asked, output_path=other)
    same = compare(Storage(), str(job.output), other, keys=["id"])
    assert (same.rows_compared, same.rows_changed, same.only_in_a) == (4, 0, 0)
    job.succeed(**asked, template='{input}\n["a", "x"]', overwrite=True)
    found = compare(Storage(), str(job.output), None)
    assert (found.rows_compared, found.rows_changed, found.only_in_a, found.only_in_b) == (4, 3, 0, 2)
    assert same.warnings == found.warnings == []
    job.succeed(output_schema=WORDS, output_path=other)
    assert "is exploded" in compare(Storage(), str(job.output), other).warnings[0]


@pytest.mark.slow
def test_pieces_are_exploded_too(job):
    job.model = with_a_tokenizer(job.model.folder, EMBEDDING_MODEL, 512)
    job.ask([prose(0, 5)])
    summary = job.succeed(chunk={"tokens": 40}, explode=True, sampling_params=SAMPLES)
    assert summary.rows_total > 3
    expected = [(piece, sample) for piece in range(summary.rows_total) for sample in range(3)]
    assert cells(job, "chunk_index", "response_index") == expected


@pytest.mark.parametrize(
    ("row", "given", "message"),
    [
        ({}, {}, "explode needs several samples or a list"),
        ({}, {"task": "embed"}, "explode needs several samples or a list"),
        (
            {"Response_Index": 1},
            {"output_schema": WORDS},
            "already has 'response_index', which explode would add",
        ),
        ({}, {"output_schema": WORDS, "output_columns": {"a": {}, "b": {}}}, "the answers have a and b"),
        ({}, {"output_columns": {"a": {"output_schema": WORDS}, "b": {"template": "{a}"}}}, "b uses a"),
    ],
)
def test_what_cannot_be_exploded_is_refused_before_any_engine(job, row, given, message):
    job.write([{"question": "text"} | row])
    assert message in job.fail(explode=True, **given).error
    assert (job.model.starts(), job.output.exists()) == (0, False)
