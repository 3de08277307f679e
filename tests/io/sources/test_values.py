"""A value reaches the filters, the prompt and the output as its writer meant it."""

import json
import pickle
import shutil
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.client.cli.options import read_yaml
from airflow_provider_rayllm.client.yaml_text import load_yaml
from airflow_provider_rayllm.errors import ConfigError, RowError
from airflow_provider_rayllm.io.sources import filters
from airflow_provider_rayllm.io.storage.values import python_values
from airflow_provider_rayllm.planner import decide, preflight, value_rules
from airflow_provider_rayllm.planner.fingerprint import answer_settings, differences
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks import placeholders
from airflow_provider_rayllm.tasks.prompt import PromptBuilder

CASES = Path(__file__).parent / "cases"
SINCE = [("created", ">=", "2026-12-01")]


def case(name, **settings):
    return {"input_path": str(CASES / name), "input_column": "q", **settings}


def column(job, name):
    return [row[name] for row in job.rows()]


def passes(cells, operator, value, kind=None):
    array = pa.array(cells, kind)
    test = filters.Filters([[("a", operator, value)]], pa.schema({"a": array.type}))
    return [test.passes({"a": cell}) for cell in python_values(array)]


def step_of(template, **settings):
    return Step.parse({"model": "m", "input_column": "q", "template": template, **settings})


@pytest.fixture
def as_released(monkeypatch):
    """Within it, dates are compared as text, and numbers are written as Python does."""

    @contextmanager
    def patched():
        with monkeypatch.context() as patch:
            for module in (decide, value_rules):
                patch.setattr(module, "VALUE_RULES", 1)
            patch.setattr(filters, "readings", lambda text: set())
            patch.setattr(placeholders, "plain_numbers", lambda value: value)
            yield

    return patched


@pytest.mark.parametrize(("name", "value"), [("offsets", "2026-12-01"), ("bigquery", "2026-12-01T00:00:00Z")])
def test_a_date_filter_takes_the_new_row(job, name, value):
    job.succeed(**case(f"{name}.csv", filters=[("created", ">=", value)]))
    assert column(job, "q") == ["new"]


def test_day_and_month_are_never_guessed(job):
    assert "'12/2/2026', whose day and month" in job.fail(**case("excel_us.csv", filters=SINCE)).error
    assert not job.model.starts()
    job.succeed(**case("excel_us.csv", filters=[("created", ">=", "2026-01-01")]))
    assert column(job, "q") == ["new"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("11/30/2026 11:59 PM", "12/13/2026 12:00:00 am"),
        ("30.11.2026", "13.12.2026 9:05"),
        ("2026/11/30", "2026/12/1"),
        ("20261130", "20261201T000000"),
        ("2026-11-30-23", " 2026-12-01 "),
        ("2026-12-01 00:30:00.000 +0100", "2026-11-30 23:30:00.123456789-01"),
        ("2026-12-01 00:30:00 GMT+0100", "2026-12-01t00:00:00z"),
        ("1796083199.5", "1796083200000"),
        ("", "2026-12-01"),
    ],
)
def test_a_date_is_read_as_exports_write_it(before, after):
    assert passes([before, after], ">=", "2026-12-01") == [False, True]


@pytest.mark.parametrize(
    ("cell", "operator", "value"),
    [
        ("N/A", ">", "2026-12-01"),
        ("3/5/25", "<", "2026-12-01"),
        ("Dec 1, 2026", "=", "2026-12-01"),
        ("2026-12-01 10:00 PST", "<", "2026-12-01"),
        ("2026-12-02", ">", "20261201"),
        ("3/5/2025", ">", "12/1/2026"),
        ("3/5/2025", ">", "2026-12"),
    ],
)
def test_a_date_is_not_compared_by_the_alphabet(cell, operator, value):
    with pytest.raises(ConfigError, match=r"Write the .* as 2026-12-01"):
        passes([cell], operator, value)


def test_other_conditions_mean_what_they_say():
    assert passes(["latest", "2026-12-01 00:00:00"], "in", ["2026-12-01"]) == [False, True]
    assert passes(["12/2/2026", "2/12/2026"], "=", "12/2/2026") == [True, False]
    assert passes(["2026-11-30", "2026-12-01"], ">=", "2026-12") == [False, True]
    assert passes([1796083199, 1796083200], ">=", 20261201, pa.timestamp("s")) == [False, True]
    assert passes([19.98, 19.99], ">=", 19.99, pa.float32()) == [False, True]


def test_an_output_of_the_old_comparison_is_mended_and_no_answer_is_paid_twice(job, as_released):
    times = ["2026-12-01T00:30:00+01:00", "2026-12-02", "2026-11-30T20:00:00-08:00"]
    job.write([{"question": f"q{number}", "created": at} for number, at in enumerate(times)])
    with as_released():
        job.succeed(filters=SINCE, rows_per_shard=1)
    assert column(job, "question") == ["q0", "q1"]
    assert job.retry().state == "succeeded", "a complete partition must not hold back the retry of others"
    min(job.output.glob("*.parquet")).unlink()
    assert "could get the filter on created wrong" in job.retry().error
    assert job.succeed(filters=SINCE, rows_per_shard=1).rows_generated == 1
    assert column(job, "response") == ["echo: q1", "echo: q2"]
    assert job.retry().state == "succeeded"


def test_an_output_whose_filter_took_the_right_days_stays_as_it_is(job, as_released):
    job.write(1, "created=2026-12-01/a.jsonl")
    with as_released():
        job.succeed(filters=SINCE)
    assert job.retry().state == "succeeded"


def test_numbers_are_plain_and_only_the_rows_whose_prompt_changes_are_paid_again(job, as_released):
    job.input.mkdir()
    numbers = pq.read_table(CASES / "numbers.parquet")
    others = [
        {"q": "a", "balance": Decimal(2), "price": 0.5},
        {"q": "b", "balance": Decimal(2), "price": 0.1},
    ]
    pq.write_table(
        pa.Table.from_pylist([*numbers.to_pylist(), *others], numbers.schema), job.input / "a.parquet"
    )
    settings = {"input_column": "q", "template": "{balance} {price}"}
    with as_released():
        job.succeed(**settings)
    assert column(job, "response")[0] == "echo: 0E-9 19.989999771118164"
    right = ["echo: 0.000000000 19.99", "echo: 2.000000000 0.5", "echo: 2.000000000 0.1"]
    assert job.succeed(**settings, output_path=job.folder / "b", reuse_from=job.output).rows_generated == 2
    assert pq.read_table(job.folder / "b")["response"].to_pylist() == right
    assert "could get the text of {balance} wrong" in job.fail(**settings).error
    assert (job.succeed(**settings, overwrite=True).rows_generated, column(job, "response")) == (2, right)


def test_numbers_are_plain_within_a_cell_and_a_row_function_gets_them_as_they_are(as_released):
    kind = pa.struct({"a": pa.list_(pa.float32()), "b": pa.decimal128(38, 9)})
    [cell] = python_values(pa.array([{"a": [0.1, 3.4e38, float("inf")], "b": Decimal("1e-9")}], kind))
    builder = PromptBuilder(step_of("See {input}"), None, ["q"])
    assert builder.build({"q": cell}, "").text == 'See {"a": [0.1, 3.4e+38, Infinity], "b": "0.000000001"}'
    with as_released():
        old_key = builder.keys.of({"q": cell}, True)
    assert old_key not in builder.keys.with_former({"q": cell}, True)
    assert repr(pickle.loads(pickle.dumps(cell["a"][0]))) == "0.10000000149011612"


@pytest.mark.parametrize("name", ["choices.1.text", "choices[1].text", "choices[-1]['text']", "v[0]", "a.1"])
@pytest.mark.parametrize("stored_as", [list, json.dumps])
def test_a_placeholder_names_an_item(name, stored_as):
    row = {"q": "Q", "choices": stored_as([{"text": "no"}, {"text": "yes"}]), "a.1": "yes"}
    step = step_of(f"{{input}} {{{name}}} {{code[0]}} \\{{choices[0]}}", template_vars={"v": ["yes"]})
    assert PromptBuilder(step, None, list(row)).build(row, "").text == "Q yes {code[0]} {choices[0]}"


def test_an_item_that_is_not_there_is_named(job):
    job.write([{"question": "a", "choices": [{"text": "x"}]}])
    assert "Did you mean 'text'" in job.fail(template="{choices[0].txet}").error
    job.succeed(template="{choices[0].text}")
    assert column(job, "response") == ["echo: x"]
    with pytest.raises(RowError, match="the list has 1 item"):
        PromptBuilder(step_of("{input[1]}"), None, ["q"]).build({"q": ["a"]}, "")


@pytest.mark.parametrize(("text", "changes"), [("{v[0]}", 1), ("\\{q.0}", 1), ("{code[0]} {v}", 0)])
def test_an_item_that_was_text_makes_stored_answers_stale(text, changes):
    step = step_of("{input} " + text, template_vars={"v": [1]})
    now = answer_settings(step, "m", {})
    assert len(differences({name: one for name, one in now.items() if " " not in name}, now)) == changes


def test_an_index_that_pandas_stored_as_a_range_is_a_column(job):
    job.succeed(**case("id_index.parquet", template="{id} {q}", rows_per_shard=2))
    assert column(job, "id") == [501, 502, 503]
    assert column(job, "response")[2] == "echo: 503 desk"


def test_an_index_is_read_from_arrow_and_only_where_it_names_the_rows(job):
    job.input.mkdir()
    frame = pd.DataFrame({"question": ["a", "b"]}, pd.RangeIndex(9, 5, -2, name="id"))
    frame.to_feather(job.input / "1.feather")
    frame.rename_axis(None).to_parquet(job.input / "2.parquet")
    pq.write_table(pa.Table.from_pandas(frame).slice(1), job.input / "3.parquet")
    frame.assign(id=[1, 2]).to_parquet(job.input / "4.parquet")
    job.succeed(keep_columns=["id"])
    assert column(job, "id") == [9, 7, None, None, None, 1, 2]


def test_a_zip_code_in_yaml_keeps_its_zero(job):
    job.succeed(**case("zips.csv") | read_yaml(CASES / "zips.yaml"))
    assert column(job, "q") == ["lamp", "desk"]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (
            "filters: [[a, in, [NO, 3.10, 12:30, 0x1F, 1_0]]]",
            [["a", "in", ["NO", "3.10", "12:30", "0x1F", "1_0"]]],
        ),
        (
            "filters: [[a, =, true], [a, '>', 3.10], [a, <, 1e-5]]",
            [["a", "=", True], ["a", ">", 3.1], ["a", "<", 1e-5]],
        ),
        (
            "template_vars: {no: off, a: 1.50, b: 2026-12-01 10:00:00}",
            {"no": "off", "a": "1.50", "b": "2026-12-01 10:00:00"},
        ),
        ("template_vars: {a: 3, b: 0.5, c: 0}", {"a": 3, "b": 0.5, "c": 0}),
        ("labels: [yes, no, 01, 2]", ["yes", "no", "01", 2]),
        (
            "vllm_kwargs: {a: no, b: 0.90, c: 8_192, revision: 0123}",
            {"a": False, "b": 0.9, "c": 8192, "revision": "0123"},
        ),
        ("json: {labels: {enum: [NO, 0.50], const: on}}", {"labels": {"enum": ["NO", 0.5], "const": "on"}}),
    ],
)
def test_yaml_changes_no_text(text, settings):
    assert list(load_yaml(text).values()) == [settings]


def test_a_databases_null_is_named_and_an_option_reads_it(job):
    job.input.mkdir()
    (job.input / "a.tsv").write_text("id\tquestion\n\\N\ta\n2\t\\N\n")
    [warning] = job.succeed().warnings
    assert r"line 2: a cell is \N" in warning
    options = json.loads(warning[warning.index("{") : warning.index("}") + 1])
    assert "a cell is" not in str(job.succeed(input_options=options, max_failed_rows=1).warnings)
    assert (len(job.model.answered()), column(job, "id")) == (2, [None, "2"])
    assert "'question' is null" in column(job, "response_error")[1]


def test_a_partition_that_readers_would_skip_is_refused(job):
    day = "_ingest_date=2026-12-01"
    job.write(1, f"{day}/a.jsonl")
    for paths in ({}, *[{"input_path": job.input / day, "output_path": job.output / day}] * 2):
        assert "Rename the key to ingest_date" in job.fail(**paths).error
    shutil.rmtree(job.output, ignore_errors=True)
    job.succeed(input_path=job.input / day)
    assert column(job, "_ingest_date") == ["2026-12-01"]


def test_an_output_that_has_such_partitions_goes_on(job, monkeypatch):
    job.write(1, "_day=1/a.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(preflight, "_refuse_hidden_folders", lambda *_: None)
        job.succeed()
    job.write(1, "_day=2/a.jsonl", first=1)
    assert "ignore_prefixes=['_rayllm', '_SUCCESS', '.']" in job.succeed().warnings[0]
    assert len(pd.read_parquet(job.output, ignore_prefixes=["_rayllm", "_SUCCESS", "."])) == 2
