"""Each setting says what it affects, and the fingerprint follows from that."""

import typing

import pytest

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.planner.fingerprint import (
    answer_settings,
    differences,
    layout_settings,
    settings_to_store,
)
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec
from airflow_provider_rayllm.spec.base import Effect, Settings, Steers
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.source import SourceSettings
from airflow_provider_rayllm.spec.step import Step


def unclassed(annotation):
    if not (isinstance(annotation, type) and issubclass(annotation, Settings)):
        return [name for inner in typing.get_args(annotation) for name in unclassed(inner)]
    return [
        *(name for name in annotation.model_fields if annotation.declared_effect(name) is None),
        *(
            name
            for outer in annotation.fields_with(Effect.CHANGES_ANSWERS)
            for name in unclassed(annotation.model_fields[outer].annotation)
        ),
    ]


def settings_of(kind=JobSpec, **settings):
    spec = kind.parse({"model": "m", "input_path": "i", "output_path": "o", "input_column": "q", **settings})
    job = spec.as_job()
    return answer_settings(job.step, "weights", {}) | layout_settings(job)


def test_every_setting_declares_its_effect():
    assert unclassed(JobSpec | TransformSpec) == []


def test_a_new_setting_changes_answers_unless_it_declares_otherwise():
    class Later(Step):
        forgotten: int = 0
        harmless: Steers[int] = 0

    assert unclassed(Later) == ["forgotten"]
    harmless, plain, forgotten = (
        answer_settings(Later(model="m", input_column="q", **given), "weights", {})
        for given in ({"harmless": 1}, {}, {"forgotten": 1})
    )
    assert harmless == plain != forgotten


def test_each_setting_that_changes_answers_is_in_a_part_that_the_fingerprint_reads():
    read = {*Step.model_fields, *SourceSettings.model_fields, "output_format", "output_columns"}
    assert read.issuperset(JobSpec.fields_with(Effect.CHANGES_ANSWERS))


def with_fields(*names, keywords_reversed=False):
    inner = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    inner = dict(reversed(inner.items())) if keywords_reversed else inner
    schema = {"type": "object", "properties": {"properties": {"anyOf": [inner]}}}
    return settings_of(sampling_params={"structured_outputs": {"json": schema}})


def test_the_order_of_a_schemas_fields_changes_answers_and_that_of_its_keywords_does_not():
    first, second = with_fields("why", "label"), with_fields("label", "why")
    assert differences(first, with_fields("why", "label", keywords_reversed=True)) == []
    (change,) = differences(first, second)
    assert "order of the schema's fields" in change
    replaced = settings_to_store(first, second)
    assert digest(first) != digest(replaced) != digest(settings_to_store(replaced, first))
    assert settings_to_store(replaced, second) is replaced


@pytest.mark.parametrize("arguments", [{}, {"performance_mode": "balanced", "enable_sleep_mode": True}])
def test_a_harmless_argument_keeps_the_stored_fingerprint(arguments):
    stored = settings_of(vllm_kwargs={"performance_mode": "throughput"})
    assert settings_to_store(stored, settings_of(vllm_kwargs=arguments)) is stored
    assert differences(stored, settings_of(vllm_kwargs={**arguments, "kv_cache_dtype": "fp8"}))


def test_a_job_refuses_another_order_of_fields_until_it_may_overwrite(job):
    def fields(names):
        schema = {"properties": {name: {"type": "string"} for name in names}}
        return {"sampling_params": {"structured_outputs": {"json": schema}}}

    job.write(2)
    job.model.configure(answer="{}")
    job.succeed(**fields("ab"))
    assert "order of the schema's fields" in job.fail(**fields("ba")).error
    assert job.succeed(**fields("ba"), overwrite=True).rows_generated == 2
    assert job.succeed(**fields("ba")).rows_resumed == 2


def test_a_job_resumes_without_a_harmless_argument_that_its_fingerprint_holds(job):
    job.write(2)
    job.succeed(vllm_kwargs={"performance_mode": "throughput"})
    job.write(2, "b.jsonl", first=2)
    assert job.succeed().rows_resumed == 2
    job.assert_each_row_once(4)
