"""From a row to its messages, seen through ``rayllm preview``."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.client.cli.main import main
from tests.support.jobs import write_jsonl

CASES = Path(__file__).with_name("cases")
BRIEF = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}]


@pytest.fixture
def preview(tmp_path, capsys):
    def run(rows, *flags, code=0, **settings):
        path = CASES / rows if isinstance(rows, str | Path) else write_jsonl(tmp_path / "in.jsonl", rows)
        (tmp_path / "job.yaml").write_text(json.dumps({"input_column": "q", **settings}))
        flags = flags or ["--json"]
        assert main(["preview", "--input", str(path), "--config", str(tmp_path / "job.yaml"), *flags]) == code
        run.out, run.err = capsys.readouterr()
        return [json.loads(line) for line in run.out.splitlines()] if "--json" in flags else run.out

    return run


@pytest.mark.parametrize(
    ("template", "prompt", "warns"),
    [
        ("{instruction} {input}", "Translate to French. Good morning", False),
        ("Do: {input}", "Do: Translate to French.", True),
        ("Do: {instruction}", "Do: Translate to French.", False),
    ],
)
def test_a_column_named_input(preview, template, prompt, warns):
    (line,) = preview("alpaca.jsonl", input_column="instruction", template=template)
    assert (line["prompt"], "write {instruction} and {input}" in preview.err) == (prompt, warns)


def test_without_such_a_column_both_names_are_the_input(preview):
    assert preview([{"q": "a"}], template="{q} {input}")[0]["prompt"] == "a a"


def test_a_dot_reads_a_field(preview):
    assert preview("nested.jsonl", template="{order.product}: {input}")[0]["prompt"] == "lamp: Where is it?"
    rows = [{"q": {"n": 0}, "a.b": "flat", "text": '{"c": {"d": [1]}}'}, {"q": {"n": None}}]
    good, null = preview(rows, template="{input.n} {a.b} {text.c.d} \\{a.b}")
    assert (good["prompt"], null["error"], preview.err) == (
        "0 flat [1] {a.b}",
        "The field 'input.n' is null.",
        "",
    )


def test_a_dotted_name_that_reads_nothing_is_never_silent(preview):
    preview("nested.jsonl", template="{order.prodcut}", code=1)
    assert "Did you mean 'product'?" in preview.err
    preview("nested.jsonl", template="{ordr.product}", code=1)
    assert "Did you mean 'order'?" in preview.err
    assert "no struct there" in preview("nested.jsonl", template="{q.text}")[0]["error"]
    assert preview("nested.jsonl", template="{os.path} {input}")[0]["prompt"] == "{os.path} Where is it?"
    assert "{os.path} reaches the model as it is" in preview.err


def test_variables_fill_the_template_the_system_prompt_and_the_prefix(preview):
    config = {
        "prefix": "{shop.name}. ",
        "system_prompt": "Be {tone} {x} \\{tone}",
        "template": "{tone} {input}",
    }
    variables = {"tone": "{input}", "shop": {"name": "Lumen"}}
    (line,) = preview([{"q": "Hi"}], prompt_config=config, template_vars=variables)
    assert [one["content"] for one in line["messages"]] == ["Be {input} {x} {tone}", "Lumen. {input} Hi"]
    assert preview.err == ""


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"template_vars": {"id": 1}}, "and the input a column 'id'"),
        ({"template_vars": {"q": 1}}, "which is input_column"),
        ({"template_vars": {"input": 1}}, "cannot name a variable"),
        ({"template_vars": {"tone": None}}, "has no value"),
        ({"template_vars": {"tone": "dry"}, "template": "{tone}"}, "names no column"),
        ({"template_vars": {"shop": {"a": 1}}, "template": "{shop.b} {input}"}, "no such field"),
        ({"prompt_config": {"chat_template": "templates/chatml.jinja"}}, "read_text()"),
        ({"prompt_config": {"chat_template": "{{ params.folder }}/chatml.jinja"}}, "read_text()"),
        ({"prompt_config": {"chat_template": "chatml"}, "endpoint": "http://llm.test/v1"}, "read_text()"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(preview, settings, cause):
    assert preview("nested.jsonl", code=1, **settings) == []
    assert cause in preview.err


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (
            {"template": "{{ params.tone }} {input}"},
            "{tone}, and set template_vars={'tone': '{{ params.tone }}'}",
        ),
        ({"prompt_config": {"system_prompt": "It is {{ ds }}."}}, "template_vars={'ds': '{{ ds }}'}"),
        ({"template": "{{ ti.xcom_pull('a') }} {input}"}, "template_vars="),
        ({"template": "{{order.product}} {input}"}, "write {order.product} in template"),
        ({"prompt_config": {"system_prompt": "About {order}"}}, "Only template takes columns"),
        ({"template_vars": {"tone": "dry"}}, "the prompt has no {tone}"),
        ({"template": "{t} {input}", "template_vars": {"t": "None"}}, "XCom missing"),
        ({"template": "{t} {input}", "template_vars": {"t": "{{ ds }}"}}, "Only the operator renders"),
        ({"template": '{{"a": 1}} {{ name }} {input}'}, None),
    ],
)
def test_braces_that_stay_text_get_advice(preview, settings, advice):
    (line,) = preview("nested.jsonl", **settings)
    assert line["error"] is None
    assert advice in preview.err if advice else preview.err == ""


def test_a_conversation_as_text_is_read_only_if_asked(preview):
    (line,) = preview("conversation_as_text.jsonl")
    assert (json.loads(line["prompt"]), "input_is_json=True" in preview.err) == (BRIEF, True)
    assert preview("conversation_as_text.jsonl", input_is_json=True)[0]["messages"] == BRIEF
    assert preview.err == ""
    assert "is not JSON" in preview([{"q": "Hello"}], input_is_json=True)[0]["error"]


def test_sharegpt(preview):
    assert preview("sharegpt.jsonl")[0]["messages"] == BRIEF
    turns = [
        ("human", "Rain?"),
        ("function_call", '{"name": "f", "arguments": {"a": 1}}'),
        ("observation", "No"),
    ]
    good, odd = preview(
        [{"q": [{"from": who, "value": text} for who, text in one]} for one in (turns, [("x", "")])]
    )
    assert [message["role"] for message in good["messages"]] == ["user", "assistant", "tool"]
    assert good["messages"][1]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a": 1}'}
    assert "is from 'x'" in odd["error"]


def test_parquets_padding_does_not_reach_the_tools(preview):
    lines = preview("tools_padded.parquet", input_column="body")
    assert "null" in json.dumps([line["row"] for line in lines])
    assert "null" not in json.dumps([[line["tools"], line["messages"]] for line in lines])
    assert [len(line["tools"][0]["function"]["parameters"]["properties"]) for line in lines] == [1, 1]


def test_a_null_that_json_means_is_kept_and_parquets_is_not(preview, tmp_path):
    def row(argument, **schema):
        function = {"name": "f", "parameters": {"properties": {"a": {"type": "string", **schema}}}}
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": argument}}
        messages = [*BRIEF, {"role": "assistant", "content": None, "tool_calls": [call]}]
        return {"q": {"messages": messages, "tools": [{"type": "function", "function": function}]}}

    def sent(path):
        return [{"q": {"messages": line["messages"], "tools": line["tools"]}} for line in preview(path)]

    rows = [row({"a": "x"}), row({"b": "y"}, default="y")]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    assert sent(tmp_path / "in.parquet") == rows
    assert sent([row({"a": None}, default=None)]) == [row({"a": None}, default=None)]


def test_a_template_over_a_batch_line_applies_to_its_message(preview):
    (line,) = preview([{"q": {"messages": BRIEF, "max_tokens": 3}, "id": 7}], template="{id}: {input}")
    assert [message["content"] for message in line["messages"]] == ["Be brief.", "7: Name a colour."]
    (line,) = preview([{"q": {"prompt": "a", "n": 1}}], template="Judge {input}")
    assert line["prompt"] == 'Judge {"prompt": "a", "n": 1}'


def test_people_see_the_whole_conversation(preview):
    out = preview([{"q": "Hi"}], "--limit=1", prompt_config={"system_prompt": "Be brief."})
    assert "  | system: Be brief.\n  | user: Hi\n" in out


def test_the_preview_reports_a_repeated_id(preview):
    preview([{"custom_id": name, "q": "Hi"} for name in "aba"])
    assert "'a' (2 lines)" in preview.err


def test_the_preview_shows_only_the_rows_that_pass_the_filters(preview):
    rows = [{"q": text, "custom_id": "a", "n": {"m": number}} for number, text in enumerate("abc")]
    assert [line["prompt"] for line in preview(rows, filters=[("n.m", ">", 0)])] == ["b", "c"]
    out = preview(rows, "--limit=5", filters=[("n.m", "=", 2)])
    assert "row 3\n  | c\n\nThe whole input:\nRows that the filters leave out: 2\n" in out
    assert preview.err == ""
