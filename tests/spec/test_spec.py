import pydantic
import pytest

from airflow_provider_rayllm import ChatConfig, RawPromptConfig, SamplingParams, vLLMEngineConfig
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.template import Template

NEEDED = {"model": "m", "input_path": "in", "output_path": "out", "input_column": "q"}


def spec(**settings):
    return JobSpec.parse({**NEEDED, **settings})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_worker": 2}, "Did you mean 'num_workers'?"),
        (
            {"sampling_params": {"temprature": 1}},
            "sampling_params: unknown setting 'temprature'. Did you mean",
        ),
        ({"sampling_params": {"n": 2, "temperature": 0}}, "Raise the temperature"),
        ({"template": "{{ question }}"}, "names no column"),
        ({"task": "transcribe", "chunk": {"tokens": 99}}, "Cut the transcripts in a second job"),
        ({"num_workers": (3, 1)}, "3 > 1"),
        ({"max_failed_rows": 1.5}, "a count such as 10"),
        ({"vllm_kwargs": {"hf_token": "hf_secret"}}, "hf_conn_id"),
        ({"vllm_kwargs": {"loader": {"s3_secret_access_key": "hf_secret"}}}, "would be stored"),
        ({"num_workers": 1, "vllm_kwargs": {"num_workers": 2}}, "Keep one"),
        ({"gpus_per_worker": 0.5, "vllm_kwargs": {"tensor_parallel_size": 2}}, "needs a whole GPU"),
        ({"placement_group_config": {"bundles": [{}]}}, "empty"),
        ({"placement_group_config": {"bundles": []}}, "empty"),
        ({"placement_group_config": {"bundles": [{"GPU": 1}] * 3}}, "hold 3 GPUs, but a worker uses 1"),
        (
            {
                "placement_group_config": {"bundles": [{"GPU": 2}]},
                "vllm_kwargs": {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"},
            },
            "each bundle holds one GPU",
        ),
    ],
)
def test_a_wrong_setting_is_refused_with_the_way_out(settings, message):
    with pytest.raises(ConfigError) as raised:
        spec(**settings)
    assert message in str(raised.value)
    assert "hf_secret" not in str(raised.value)


def test_templated_strings_become_numbers():
    parsed = spec(gpus_per_worker="0.5", num_workers="2", max_failed_rows="1")
    assert (parsed.gpus_per_worker, parsed.num_workers, repr(parsed.max_failed_rows)) == (0.5, 2, "1")


def test_an_engine_config_stands_for_three_arguments():
    parsed = spec(model=vLLMEngineConfig("m2", vllm_kwargs={"num_workers": 4, "seed": 1}))
    assert (parsed.model, parsed.num_workers, parsed.vllm_kwargs) == ("m2", 4, {"seed": 1})


@pytest.mark.parametrize("prompt", [RawPromptConfig(), ChatConfig("Be brief.", "Q: {input}")])
def test_a_spec_survives_its_journey_as_json(prompt):
    class Reply(pydantic.BaseModel):
        urgent: bool

    sampling = SamplingParams(max_tokens=None, logit_bias={5: 1.0}, structured_outputs={"json": Reply})
    original = spec(prompt_config=prompt, sampling_params=sampling, num_workers=(1, 2), max_failed_rows=1.0)
    copy = JobSpec.model_validate_json(original.model_dump_json())
    assert (copy, repr(copy.max_failed_rows)) == (original, "1.0")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ('{input} as {"a": {"b": 1}}', '<input> as {"a": {"b": 1}}'),
        ('{"n": {count}}', '{"n": <count>}'),
        ("{{ input }} {{input}} \\{input} {}", "{{ input }} {{input}} {input} {}"),
        ("{input.__class__} {input[0]} {input!r} %s", "{input.__class__} <input[0]> {input!r} %s"),
        ("{first name} {größe}", "<first name> <größe>"),
    ],
)
def test_only_a_plain_name_in_single_braces_is_filled_in(template, expected):
    assert Template(template).render(lambda name: f"<{name}>") == expected


def test_a_value_is_never_read_as_a_template():
    assert Template("{a} {b}").render({"a": "{b} \\1", "b": "x"}.get) == "{b} \\1 x"
