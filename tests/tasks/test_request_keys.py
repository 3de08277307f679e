"""Rows share a key only if they make the same request."""

import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.io.keys import content_key
from airflow_provider_rayllm.io.sources.locations import folder_above, without_globs
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from airflow_provider_rayllm.tasks.request_keys import RequestKeys

HELLO = [{"role": "user", "content": "Hello"}]


def asking(**schema):
    function = {"name": "f", "parameters": {"type": "object", "properties": {"a": schema}}}
    return {"q": {"messages": HELLO, "tools": [{"type": "function", "function": function}]}}


@pytest.mark.parametrize(
    ("template", "one", "other"),
    [
        ("{input} {x}", {"q": "a", "x": {"a": 1, "b": None}}, {"q": "a", "x": {"a": 1}}),
        ("{input} {x}", {"q": "a", "x": {"a": 1, "b": 2}}, {"q": "a", "x": {"b": 2, "a": 1}}),
        ("{input} {x}", {"q": "a", "x": 1}, {"q": "a", "x": 1.0}),
        ("{input} {x}", {"q": "a", "x": 1}, {"q": "a", "x": True}),
        ("{input} {x}", {"q": "a", "x": 1}, {"q": "a", "x": "1"}),
        ("{input} {x}", {"q": "a", "x": 1.5}, {"q": "a", "x": "1.50"}),
        ("{input} {x}", {"q": "a", "x": True}, {"q": "a", "x": "True"}),
        ("{input} {x}", {"q": "a", "x": True}, {"q": "a", "x": "true"}),
        ("{input} {x}", {"q": "a", "x": [1, {"b": None}]}, {"q": "a", "x": '[1, {"b": null}]'}),
        ("See {input}", {"q": 1}, {"q": "1"}),
        ("See {q}", {"q": 1}, {"q": "1"}),
        ("See {input}", {"q": HELLO}, {"q": json.dumps(HELLO)}),
        (None, {"q": b"a"}, {"q": "a"}),
        ("See {input}", {"q": {"a": None}}, {"q": {"b": None}}),
        ("{input} {x.a}", {"q": "a", "x": {"a": 1, "b": 1}}, {"q": "a", "x": {"a": 1, "b": 2}}),
        ("{input} {x.a}", {"q": "a", "x": {"a": 1}}, {"q": "a", "x": '{"a": 1}'}),
        ("{input} {x.a}", {"q": "a", "x": {"a": {"b": None}}}, {"q": "a", "x": {"a": {}}}),
        ("{input.a}", {"q": {"a": "x", "b": None}}, {"q": {"a": "x"}}),
        ("{input.a}", {"q": {"a": {"b": None}}}, {"q": {"a": {}}}),
        ("See {input}", {"q": HELLO}, {"q": [{**HELLO[0], "name": None}]}),
        (None, asking(type="string"), asking(type="string", default=None)),
        (None, asking(type="string"), asking(type="string", description=None)),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_from_arrow", [True, False])
def test_keys_are_equal_where_requests_are(template, one, other, is_from_arrow):
    spec = Step.parse({"model": "m", "input_column": "q", "template": template})
    builder, keys = PromptBuilder(spec, None, list(one)), RequestKeys(spec, list(one))
    are_alike = builder.build(one, "", is_from_arrow) == builder.build(other, "", is_from_arrow)
    assert (keys.of(one, is_from_arrow) == keys.of(other, is_from_arrow)) == are_alike


@pytest.mark.parametrize(
    ("settings", "cell", "text"),
    [
        ({}, 1, "1"),
        ({"template": "See {input}"}, None, "None"),
        ({"template": "See {input}"}, float("nan"), "nan"),
        ({"template": "See {input}", "input_is_json": True}, True, "True"),
        ({"template": "See {input}", "query_column": "q"}, 1, "1"),
        ({"prompt_config": {"template": "{image}{input}"}}, b"/a", "/a"),
    ],
    ids=str,
)
def test_a_cell_is_not_its_text_where_the_type_matters(settings, cell, text):
    keys = RequestKeys(Step.parse({"model": "m", "input_column": "q", **settings}), ["q"])
    assert keys.of({"q": cell}, True) != keys.of({"q": text}, True)


ORDERS = pa.table({"question": list("abcd"), "count": [1, 2, 3, 4], "price": [0.5, 1.25, 2.5, 19.99]})
OF_ORDERS = {"template": "{input}: {count} at {price}", "overwrite": True}


def write_orders(job, name):
    job.input.mkdir(exist_ok=True)
    for file in job.input.iterdir():
        file.unlink()
    (pyarrow.csv.write_csv if name.endswith(".csv") else pq.write_table)(ORDERS, job.input / name)


@pytest.mark.parametrize("names", [("a.csv", "a.parquet"), ("a.parquet", "a.csv")], ids=str)
def test_another_format_with_numbers_in_the_template_costs_nothing(job, names):
    for name in names:
        write_orders(job, name)
        job.succeed(**OF_ORDERS)
    assert len(job.model.answered()) == 4
    assert job.rows()[3]["response"] == "echo: d: 4 at 19.99"


def test_the_keys_and_the_sample_of_numbers_are_still_those_that_were_released(job, monkeypatch):
    write_orders(job, "a.parquet")
    with monkeypatch.context() as as_released:
        as_released.setattr(RequestKeys, "with_former", lambda _, cells, __: (content_key(cells), None))
        job.succeed(**OF_ORDERS)
    summary = job.succeed(**OF_ORDERS, output_path=job.folder / "b", reuse_from=job.output, sample=0.5)
    sampled = [row for row in ORDERS.to_pylist() if content_key(row)[0] < 128]
    assert (summary.rows_generated, summary.rows_reused) == (0, len(sampled))
    assert pq.read_table(job.folder / "b").select(ORDERS.column_names).to_pylist() == sampled != []


@pytest.mark.parametrize(("task", "is_as_released"), [("generate", True), ("embed", False)])
def test_a_pooled_conversation_finds_no_answer_that_had_a_generation_prompt(task, is_as_released):
    keys = RequestKeys(Step.parse({"model": "m", "input_column": "q", "task": task}), ["q"])
    assert (content_key({"q": HELLO}) in keys.with_former({"q": HELLO}, False)) == is_as_released


def test_a_batch_line_for_a_response_is_none_for_an_embedding():
    keys = RequestKeys(Step.parse({"model": "m", "input_column": "body"}), ["body", "url"])
    lines = [{"body": {"input": "a"}, "url": url} for url in ("/v1/responses", "/v1/embeddings")]
    assert len({keys.of(line, False) for line in lines}) == 2


@pytest.mark.parametrize(("image", "keys"), [("a.png", 2), ("/in/a.png", 1), ("s3://photos/a.png", 1)])
def test_a_relative_image_in_a_conversation_is_known_with_its_folder(image, keys):
    spec = Step.parse({"model": "m", "input_column": "q"})
    row = {"q": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": image}}]}]}
    assert len({RequestKeys(spec, ["q"], input_folder=day).of(row, False) for day in ("/1", "/2")}) == keys


@pytest.mark.parametrize(
    ("given", "folder"),
    [
        ("s3://b/in/", "s3://b/in"),
        ("s3://b/*/dt=1/*.csv", "s3://b"),
        (["s3://b/in/dt=1/a.csv"], "s3://b/in/dt=1"),
    ],
)
def test_the_folder_of_relative_images_is_that_of_the_input_path(given, folder):
    assert folder_above("s3://b/in/dt=1/a.csv", without_globs(given)) == folder
