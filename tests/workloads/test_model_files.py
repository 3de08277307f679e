"""What a model's own files mean for a job, on the fake engine."""

import json

import pytest

from airflow_provider_rayllm.engines.protocol import Choice, Completion
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from tests.support.engines import POOLING_OF_VERSION_6
from tests.support.fake_engine import FakeEngine

SAVED = "config_sentence_transformers.json"
PROMPTS = {SAVED: {"prompts": {"query": "query: "}, "default_prompt_name": "query"}}
UNPOOLED = POOLING_OF_VERSION_6 | {"1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False}}
SCHEMA = {"sampling_params": {"structured_outputs": {"json": {"type": "object"}}}}


def give(job, files):
    (job.model.folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in files.items():
        (job.model.folder / name).write_text(json.dumps(content))
    job.write(2)


@pytest.mark.parametrize(
    ("files", "settings", "cause"),
    [
        ({"config.json": {"architectures": ["WhisperForConditionalGeneration"]}}, {}, "model for speech"),
        ({"config.json": {"architectures": ["Wav2Vec2Model"]}}, {"task": "embed"}, "model for speech"),
        (
            {"config.json": {"architectures": ["JinaVLForRanking"]}},
            {"task": "score", "template": "{input}"},
            "last token",
        ),
        (
            {"sentence_bert_config.json": {"modality_config": {"message": {}}}},
            {"task": "embed"},
            "its chat template",
        ),
        (UNPOOLED | PROMPTS, {"task": "embed"}, "include_prompt is false"),
    ],
)
def test_a_model_that_would_get_the_wrong_input_is_refused_before_an_engine_starts(
    job, files, settings, cause
):
    give(job, files)
    assert cause in job.fail(**settings).error
    assert job.model.starts() == 0


@pytest.mark.parametrize(
    ("files", "settings", "is_kept"),
    [
        ({}, {"truncate_prompts": "left"}, True),
        ({}, {"truncate_prompts": "right", "template": "passage: {input}"}, True),
        ({}, {"truncate_prompts": "left", "template": "passage: {input}"}, False),
        ({}, {"truncate_prompts": "left", "prompt_config": {"prefix": "Rules."}}, False),
        ({}, {"truncate_prompts": "right", "template": "{input} Well?"}, False),
        ({}, {"template": "{input} Well?"}, True),
        (PROMPTS, {"task": "embed"}, False),
        (PROMPTS, {"task": "embed", "template": "passage: {input}"}, True),
        (PROMPTS, {"task": "embed", "prompt_config": {"type": "raw"}}, True),
        (UNPOOLED, {"task": "embed"}, True),
        (
            UNPOOLED | {"config.json": {"model_type": "bert"}},
            {"task": "embed", "template": "a: {input}"},
            False,
        ),
    ],
)
def test_answers_of_the_last_release_are_kept_unless_their_prompt_was_another(
    job, mocker, files, settings, is_kept
):
    give(job, files)
    mocker.patch("airflow_provider_rayllm.planner.model._prompt_marks", return_value={})
    job.succeed(**settings)
    mocker.stopall()
    summary = job.run(**settings)
    assert (summary.state, summary.rows_generated) == ("succeeded" if is_kept else "failed", 0)


def test_a_model_that_is_saved_with_fewer_dimensions_gives_those(job):
    give(job, POOLING_OF_VERSION_6 | {SAVED: {"truncate_dim": 8}})
    fitted = resolve_model(JobSpec.parse(job.settings(task="embed")), Access()).step
    assert fitted.vllm_kwargs["pooler_config"]["dimensions"] == 8
    assert resolve_model(fitted, Access()).step == fitted


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", SCHEMA),
        ("gpt_oss", {}),
        ("qwen3", SCHEMA | {"vllm_kwargs": {"structured_outputs_config": {"reasoning_parser": "qwen3"}}}),
    ],
)
def test_the_answer_of_a_model_that_has_to_think_stands_alone(job, mocker, family, settings):
    def parsed(engine, request, prompt):
        whole = 'analysisThe user wants...assistantfinal{"a": 1}'
        if not (request.options.separate_reasoning or request.sampling.structured_outputs):
            return Completion(1, [Choice(whole, "stop", 9)])
        return Completion(1, [Choice('{"a": 1}', "stop", 9, reasoning="The user wants...", whole_text=whole)])

    mocker.patch.object(FakeEngine, "_completion", parsed)
    give(job, {"config.json": {"model_type": family}})
    job.succeed(**settings)
    assert {(row["response"], row["response_reasoning"]) for row in job.rows()} == {
        ('{"a": 1}', "The user wants...")
    }
    assert job.succeed(**settings).rows_resumed == 2
