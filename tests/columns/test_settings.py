"""What a column takes from its job, and what is refused before any work."""

import json

import pytest
from airflow.sdk import DAG
from pydantic import BaseModel

from airflow_provider_rayllm import SamplingParams
from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.proxy import ProxyConfig
from tests.support.engines import example_settings

JOB = {"model": "org/model", "input_path": "/in", "output_path": "/out", "input_column": "text"}
CLASSIFY = {"task": "classify", "labels": ["bill", "spam"]}


class Ticket(BaseModel):
    total: int


def test_a_column_takes_the_defaults_that_its_task_and_model_can_use_also_after_travelling():
    spec = JobSpec.parse(
        JOB
        | {
            "system_prompt": "Be brief.",
            "sampling_params": {"temperature": 0, "max_tokens": 9},
            "vllm_kwargs": {"max_model_len": 4096, "dtype": "float32"},
            "lora_config": {"path": "org/adapter"},
            "output_columns": {
                "topic": CLASSIFY | {"template": "{input}?"},
                "fields": {"output_schema": Ticket, "sampling_params": SamplingParams(max_tokens=50)},
                "vector": {"task": "embed", "model": "org/small", "input_column": "topic"},
                "second": {"endpoint": "http://llm.test/v1", "model": "hosted", "system_prompt": None},
            },
        }
    )
    topic, fields, vector, second = spec.steps
    assert topic.prompt_texts == {"template": "{input}?", "system_prompt": "Be brief."}
    assert (topic.sampling_params, topic.lora_config.path) == (SamplingParams(), "org/adapter")
    assert (fields.sampling_params.temperature, fields.sampling_params.max_tokens) == (0, 50)
    assert (vector.prompt_config, vector.lora_config, vector.vllm_kwargs) == (
        None,
        None,
        {"dtype": "float32"},
    )
    assert (second.vllm_kwargs, second.prompt_texts) == ({}, {"template": "{input}"})
    assert JobSpec.model_validate_json(spec.model_dump_json()).steps == spec.steps
    assert JobSpec.parse(spec.as_job().stored().model_dump()).steps == spec.steps


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": {"template": "{b}"}, "b": {"template": "{a}"}}, "a uses 'b', which comes later.*cycle"),
        ({"a": {"when": [("b.total", ">", "{{ ds }}")]}, "b": {}}, "a uses 'b', which comes later"),
        ({"a": {"input_column": "a"}}, "its own answer"),
        ({"a": {"templte": "{input}"}}, "a: unknown setting 'templte'. Did you mean 'template'"),
        ({"a": {"num_workers": 2}}, "a setting of the job itself"),
        ({"a": {"when": [("id", "~", 1)]}}, "a: when"),
        ({"a.b": {}}, "cannot name a column"),
        ({}, "expected a mapping"),
    ],
)
def test_the_dag_is_refused_when_it_is_imported(columns, message):
    with pytest.raises(ConfigError, match=message):
        VLLMBatchInferenceOperator(task_id="answer", **JOB, output_columns=columns)


def test_the_import_takes_typed_output_whose_schema_is_among_the_rendered_settings():
    sampling = {"structured_outputs": {"json_schema": Ticket.model_json_schema()}}
    columns = {"a": {"typed_output": True, "sampling_params": sampling}}
    task = VLLMBatchInferenceOperator(task_id="answer", **JOB, output_columns=columns)
    assert task._resolve()[0].steps[0].typed_output


def test_a_connections_key_does_not_go_to_another_server_that_only_a_column_names(monkeypatch):
    def endpoints(own, **settings):
        task = VLLMBatchInferenceOperator(
            task_id="answer", **JOB, **settings, endpoint_conn_id="llm", output_columns={"a": {}, "b": own}
        )
        spec, _ = task._resolve()
        return [one.endpoint and one.endpoint.url for one in (spec, *spec.steps)]

    ours, theirs = "http://127.0.0.1:8/v1", "http://127.0.0.1:9/v1"
    monkeypatch.setenv("AIRFLOW_CONN_LLM", json.dumps({"conn_type": "http", "host": ours, "password": "key"}))
    with pytest.raises(ConfigError, match=r"'llm' is for \S+:8/v1.*endpoint={}"):
        endpoints({"endpoint": theirs})
    assert endpoints({"endpoint": theirs}, endpoint={}) == [ours, ours, theirs]
    assert endpoints({"endpoint": {}}) == endpoints({"endpoint": ours}) == [None, None, ours]


def test_airflow_renders_of_a_column_what_it_renders_of_a_job():
    column = {
        "model": "{{ params.model }}",
        "template": "{{ braces }} {input} {day}\n",
        "template_vars": {"day": "{{ ds }}"},
        "sampling_params": {"max_tokens": "{{ params.limit }}", "stop": ["{{"]},
        "when": [("dt", "=", "{{ ds }}")],
    }
    with DAG("columns"):
        task = VLLMBatchInferenceOperator(task_id="answer", **JOB, output_columns={"a": column})
    task.render_template_fields({"ds": "2026-12-01", "params": {"model": "org/other", "limit": 7}})
    (step,) = task._resolve()[0].steps
    assert (step.model, step.template, step.template_vars) == (
        "org/other",
        column["template"],
        {"day": "2026-12-01"},
    )
    assert (step.sampling_params.max_tokens, step.sampling_params.stop) == (7, ["{{"])
    assert step.conditions == [[("dt", "=", "2026-12-01")]]


@pytest.mark.parametrize("in_a_column", [False, True])
def test_airflow_renders_a_proxy(in_a_column):
    own = {"task": "classify", "labels": ["a", "b"], "proxy": ProxyConfig(model="/encoders/{{ ds }}")}
    with DAG("proxy"):
        settings = {"output_columns": {"a": own}} if in_a_column else own
        task = VLLMBatchInferenceOperator(task_id="answer", **JOB, **settings)
    task.render_template_fields({"ds": "2026-12-01"})
    assert task._resolve()[0].steps[0].proxy == ProxyConfig(model="/encoders/2026-12-01")


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"template": "{topik}"}, "output_columns.b: The input has no column 'topik'. Did you mean"),
        ({"when": [("topik", "=", "x")]}, "output_columns.b: The input has no column 'topik'"),
        ({"when": [("topic_probabilities.Spam", ">", 0)]}, "when: .* has no field 'Spam'"),
        ({"template": "{topic_probabilities.ham}"}, "there is no field 'ham'"),
    ],
)
def test_an_unknown_name_is_refused_before_any_engine_starts(job, column, message):
    job.write(2)
    with pytest.raises(AssertionError, match=message):
        job.succeed(output_columns={"topic": CLASSIFY, "b": column})
    assert job.model.starts() == 0


def test_a_misspelt_label_and_two_columns_of_one_name_are_refused(job):
    job.write(2)
    with pytest.raises(ConfigError, match="topic has no label 'Spam'"):
        job.run(output_columns={"topic": CLASSIFY, "b": {"when": [("topic", "!=", "Spam")]}})
    assert "writes 'a_error' too" in job.fail(output_columns={"a": {}, "a_error": {}}).error
    assert "already has 'id'" in job.fail(output_columns={"a": {}, "id": {}}).error


def test_the_preview_shows_each_column_and_warns_of_a_question_that_comes_first(job, tickets, capsys):
    columns = {
        "topic": CLASSIFY | {"template": "Which topic? {input}"},
        "fields": {"output_schema": Ticket.model_json_schema(), "template": "{input} Fields?"},
        "reply": {"template": "{input} {topic} {fields.total}", "when": [["id", "!=", 1]]},
    }
    settings = {"input_path": job.write(tickets), "input_column": "question", "output_columns": columns}
    (config := job.folder / "job.yaml").write_text(json.dumps(settings))
    assert main(["preview", "--config", str(config), "--json", "--limit", "2"]) == 0
    printed = capsys.readouterr()
    assert [(one["column"], one["prompt"]) for one in map(json.loads, printed.out.splitlines())][1::2] == [
        ("topic", "Which topic? bill 1"),
        ("fields", "bill 1 Fields?"),
        ("reply", None),
    ]
    (warning,) = printed.err.splitlines()
    assert warning.startswith("WARNING: topic: Its prompt has words of its own before the row's text")
    assert main(["preview", "--config", str(config)]) == 0
    shown = capsys.readouterr().out
    assert "| bill 0 <topic> <fields.total>" in shown
    assert (shown.count("== The column"), shown.count("Rows that when leaves out: 1")) == (3, 1)


def test_the_manuals_example_is_a_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(JobSpec.parse(example_settings("columns")).steps) == 4
