"""What each check measures, in whole jobs."""

import datetime
import enum
import random
from decimal import Decimal
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from airflow_provider_rayllm import AccuracyCheck, DriftCheck, ShareCheck, VLLMBatchInferencer
from airflow_provider_rayllm.checkpoint.files import newest_files
from airflow_provider_rayllm.checkpoint.layout import Layout
from airflow_provider_rayllm.checkpoint.output_state import read_output_state
from airflow_provider_rayllm.checks import columns, measures_of
from airflow_provider_rayllm.checks.distribution import Distribution, jensen_shannon, shares_of_ranges
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.preflight import check_run
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec

CLASSIFY = {"task": "classify", "labels": ["good", "poor"]}


def labelled(good, poor, **columns):
    texts = ["good"] * good + ["poor"] * poor
    return [{"id": n, "question": f"{text} {n}", **columns} for n, text in enumerate(texts)]


def values(summary):
    return [check.value for check in summary.checks]


def share(*where, **bounds):
    return {"type": "share", "where": list(where), **(bounds or {"at_least": 0})}


@pytest.mark.parametrize("output_format", ["parquet", "jsonl"])
def test_a_share_reads_conditions_as_filters_do(job, output_format):
    job.model.configure(answer='{"total": 2.5, "note": null}')
    table = {
        "question": list("abcd"),
        "day": [datetime.date(2026, 12, day) for day in (1, 2, 3)] + [None],
        "price": [Decimal("19.99"), Decimal("5.00"), None, None],
        "count": ["1", "20", "", "many"],
        "kind": pa.array(["x", "y", "x", None]).dictionary_encode(),
        "photo": [{"width": 5, "bytes": b"\xff"}, {"width": 9, "bytes": None}, None, None],
    }
    (job.input / "dt=1").mkdir(parents=True)
    pq.write_table(pa.table(table), job.input / "dt=1" / "a.parquet")
    fields = {"total": {"type": "number"}, "note": {"type": ["string", "null"]}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    expected = [
        (share(("response.total", ">", 0)), 1),
        (share(("response.note", "in", [None])), 1),
        (share(("day", ">=", "2026-12-02")), 0.5),
        (share(("photo.width", ">", 6)), 0.25),
        (share(("price", "=", 19.99)), 0.25),
        (share(("count", ">", 3)), 0.25),
        (share(("count", ">", 3), at_most=1), 0.5),  # "many" counts against either
        (share(("Kind", "!=", "x"), ("dt", "=", "1")), 0.25),
        (share([("kind", "=", "y")], [("question", "in", ["a", "d"])]), 0.75),
    ]
    checks = [check for check, _ in expected]
    summary = job.succeed(checks=checks, output_schema=schema, output_format=output_format, rows_per_shard=3)
    assert values(summary) == [value for _, value in expected]
    assert [check.name for check in summary.checks[:2]] == ["share", "share_2"]


@pytest.mark.parametrize(("answer", "value"), [(" other\n", "other"), ("\n", ""), (" a", " a")])
def test_white_space_hides_no_answer_from_a_share(job, answer, value):
    job.model.configure(answer=answer)
    job.write(2)
    checks = [
        share(("response", "=", value), at_most=0.2),
        share(("response", "not in", [value]), at_least=0.9),
    ]
    assert values(job.fail(checks=checks)) == [1, 0]


def test_openais_format_is_checked_by_its_answers(job):
    job.write(4)
    checks = [share(("response", "!=", "echo: question 1"), at_least=0.9)]
    summary = job.fail(checks=checks, output_format="openai")
    assert values(summary) == [0.75]
    assert "custom_id='1', response='echo: question 1'" in summary.error


def test_a_folder_that_is_named_like_the_answer_does_not_hide_it(job):
    job.write(4)
    check = share(("response", "=", "echo: question 1"))
    assert values(job.succeed(output_path=job.folder / "response=v2", checks=[check])) == [0.25]


def test_an_error_row_never_helps_a_check(job):
    job.model.configure(max_prompt_words=2)
    job.write([{"question": text, "label": f"echo: {text}"} for text in ("a", "b", "c", "far too long")])
    checks = [
        share(("response", "not in", ["refused"])),
        share(("response_error", "not in", [None]), at_most=1),
        AccuracyCheck(against="label", at_least=0),
    ]
    assert values(job.succeed(checks=checks, max_failed_rows=1)) == [0.75, 0.25, 0.75]


@pytest.mark.parametrize(
    ("answer", "labels", "accuracy"),
    [
        (" yes\n", ["yes", "yes ", "no", None, "", " "], 2 / 3),
        ("7", [7.0, 7.5, None], 0.5),
        ("7", [7, 8, 7, 7], 0.75),
        ("True", [True, False, None], 0.5),
    ],
)
def test_accuracy_counts_the_rows_with_a_label(job, answer, labels, accuracy):
    job.model.configure(answer=answer)
    job.write([{"question": f"q{n}", "label": label} for n, label in enumerate(labels)])
    assert values(job.succeed(checks=[AccuracyCheck(against="label", at_least=0)])) == [accuracy]


def test_drift_of_labels_is_the_jensen_shannon_distance(job):
    job.write(labelled(5, 5))
    job.succeed(**CLASSIFY, output_path=(before := job.folder / "before"), output_column="topic")
    job.write(labelled(9, 1))
    summary = job.fail(**CLASSIFY, checks=[DriftCheck(against=before, at_most=0.1)])
    assert values(summary) == [0.383136]  # scipy's jensenshannon([.9, .1], [.5, .5], base=2)
    assert "'good' went from 50.0% to 90.0%" in summary.error
    assert "question='good 0', response='good'" in summary.error


@pytest.mark.slow
def test_drift_tells_generated_labels_from_text_and_numbers(job):
    def drift(before, after, column=None):
        paths = [job.folder / str(random.random()) for _ in range(2)]
        for path, rows in zip(paths, (before, after), strict=True):
            job.write([row if column else {"question": row} for row in rows])
            summary = job.succeed(
                output_path=path, checks=[DriftCheck(against=paths[0], at_most=1, column=column)]
            )
        return summary.checks[0].value

    assert drift(["positive"] * 20, ["negative"] * 20) == 1
    texts = [[f"{word} {n}" for n in range(10, 30)] for word in ("one", "two", "three")]
    assert (drift(texts[0], texts[1]), drift(texts[0], texts[2])) == (0, 1)
    scores = [[{"question": "q", "score": start + n / 100} for n in range(20)] for start in (1000, 1001)]
    assert (drift(scores[0], scores[0], "score"), drift(*scores, "score")) == (0, 1)
    assert drift(scores[0], [*scores[0][:10], *[{"question": "q", "score": None}] * 10], "score") > 0.5


def test_many_numbers_take_bounded_memory_and_keep_their_spread():
    def spread(mean, seed):
        found, numbers = Distribution(), random.Random(seed)
        for _ in range(3):
            found.add(pa.array([numbers.gauss(mean, 1) for _ in range(10_000)]))
        assert len(found.numbers) <= 2048
        return found

    assert jensen_shannon(*shares_of_ranges(spread(1e6, 1), spread(1e6, 2))) < 0.03
    assert 0.37 < jensen_shannon(*shares_of_ranges(spread(1e6, 1), spread(1e6 + 1, 2))) < 0.41


def test_drift_takes_the_partition_of_the_same_name_and_never_its_own(job):
    job.write(labelled(4, 0), "dt=1/a.jsonl")
    job.write(labelled(0, 4), "dt=2/a.jsonl")
    job.succeed(**CLASSIFY, output_path=(before := job.folder / "before"))
    assert values(job.succeed(**CLASSIFY, checks=[DriftCheck(against=before, at_most=0)])) == [0]
    assert values(job.fail(**CLASSIFY, checks=[DriftCheck(against=job.output, at_most=0.5)])) == [1]


def test_a_missing_baseline_warns_and_is_measured_once_it_is_published(job):
    job.write(labelled(4, 0))
    checked = {**CLASSIFY, "checks": [DriftCheck(against=job.folder / "before", at_most=0.1)]}
    summary = job.succeed(**checked)
    assert summary.model_dump()["checks"] == [{"name": "drift", "value": None, "passed": None}]
    assert "has no published answers" in summary.warnings[0]
    other = {
        "input_path": job.write(labelled(0, 4), "../other/a.jsonl"),
        "output_path": job.folder / "before",
    }
    job.succeed(**CLASSIFY, **other, publish=False)
    assert values(job.succeed(**checked)) == [None]
    job.succeed(**CLASSIFY, **other)
    assert values(job.fail(**checked)) == [1]


@pytest.mark.parametrize(
    ("check", "settings", "words"),
    [
        (share(("respons", "=", "good")), {}, "Did you mean 'response'"),
        (share(("response.total", ">", 0)), {}, "has no field 'total'"),
        (share(("response", "=", "Poor"), at_most=0.1), {}, "never 'Poor'. Did you mean 'poor'"),
        (share(("response_probabilities", ">", 0)), {}, "such as response_probabilities.good"),
        (share(("id", ">", "high")), {}, "id is of the type int64"),
        (AccuracyCheck(against="lable", at_least=0.9), {}, "Did you mean 'label'"),
        (AccuracyCheck(against="label", at_least=0.9), {}, "could measure nothing"),
        (AccuracyCheck(against="grade", at_least=0.9), {}, "letter case included"),
        (AccuracyCheck(against="id", at_least=0.9), {}, "in id that an answer could equal"),
        (AccuracyCheck(against="response", at_least=0.9), {}, "against itself"),
        (AccuracyCheck(against="question", at_least=0.9), {"keep_columns": ["id"]}, "Add it to keep_columns"),
        (DriftCheck(against="in", at_most=0.1), {}, "none has written"),
    ],
)
def test_a_check_that_cannot_measure_is_refused_before_any_work(job, check, settings, words, monkeypatch):
    monkeypatch.chdir(job.folder)
    job.write(labelled(2, 2, label="", grade="Good"))
    assert words in job.fail(**CLASSIFY, checks=[check], **settings).error
    assert (job.model.starts(), job.output.exists()) == (0, False)


def test_a_value_that_the_schema_rules_out_is_refused(job):
    class Mood(enum.Enum):
        CALM, ANGRY = "calm", "angry"

    class Ticket(BaseModel):
        topic: Literal["spam", "bill"]
        mood: Mood | None
        note: Literal["none"] | str

    job.model.configure(answer='{"topic": "spam", "mood": null, "note": "Any"}')
    job.write(2)
    for field, wrong in (("topic", "Spam"), ("mood", "Angry")):
        summary = job.fail(
            output_schema=Ticket, checks=[share((f"response.{field}", "=", wrong), at_most=0.1)]
        )
        assert f"never {wrong!r}. Did you mean {wrong.lower()!r}" in summary.error
    assert job.model.starts() == 0
    where = ("response.topic", "=", "spam"), ("response.mood", "in", [None]), ("response.note", "=", "Any")
    assert values(job.succeed(output_schema=Ticket, checks=[share(*where)])) == [1]


def test_a_value_that_is_not_among_the_choices_is_refused(job):
    job.model.configure(answer=" spam")
    job.write([{"question": "a", "own": {"structured_outputs": {"choice": ["Spam"]}}}])
    choices = {"sampling_params": {"structured_outputs": {"choice": [" spam", "bill"]}}}
    misspelt = [share(("response", "=", "Spam"), at_most=0.1)]
    assert "never 'Spam'. Did you mean 'spam'" in job.fail(**choices, checks=misspelt).error
    in_a_column = {"output_columns": {"free": {}, "response": choices}}
    assert "never 'Spam'" in job.fail(**in_a_column, checks=misspelt).error
    assert job.model.starts() == 0
    assert values(job.succeed(**choices, checks=[share(("response", "=", "spam"))])) == [1]
    job.model.configure(answer="Spam")
    by_row = {"sampling_column": "own", "output_path": job.folder / "by-row"}
    assert values(job.fail(**choices, checks=misspelt, **by_row)) == [1]


def test_no_engine_starts_during_a_long_scan_if_a_check_names_an_unknown_column(job):
    def may_start(check, **settings):
        spec = JobSpec.parse(job.settings(**CLASSIFY, checks=[check], **settings))
        return check_run(Storage(), spec.as_job(), Access()).columns_look_right

    job.write(labelled(2, 2, label="good"), "dt=1/a.jsonl")
    assert may_start(share(("response_probabilities.good", ">", 0), ("dt", "=", "1")))
    assert may_start(AccuracyCheck(against="Label", at_least=0.9))
    assert not may_start(AccuracyCheck(against="label", at_least=0.9), keep_columns=["id"])
    assert not may_start(share(("respons", "=", "good")))


def test_a_baseline_of_another_kind_is_refused_before_any_work(job):
    job.write(labelled(2, 2))
    job.succeed(output_path=(before := job.folder / "before"))
    check = DriftCheck(against=before, at_most=0.1, column="response_probabilities.good")
    assert f"cannot compare with {before}" in job.fail(**CLASSIFY, checks=[check]).error
    assert job.model.starts() == 1


def test_a_day_without_labels_is_refused_unless_the_check_only_warns(job):
    job.write(labelled(2, 0, label="good"), "dt=1/a.jsonl")
    job.write(labelled(2, 0, label=None), "dt=2/a.jsonl")
    check = {"type": "accuracy", "against": "label", "at_least": 0.9}
    assert "dt=2 has a value in label" in job.fail(**CLASSIFY, checks=[check]).error
    assert "not measured" in job.succeed(**CLASSIFY, checks=[check | {"severity": "warn"}]).warnings[0]


@pytest.mark.parametrize(
    ("checks", "words"),
    [
        ([{"where": [("a", "=", 1)], "at_least": 1}], "whose type is share"),
        ([{"type": "share", "where": [("a", "=", 1)]}], "give at_least or at_most"),
        ([share(at_least=1)], "where needs a condition"),
        ([share(("a", "=", 1), at_least=98)], "less than or equal to 1"),
        ([share(("a", "=", 1), at_least=1, name="a")] * 2, "two checks are named 'a'"),
    ],
)
def test_a_wrong_check_is_explained(job, checks, words):
    with pytest.raises(ConfigError, match=words):
        JobSpec.parse(job.settings(checks=checks))


def test_a_transform_refuses_checks():
    inferencer = VLLMBatchInferencer("m", checks=[ShareCheck(where=[("a", "=", 1)], at_least=1)])
    with pytest.raises(ConfigError, match="cannot hold answers back"):
        TransformSpec.parse({**inferencer._settings, "input_column": "a"})


def test_a_stored_result_tells_which_held_rows_fail(job):
    job.write(labelled(3, 2, label="good"))
    checks = [AccuracyCheck(against="label", at_least=0.9), share(("response", "=", "good"), at_most=0.1)]
    job.fail(**CLASSIFY, checks=checks)
    found = read_output_state(Storage(), Layout(str(job.output)))
    measures = measures_of(files := newest_files(Storage(), found))
    [(_, batch)] = columns.read(Storage(), files, measures[0].columns)
    pairs = zip(measures, found.state.review.results, strict=True)
    assert [one.failing(batch, result).to_pylist() for one, result in pairs] == [
        [False, False, False, True, True],
        [True, True, True, False, False],
    ]
