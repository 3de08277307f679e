"""Each workload's example means the same to the YAML file, the operator and the Python API."""

import sys
from types import SimpleNamespace

import pytest

from airflow_provider_rayllm import VLLMBatchInferencer
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.engines import WORKLOAD_DOCS, example_settings

PAGES = sorted(page.stem for page in WORKLOAD_DOCS.glob("*.md") if "```yaml" in page.read_text())
PAGES += ["sampling#Logprobs", "sampling#DRY"]


@pytest.fixture(autouse=True)
def _transform_gives_its_spec(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    steps = SimpleNamespace(add_steps=lambda dataset, spec: spec)
    monkeypatch.setitem(sys.modules, "airflow_provider_rayllm.runtime.transform.steps", steps)


@pytest.mark.parametrize("page", [one for one in PAGES if one != "chunks"])  # which `transform` refuses
def test_the_python_api_takes_the_example(page):
    settings = example_settings(page)
    job = JobSpec.parse(settings)
    of_the_class = {name: settings.pop(name, None) for name in ("model", "lora_config", "vllm_kwargs")}
    del settings["input_path"], settings["output_path"]
    spec = VLLMBatchInferencer(**of_the_class).transform(None, **settings)
    assert all(getattr(spec, name) == getattr(job, name) for name in InferenceSpec.model_fields)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_operator_takes_the_example_and_it_survives_the_way_to_the_cluster(page):
    from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

    settings = example_settings(page)
    operator = VLLMBatchInferenceOperator(task_id="example", **settings)
    operator.render_template_fields({})
    sent = JobRequest(run=operator._resolve()[0]).model_dump_json()
    assert JobRequest.model_validate_json(sent).run.model_dump() == JobSpec.parse(settings).model_dump()


def test_an_unknown_setting_gets_the_nearest_name():
    with pytest.raises(ValueError, match="Did you mean 'id_column'"):
        VLLMBatchInferencer("model").transform(None, "q", id_colum="id")


def test_relative_paths_are_resolved_for_the_workers(tmp_path):
    (tmp_path / "model").mkdir()
    processor = VLLMBatchInferencer("model", {"column": "c", "adapters": {"a": "./a", "b": "acme/b"}})
    spec = processor.transform(None, "q", checkpoint_config={"path": "saved"}).with_absolute_paths()
    assert (spec.model, spec.checkpoint_config.path) == (str(tmp_path / "model"), str(tmp_path / "saved"))
    assert spec.lora_config.adapters == {"a": str(tmp_path / "a"), "b": "acme/b"}
