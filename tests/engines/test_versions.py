"""What depends on the version of vLLM, and what must not."""

import asyncio
import json
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from packaging.requirements import Requirement

from airflow_provider_rayllm.engines.protocol import EngineNeeds, EngineSetup
from airflow_provider_rayllm.engines.vllm import install
from airflow_provider_rayllm.engines.vllm.accelerations import Accelerations
from airflow_provider_rayllm.engines.vllm.arguments import engine_arguments
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.engine import EngineSettings
from airflow_provider_rayllm.spec.job import JobSpec

ROOT = Path(__file__).parents[2]


@pytest.fixture
def installed(monkeypatch):
    return lambda version: monkeypatch.setattr(install, "_distribution", lambda: ("vllm", version))


def test_the_extra_the_checks_and_the_images_name_the_newest_vllm_that_was_run():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extra = map(Requirement, project["project"]["optional-dependencies"]["vllm"])
    assert f"<={install.NEWEST}" in str(next(one for one in extra if one.name == "vllm"))
    assert f"vllm=={install.NEWEST}" in project["dependency-groups"]["newest-vllm"]
    assert f"vllm-openai:v{install.NEWEST}" in (ROOT / "docker-compose.yaml").read_text()


@pytest.mark.parametrize(
    ("version", "is_newest", "warns"),
    [
        (install.NEWEST, True, False),
        (f"{install.NEWEST}+cu129", True, False),
        ("0.26.0", False, False),
        ("0.100.0", False, True),
        ("1.0.0rc1", False, True),
        ("0.1.dev123+gabc", False, True),
    ],
)
def test_a_vllm_that_was_never_run_gets_a_warning(installed, version, is_newest, warns):
    installed(version)
    assert install.is_newest() == is_newest
    assert [version in text and install.NEWEST in text for text in install.version_warnings()] == [
        True
    ] * warns


def graphs(gpus=1, pooling=None, **vllm_kwargs):
    settings = EngineSettings(model="m", vllm_kwargs=vllm_kwargs)
    setup = EngineSetup(settings, Access(), EngineNeeds(pooling=pooling), gpus=gpus)
    return list(engine_arguments(setup, "m", None).get("compilation_config", {}).values())


def test_cuda_graphs_cover_a_full_batch_and_no_more_than_it_needs(installed):
    installed(install.NEWEST)
    assert list(map(max, graphs())) == [2048, 1024]
    assert graphs(max_num_seqs=5) == [[1, 2, 4, 8, 16], [1, 2, 4, 5]]
    assert list(map(max, graphs(max_num_seqs=8192))) == [2048, 2048]
    for settings in ({"gpus": 0}, {"pooling": "embed"}, {"enforce_eager": True}, {"compilation_config": {}}):
        assert graphs(**settings) == []
    installed("0.26.0")
    assert graphs() == []


@pytest.mark.parametrize(
    ("version", "gpus", "vllm_kwargs", "why"),
    [
        ("0.26.0", 1, {}, f"off: it needs vLLM {install.NEWEST}, and the cluster has 0.26.0"),
        ("9.0.0", 1, {}, f"off: it needs vLLM {install.NEWEST}, and the cluster has 9.0.0"),
        (install.NEWEST, 0, {}, "off: it needs a GPU"),
        (install.NEWEST, 1, {"attention_backend": "FLASH_ATTN"}, "off: vllm_kwargs sets attention_backend"),
        (install.NEWEST, 2, {}, "off: the engine has several GPUs"),
        (install.NEWEST, 1, {}, "on"),
    ],
)
def test_our_attention_goes_only_into_the_newest_vllm_and_says_why_not(
    installed, version, gpus, vllm_kwargs, why
):
    installed(version)
    parallel = SimpleNamespace(worker_cls="vllm.v1.worker.gpu_worker.Worker", world_size=gpus)
    setup = EngineSetup(EngineSettings(model="m", vllm_kwargs=vllm_kwargs), Access(), gpus=gpus)
    accelerations = Accelerations(setup, SimpleNamespace(parallel_config=parallel))
    states = asyncio.run(accelerations.states(SimpleNamespace(collective_rpc=AsyncMock(return_value=[None]))))
    assert (states["decode_attention"], parallel.worker_cls.endswith("BatchWorker")) == (why, why == "on")


def test_vllms_new_name_for_fp8_keeps_the_answers(job):
    job.write(2)
    job.succeed(vllm_kwargs={"quantization": "fp8"})
    assert job.succeed(vllm_kwargs={"quantization": "fp8_per_tensor"}).rows_resumed == 2
    assert "quantization: was" in job.fail(vllm_kwargs={"quantization": "awq"}).error


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (1.5, 0, False)),
        ({"sampling_params": {"presence_penalty": 0, "frequency_penalty": 1}}, (0, 1, False)),
        ({"vllm_kwargs": {"generation_config": "vllm"}}, (0, 0, True)),
        ({"vllm_kwargs": {"override_generation_config": {"presence_penalty": 1}}}, (1, 0, False)),
    ],
)
def test_the_model_sets_the_penalties_that_the_job_leaves_out(job, settings, expected):
    defaults = {"presence_penalty": 1.5, "skip_special_tokens": False}
    (job.model.folder / "generation_config.json").write_text(json.dumps(defaults))
    as_it_travels = JobSpec.parse(job.settings(**settings)).model_dump_json()
    found = resolve_model(JobSpec.model_validate_json(as_it_travels), Access()).step.sampling_params
    assert (found.presence_penalty, found.frequency_penalty, found.skip_special_tokens) == expected


def test_answers_without_the_models_penalty_are_not_mixed_with_new_ones(job):
    (job.model.folder / "generation_config.json").write_text('{"presence_penalty": 1.5}')
    job.write(2)
    job.succeed(sampling_params={"presence_penalty": 0})
    assert "presence_penalty: was the default, is now 1.5" in job.fail().error
    assert job.retry().state == "succeeded"
