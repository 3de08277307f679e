"""`system_prompt` and `output_schema`, and a setting in the wrong place."""

import json
from datetime import date, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, field_validator

from airflow_provider_rayllm import ChatConfig
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator
from airflow_provider_rayllm.spec.job import JobSpec


class Line(BaseModel):
    unit: str = "piece"


class Invoice(BaseModel):
    total: Decimal
    due: date
    currency: str = "EUR"
    lines: list[Line] = Field(default_factory=list)


def the_long_way(schema, **settings):
    return {"sampling_params": {"structured_outputs": {"json": schema}}, **settings}


def test_a_system_prompt_is_short_for_a_chat_config(job):
    job.write(2)
    job.succeed(prompt_config={"system_prompt": "Be brief.", "template": "Q: {input}"})
    assert job.succeed(system_prompt="Be brief.", template="Q: {input}").rows_resumed == 2
    assert "was 'Be brief.'" in job.fail(system_prompt="Be long.", template="Q: {input}").error


@pytest.mark.parametrize("total", ['"12.50"', "12.5"])
@pytest.mark.parametrize(
    ("settings", "column"),
    [({"output_schema": Invoice}, "response"), (the_long_way(Invoice, typed_output=True), "response_parsed")],
)
def test_a_typed_answer_is_what_its_model_makes_of_the_text(job, settings, column, total):
    text = f'{{"total": {total}, "due": "2026-02-28", "lines": [{{}}]}}'
    job.model.configure(answer=text)
    job.write(1)
    job.succeed(**settings)
    assert job.rows()[0][column] == Invoice.model_validate_json(text).model_dump(mode="json")


@pytest.mark.parametrize(
    ("written", "stored"),
    [("12345678901234567.89",) * 2, ("12.50",) * 2, ('"+007.50"', "7.50"), ('".5"', "0.5")],
)
def test_a_decimal_keeps_its_digits(job, written, stored):
    job.model.configure(answer=f'{{"total": {written}, "due": "2026-02-28"}}')
    job.write(1)
    job.succeed(output_schema=Invoice)
    assert job.rows()[0]["response"]["total"] == stored


def test_a_sample_is_used_once_whichever_way_it_was_typed(job):
    job.model.configure(answer="{}")
    job.write([{"question": "same"}] * 2)
    job.succeed(**the_long_way(Line), output_path=job.folder / "first")
    job.succeed(output_schema=Line, reuse_from=job.folder / "first")
    job.write([{"question": "same"}] * 2, "late.jsonl")
    assert job.succeed(output_schema=Line, reuse_from=job.folder / "first").rows_generated == 2


def test_a_list_that_is_left_out_is_empty(job):
    job.model.configure(answer='{"total": 1, "due": "2026-02-28"}')
    job.write(1)
    job.succeed(**the_long_way(Invoice))
    assert job.succeed(output_schema=Invoice).rows_reused == 1
    assert job.rows()[0]["response"]["lines"] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"total": 1, "due": "2026-02-31"}', "is not a 'date'"),
        ('{"total": "$1", "due": "2026-02-01"}', "a Decimal"),
    ],
)
def test_what_the_model_would_not_take_is_an_error_row_that_keeps_its_text(job, text, cause):
    job.model.configure(answer=text)
    job.write(1)
    assert cause in job.fail(output_schema=Invoice).error
    assert [(row["response"], row["response_text"]) for row in job.rows()] == [(None, text)]


@pytest.mark.parametrize("output_format", ["parquet", "jsonl"])
def test_changing_between_the_two_ways_costs_no_answer(job, output_format):
    job.model.configure(answer=(text := '{"unit": "box"}'))
    job.write(2)
    for settings in (the_long_way(Line), {"output_schema": Line}, the_long_way(Line, typed_output=True)):
        job.succeed(**settings, output_format=output_format)
    job.succeed(output_schema=Line)
    assert [(row["response"], row["response_text"]) for row in job.rows()] == [(json.loads(text), text)] * 2
    assert len(job.model.answered()) == 2


def test_a_retry_has_the_schema_of_its_job(job):
    job.model.configure(answer="no JSON")
    job.write(1)
    job.fail(output_schema=Line, system_prompt="Be brief.")
    job.model.configure(answer="{}")
    assert job.retry(retry_failed_rows=True).state == "succeeded"
    assert job.rows()[0]["response"] == {"unit": "piece"}


class Checked(BaseModel):
    unit: str
    seen: datetime = Field(default_factory=datetime.now)

    @field_validator("unit")
    @classmethod
    def lower(cls, unit):
        return unit.lower()


class Order(BaseModel):
    lines: list[Checked]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"output_schema": Order}, "lower, now would not run"),
        ({"output_schema": Line, "typed_output": True}, "no typed_output beside it"),
        ({"output_schema": Line, "output_format": "openai"}, "no place for output_schema"),
        (the_long_way(Invoice, output_schema=Line), "Keep one"),
        ({"system_prompt": "a", "prompt_config": {}}, "inside prompt_config"),
        ({"max_tokens": 5}, "a setting of sampling_params:"),
        ({"max_model_len": 5}, "a setting of vllm_kwargs:"),
        ({"delimiter": ";"}, "a setting of input_options:"),
        ({"sampling_params": {"system_prompt": "a"}}, "a setting of the job itself:"),
        ({"sampling_params": {"regex": "a"}}, "a setting of sampling_params.structured_outputs:"),
        ({"prompt_config": {"temperature": 0}}, "a setting of sampling_params:"),
    ],
)
def test_a_wrong_setting_is_pointed_to_the_right_one(job, settings, message):
    with pytest.raises(ConfigError, match=message):
        JobSpec.parse(job.settings(**settings))


def test_the_operator_points_to_a_settings_place_too(job):
    with pytest.raises(TypeError, match="It is a setting of sampling_params"):
        VLLMBatchInferenceOperator(task_id="answer", **job.settings(max_tokens=5))


@pytest.mark.parametrize(
    "cell", ["a.PNG", "https://host/a.jpg?sig=1", "data:image/png;base64,AA", ["a.webp"]]
)
def test_an_image_in_the_short_template_is_not_answered_by_its_name(job, cell):
    job.write([{"question": "What is it?", "image": cell}])
    assert "MultimodalConfig" in job.fail(template="{image} {input}").error
    assert not job.model.answered()
    job.succeed(prompt_config=ChatConfig(template="{image} {input}"), overwrite=True)
    assert len(job.model.answered()) == 1


def test_a_column_named_image_can_hold_text(job):
    job.write([{"question": "Is it current?", "image": "python:3.12"}])
    job.succeed(template="{image} {input}")
    assert job.model.answered() == ["python:3.12 Is it current?"]
